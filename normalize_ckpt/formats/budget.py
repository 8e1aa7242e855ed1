"""How much work a file's header may ask for.

A small file gets what can be refused within a second and 200 MB. The largest models need more than
that, and are told from a small bad file by their size.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from normalize_ckpt.errors import FETCH_AGAIN
from normalize_ckpt.formats.refusals import RESAVE, past_limit

SHARE_BYTES = 64_000_000
MOST_SHARES = 64
LONGEST_NAME, MOST_AXES = 1000, 16


@dataclass(frozen=True, eq=False)
class Limit:
    """For one share."""

    amount: int
    what: str
    fix: str = RESAVE


class Budget:
    """A file has one share, and another for each `SHARE_BYTES` of `nbytes`."""

    def __init__(self, path: Path, nbytes: int, most: int = MOST_SHARES) -> None:
        self.path, self._shares, self._most = path, min(most, 1 + nbytes // SHARE_BYTES), most
        self._spent: dict[Limit, int] = {}

    def spend(self, limit: Limit, amount: int) -> None:
        spent = self._spent[limit] = self._spent.get(limit, 0) + amount
        if spent > (allowed := limit.amount * self._shares):
            if self._shares == self._most:
                raise past_limit(self.path, allowed, limit.what, limit.fix)
            fix = f"if it is incomplete, {FETCH_AGAIN}; otherwise {limit.fix}"
            raise past_limit(self.path, allowed, f"{limit.what}, too many for its size", fix)


def bytes_in(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())
