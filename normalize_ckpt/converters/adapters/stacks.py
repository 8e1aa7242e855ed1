"""LoRA on one projection of all of a layer's experts, as Tinker and MLX save it.

A is [experts, rank, in] and B is [experts, out, rank]. One that all experts share has a first axis
of 1. The base may have a weight for each expert, or stack them.
"""

import re
from collections.abc import Iterator

from normalize_ckpt.converters.adapters.adapter import Factors
from normalize_ckpt.converters.adapters.targets import Targets
from normalize_ckpt.converters.trainers.arranged import apart, together
from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.architectures import MOST_LAYERS
from normalize_ckpt.tensors import Delta, Gathered, Tensor, cast, joined, transposed, with_delta

STACK = re.compile(r"(.+\.experts)\.(gate|up|down)_proj")
INTERLEAVED = ("gpt_oss",)  # gate and up take turns in its stack


def stacked_weights(
    targets: Targets, module: str, factors: Factors
) -> Iterator[tuple[str, Tensor]]:
    block, _, leaf = module.rpartition(".")
    deltas, weights = _deltas(targets, module, factors), targets.model.weights
    if targets.find(f"{block}.down_proj"):
        yield _changed_stack(targets, block, leaf, deltas)
        return
    if more := targets.find(f"{block}.{len(deltas)}.{leaf}.weight"):
        raise targets.refusal(f"{module} is for {len(deltas)} experts, and the base has {more}")
    for expert, delta in enumerate(deltas):
        name = targets.require(f"{block}.{expert}.{leaf}.weight")
        _require_shape(targets, name, (delta.up.shape[0], delta.down.shape[1]))
        yield name, with_delta(weights[name], delta)


def _deltas(targets: Targets, module: str, factors: Factors) -> list[Delta]:
    pair = [factors.get(role) for role in ("down", "up")]
    down, up = (t.shape if t and t.dtype in FLOATS else () for t in pair)
    usable = len(factors) == 2 and len(down) == len(up) == 3 and down[1] == up[2]
    if (
        not usable
        or (down[0] != up[0] and 1 not in (down[0], up[0]))
        or max(down[0], up[0]) > MOST_LAYERS
    ):
        found = f"lora_A {list(down)} and lora_B {list(up)}"
        message = f"{targets.adapter.path}: {module} has {found}, which are no LoRA of experts"
        raise InputError(message, "download or save the adapter again")
    scale, count = targets.adapter.scale(module, down[1]), max(down[0], up[0])
    downs, ups = (
        [cast(part, DType.F32) for part in apart(t, [t.shape[1:]] * t.shape[0])]
        * (count // t.shape[0])
        for t in filter(None, pair)
    )
    return [Delta(a, b, scale) for a, b in zip(downs, ups, strict=True)]


def _changed_stack(
    targets: Targets, block: str, leaf: str, deltas: list[Delta]
) -> tuple[str, Tensor]:
    """Of a layer's two stacks only one can be square, so together they show which way they lie."""
    names = [targets.require(f"{block}.{part}_proj") for part in ("gate_up", "down")]
    both, down = (targets.model.weights[name] for name in names)
    flipped = both.shape[1:] != (2 * sum(down.shape[2:]), *down.shape[1:2])
    name, stack = (names[1], down) if leaf == "down_proj" else (names[0], both)
    rows, rank = deltas[0].up.shape
    height = rows if leaf == "down_proj" else 2 * rows
    shape = (height, deltas[0].down.shape[1])[:: -1 if flipped else 1]
    _require_shape(targets, name, (len(deltas), *shape))
    turns = rows if targets.model.model_type in INTERLEAVED else 1
    zeros, changed = Gathered(DType.F32, (rows, rank)), []
    for matrix, (a, b, scale, *_) in zip(apart(stack, [shape] * len(deltas)), deltas, strict=True):
        if height > rows:
            b = together((b, zeros) if leaf == "gate_proj" else (zeros, b), (height, rank), turns)
        a, b = (transposed(b), transposed(a)) if flipped else (a, b)
        changed.append(with_delta(matrix, Delta(a, b, scale)))
    return name, joined(changed, stack.shape)


def _require_shape(targets: Targets, name: str, shape: tuple[int, ...]) -> None:
    if (weight := targets.model.weights[name]).shape != shape or weight.dtype not in FLOATS:
        found = f"{weight.dtype.label}{list(weight.shape)}"
        raise targets.refusal(f"{name} is {found}, but the adapter's change is {list(shape)}")
