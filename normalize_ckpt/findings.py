"""What planning noticed, and what a job does about it."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """`code` is stable. `subjects` are the tensors, files or config keys concerned.

    A warning needs the user's judgement. Any other finding records a change that was made.
    """

    code: str
    message: str
    subjects: tuple[str, ...] = ()
    warning: bool = False


@dataclass(frozen=True)
class Problem:
    """Why a source would not serve as it is. `command` repairs it, if it is `repairable`."""

    code: str
    message: str
    subjects: tuple[str, ...]
    fix: str
    repairable: bool = False
    command: str | None = None


def some(names: Iterable[object], most: int = 3) -> str:
    """The first few names, for a message."""
    names = [str(name) for name in names]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def one_of(choices: Iterable[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
