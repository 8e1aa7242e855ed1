"""The ways in which a file of weights is refused, each under its code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from normalize_ckpt.errors import FETCH_AGAIN, InputError

RESAVE = "load it with torch (only if you trust it) and save its state dict as safetensors"


def damaged(path: Path, how: str) -> InputError:
    return InputError(f"{path} is damaged: {how}", FETCH_AGAIN, "file-damaged", [path.name])


def cut_short(path: Path, how: str) -> InputError:
    message = f"{path} is truncated: it has {path.stat().st_size:,} bytes, and {how}"
    fix = f"wait if it is still being written; otherwise {FETCH_AGAIN}"
    return InputError(message, fix, "file-truncated", [path.name])


def unsupported(path: Path, why: str, fix: str = RESAVE) -> InputError:
    return InputError(f"{path} cannot be read: {why}", fix, "format-unsupported", [path.name])


def past_limit(path: Path, limit: int, what: str, fix: str = RESAVE) -> InputError:
    message = f"{path} exceeds a limit: more than {limit:,} {what}"
    return InputError(message, fix, "limit-exceeded", [path.name])


@contextmanager
def expecting(path: Path, what: str) -> Iterator[None]:
    """For code that takes a pickle's values apart, any of which may be missing or of any type."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        detail = f": it lacks {error}" if isinstance(error, KeyError) else ""
        raise damaged(path, f"{what} is malformed{detail}") from error
