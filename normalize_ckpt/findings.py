"""What planning noticed, and what a job does about it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

VERBS = {
    "added": "add", "assumed": "assume", "cast": "cast", "converted": "convert", "copied": "copy",
    "dequantized": "dequantize", "dropped": "drop", "ignored": "ignore", "joined": "join",
    "kept": "keep", "left": "leave", "linked": "link", "made": "make", "merged": "merge",
    "moved": "move", "quantized": "quantize",
    "padded": "pad", "read": "read", "rebuilt": "rebuild", "removed": "remove", "renamed": "rename",
    "replicated": "replicate", "set": "set", "sharded": "shard", "split": "split", "took": "take",
    "transposed": "transpose", "used": "use", "verified": "verify", "wrote": "write",
}  # fmt: skip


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


def as_planned(message: str) -> str:
    """For a dry run. The message of a change starts with one of the `VERBS`."""
    verb, _, rest = message.partition(" ")
    return f"would {VERBS[verb]} {rest}" if verb in VERBS else message


def shown(value: object) -> str:
    """As JSON has it, and briefly."""
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:76]} ..."
