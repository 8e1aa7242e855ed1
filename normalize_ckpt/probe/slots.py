"""From what a loaded model's tensors hold, to the slots of a rank file."""

from collections import defaultdict
from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor, nn

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Slot
from normalize_ckpt.probe.memory import (
    Memory,
    Opaque,
    UntraceableError,
    Weight,
    dtype_of,
    everywhere,
    identity,
    size_of,
    visible,
)
from normalize_ckpt.trace import Header, Step

LARGEST_CONSTANT = 1 << 20  # bytes


class UnwrittenError(ValueError):
    """vLLM would serve whatever was in that memory."""


def stored_state(model: nn.Module) -> dict[str, Tensor]:
    """The rule of vLLM's sharded_state loader, which itself needs addresses that meta tensors lack.

    A tensor is left out if a contiguous one covers it. Of equals, the first name stays.
    """
    sharing: defaultdict[int, list[tuple[str, Tensor]]] = defaultdict(list)
    for name, tensor in sorted(model.state_dict(keep_vars=True).items()):
        if tensor.numel():
            sharing[identity(tensor)].append((name, tensor))

    def covers(name: str, tensor: Tensor, other: str, inner: Tensor) -> bool:
        (start, stop), (low, high) = (everywhere(t).span("target") for t in (tensor, inner))
        larger = (start, stop) != (low, high) or not inner.is_contiguous() or name < other
        return tensor.is_contiguous() and start <= low and high <= stop and larger

    return {
        entry[0]: entry[1]
        for group in sharing.values()
        for entry in group
        if not any(covers(*rival, *entry) for rival in group if rival is not entry)
    }


def slot_of(
    name: str, tensor: Tensor, memory: Memory, weights: Mapping[str, Header]
) -> tuple[Slot, tuple[Step, ...], bool]:
    """Also its steps, and whether the checkpoint gave it all its values."""
    dtype, shape, content = dtype_of(tensor), tuple(tensor.shape), visible(memory.read(tensor))
    taken = [(origin, piece) for origin, piece in content if isinstance(origin, Weight)]
    fills = [(origin, piece) for origin, piece in content if isinstance(origin, float)]
    for origin, _ in content:
        if isinstance(origin, Opaque) and origin.of:
            raise UntraceableError(f"{name} is made from {origin.of} by {origin.operator}")
    # Experts are padded with memory that vLLM zeroes later, and say how much of them is not.
    wanted, given = getattr(tensor, "weight_loader_numel", tensor.numel()), size_of(taken)
    unknown = given < wanted and any(isinstance(origin, Opaque) for origin, _ in content)
    if unknown or (tensor.is_meta and given + size_of(fills) < wanted):
        raise UnwrittenError(f"nothing in the checkpoint fills {'all of ' * bool(given)}{name}")
    # A fill of the whole is the constructor's. One of a part is padding, as of the vocabulary.
    padding = size_of(fill for fill in fills if prod(fill[1].shape) < tensor.numel())
    complete = given >= wanted or given + padding >= tensor.numel()
    values = {value for value, _ in fills}
    if given + size_of(fills) < wanted:  # the rest is as the constructor left it
        if not content:
            return _constant(name, tensor), (), False
        values |= set(tensor.unique().tolist())
    if given < tensor.numel() and values - {0}:
        if given or len(values) > 1:
            raise UntraceableError(f"{name} is filled in part with {max(values, key=abs)}")
        return _constant(name, torch.full(shape, values.pop(), dtype=tensor.dtype)), (), False
    steps = {_needed(origin.steps, weights[origin.name].dtype, dtype) for origin, _ in taken}
    if len(steps) > 1:
        raise UntraceableError(f"the parts of {name} go through different arithmetic")
    pieces = tuple((origin.name, piece) for origin, piece in taken)
    return Slot(dtype, shape, pieces), steps.pop() if steps else (), complete


def _constant(name: str, values: Tensor) -> Slot:
    if values.nbytes > LARGEST_CONSTANT:
        raise UntraceableError(f"{name} is large, and comes from no weight")
    data = values.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return Slot(dtype_of(values), tuple(values.shape), constant=data if any(data) else b"")


def _needed(steps: tuple[Step, ...], dtype: DType, final: DType) -> tuple[Step, ...]:
    """Without the casts that change no value, or that the slot's own dtype implies."""
    needed = []
    for step in steps:
        if step.operation != "round" or (step.dtype is not dtype and step.dtype.size < 4):
            needed.append(step)
            dtype = step.dtype
    return tuple(needed[:-1] if needed[-1:] == [Step("round", 0, final)] else needed)
