"""What an engine's loader was seen to do with a model's weights."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Layout, Shape, differing, weights_in
from normalize_ckpt.parallel import Parallel

Operation = Literal["round", "add", "multiply", "exp"]


class Header(NamedTuple):
    dtype: DType
    shape: Shape


class Step(NamedTuple):
    """A function of each value alone, whose result is rounded to `dtype`."""

    operation: Operation
    operand: float
    dtype: DType


# Mamba's loader keeps A, where checkpoints have its logarithm.
NEGATIVE_EXP = Step("exp", 0, DType.F32), Step("multiply", -1, DType.F32)


class Trace(NamedTuple):
    """The pieces of a slot go through its `steps`, if any, and are then cast to its dtype.

    `weights` are all that the loader was offered, whether or not it took them.
    """

    weights: Mapping[str, Header]
    parallel: Parallel
    ranks: list[Layout]
    steps: Mapping[str, tuple[Step, ...]]

    def ignored(self) -> list[str]:
        taken = weights_in(slot for own in self.ranks for slot in own.values())
        return [name for name in self.weights if name not in taken]

    def differences(self, other: "Trace") -> list[str]:
        """The tensors that would hold other values, or that only one has."""
        pairs = zip(self.ranks, other.ranks, strict=True)
        moved = {name for pair in pairs for name in differing(*pair)}
        return sorted(moved | {name for name, _ in self.steps.items() ^ other.steps.items()})
