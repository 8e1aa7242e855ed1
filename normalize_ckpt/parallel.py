"""How a model is spread over GPUs."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Parallel(NamedTuple):
    """`pp` stages of `tp` ranks each. With `ep`, a stage's ranks hold whole experts.

    A list with an item for each GPU has those of the first stage first.
    """

    tp: int = 1
    pp: int = 1
    ep: bool = False

    def __str__(self) -> str:
        return f"TP {self.tp}" + f", PP {self.pp}" * (self.pp > 1) + " with EP" * self.ep

    @property
    def size(self) -> int:
        return self.tp * self.pp

    def by_stage(self, items: Sequence[T]) -> list[Sequence[T]]:
        return [items[first : first + self.tp] for first in range(0, self.size, self.tp)]

    def as_flags(self) -> list[str]:
        """Those of our own command."""
        sizes = (("--tp", self.tp), ("--pp", self.pp))
        return [w for flag, n in sizes if n > 1 for w in (flag, str(n))] + ["--ep"] * self.ep
