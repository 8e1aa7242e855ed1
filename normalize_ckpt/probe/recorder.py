"""Follows torch's operators while a model is built and loaded, with no large tensor in memory.

Small tensors that a constructor fills are real, so their values are known. All others are meta.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.probe.memory import (
    Content,
    Memory,
    Opaque,
    Origin,
    UntraceableError,
    Weight,
    dtype_of,
    identity,
    weight_in,
    window,
)
from normalize_ckpt.trace import Operation, Step

LARGEST_REAL = 1 << 16  # elements
META = torch.device("meta")
ON_META = {"device": META, "pin_memory": False}
EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# The value of each, from its arguments.
FILLS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda args: 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda args: 1),
    **dict.fromkeys(("fill", "full", "full_like", "new_full"), lambda args: args[-1]),
}
COPIES = {"clone", "_to_copy"}
MAPS: dict[str, Callable[..., tuple[Operation, float]]] = {
    "exp": lambda: ("exp", 0),
    "neg": lambda: ("multiply", -1),
    "mul": lambda number: ("multiply", number),
    "add": lambda number: ("add", number),
    "sub": lambda number: ("add", -number),
}
# Views under another name.
RESHAPES = {"_unsafe_view"}


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = Memory()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and torch's guard against it doubles the time

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func._opname.removesuffix("_")
        if func.is_view or name in RESHAPES:
            return func(*args, **kwargs)
        if name in EMPTY:
            return func(*args, **kwargs | ON_META)
        tensors = _tensors([*args, *kwargs.values()])
        known = not any(t.is_meta or self.memory.writes(t) for t in tensors)
        if known and name == "_to_copy" and args[0].dtype is torch.int64:
            kwargs = kwargs | {"device": None}  # indices that are sent to a weight's device
        if known and _gives_few_values(func, args, kwargs):
            return func(*args, **kwargs)
        if name == "copy":
            return self._copy(args[1].expand(args[0].shape), args[0])
        taken = next(filter(None, (weight_in(self.memory.writes(t)) for t in tensors)), None)
        if torch.Tag.data_dependent_output in func.tags or name == "nonzero":
            raise UntraceableError(f"it looks at the values of {taken or 'a tensor not yet set'}")
        result = self._meta_result(func, args, kwargs)
        follows = isinstance(result, Tensor) and "out" not in kwargs
        if not follows or not self._follow(name, args, kwargs, result):
            for tensor in _tensors([result]) or tensors:
                self.memory.fill(tensor, Opaque(name, taken))
        return result

    def _meta_result(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func._opname.endswith("_") and torch.Tag.inplace_view not in func.tags:
            return args[0]
        if func._schema.is_mutable:
            return func(*args, **kwargs)
        args, kwargs = tree_map_only(
            Tensor, lambda t: t if t.is_meta else t.to(META), (args, kwargs)
        )
        return func(*args, **_on_meta(func, kwargs))

    def _follow(self, name: str, args: Any, kwargs: Any, result: Tensor) -> bool:
        """Whether the operator is one whose effect is known."""
        numbers = [self._number(value) for value in args[1:]]
        if name in FILLS and (value := self._number(FILLS[name](args))) is not None:
            self.memory.fill(result, value)
        elif name in COPIES:
            self._copy(args[0], result)
        elif name == "cat":
            axis, parts = next(iter(args[1:]), 0), [part for part in args[0] if part.numel()]
            places = result.split([part.size(axis) for part in parts], axis)
            for part, place in zip(parts, places, strict=True):
                self._copy(part, place)
        elif name == "stack":
            for part, place in zip(args[0], result.unbind(*args[1:]), strict=True):
                self._copy(part, place)
        elif name == "index" and (rows := self._rows(*args[1:])) is not None:
            for row, place in zip(rows, result.unbind(), strict=True):
                self._copy(args[0][row], place)
        elif name in MAPS and None not in numbers and not kwargs and result.is_floating_point():
            operation, operand = MAPS[name](*numbers)
            self._copy(args[0], result, Step(operation, float(operand), dtype_of(result)))
        else:
            return False
        return True

    def _rows(self, indices: list[Tensor | None]) -> list[int] | None:
        """Those that known indices pick along the first axis, as a rank picks its experts."""
        index = indices[0]
        if len(indices) > 1 or index is None or (index.dim(), index.dtype) != (1, torch.int64):
            return None
        return None if index.is_meta or self.memory.writes(index) else index.tolist()

    def _number(self, value: Any) -> float | None:
        if isinstance(value, Tensor) and not value.is_meta and not self.memory.writes(value):
            return float(value) if not value.dim() else None
        return float(value) if isinstance(value, int | float) else None

    def _copy(self, source: Tensor, target: Tensor, step: Step | None = None) -> Tensor:
        if not target.numel():
            return target
        content: Content = self.memory.read(source, window(target))
        if not source.is_meta and not (content and identity(source) == identity(target)):
            values = [] if content or source.is_complex() else source.unique()
            self.memory.fill(target, float(values[0]) if len(values) == 1 else Opaque("copy", None))
        if content:
            before = dtype_of(source)
            if not step and source.dtype != target.dtype:
                step = Step("round", 0, dtype_of(target))
            self.memory.write(target, [(_after(o, step, before), piece) for o, piece in content])
        elif source.is_meta:
            self.memory.fill(target, Opaque("a copy of memory that was never set", None))
        return target


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    """Operators nest them one deep at most."""
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return [value for value in flat if isinstance(value, Tensor)]


def _after(origin: Origin, step: Step | None, dtype: DType) -> Origin:
    if not step or isinstance(origin, Opaque):
        return origin
    if isinstance(origin, float):
        return origin if step.operation == "round" and origin in (0, 1) else Opaque(step[0], None)
    counts = (
        dtype in (DType.I32, DType.I64) and step.operation == "round"
    )  # the shapes of quantized experts
    if not (counts or dtype in FLOATS) or step.dtype not in FLOATS[:3]:
        return Opaque(f"a cast from {dtype.label} to {step.dtype.label}", origin.name)
    return Weight(origin.name, (*origin.steps, step))


def _on_meta(func: Any, kwargs: Any) -> Any:
    has_device = any(argument.name == "device" for argument in func._schema.arguments)
    return kwargs | ON_META if has_device else kwargs


def _gives_few_values(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether an operator on known values gives known values, and few of them."""
    if torch.Tag.nondeterministic_seeded in func.tags or kwargs.get("device") == META:
        return False
    if _tensors(args):
        return True
    made = func(*args, **_on_meta(func, kwargs))
    return not isinstance(made, Tensor) or made.numel() <= LARGEST_REAL
