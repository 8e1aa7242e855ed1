"""What a file is, going by its first bytes."""

import re
import time
from pathlib import Path
from typing import Literal

from normalize_ckpt.errors import FETCH_AGAIN, InputError, require_present
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.sizes import show_size

Kind = Literal["safetensors", "gguf", "zip", "unknown"]
STILL_WARM_SECONDS = 120


def sniff(path: Path) -> Kind:
    """Refuses what stands in for a file that never arrived."""
    if not require_present(path).is_file():
        raise InputError(f"{path} is not a regular file", FETCH_AGAIN, "file-missing", [path.name])
    with open_binary(path) as file:
        start = file.read(256)
    if not start:
        raise InputError(f"{path} is empty", _fetch_or_wait(path), "file-truncated", [path.name])
    if start.startswith(b"version https://git-lfs"):
        size = re.search(rb"size (\d+)", start)
        expected = f", not {show_size(int(size[1]))}" if size else ""
        message = f"{path} is a Git LFS pointer ({path.stat().st_size} bytes{expected})"
        fix = f"run `git lfs pull` in {path.parent}"
        raise InputError(message, fix, "lfs-pointer", [path.name])
    if start.startswith(b"GGUF"):
        return "gguf"
    if start.startswith(b"PK\3\4"):
        return "zip"
    return "safetensors" if start[8:9] == b"{" else "unknown"


def truncated(path: Path, needed: int, what: str) -> InputError:
    size = path.stat().st_size
    message = f"{path} is truncated: it has {size:,} bytes, but {what} ends at {needed:,}"
    return InputError(message, _fetch_or_wait(path), "file-truncated", [path.name])


def _fetch_or_wait(path: Path) -> str:
    if (age := time.time() - path.stat().st_mtime) > STILL_WARM_SECONDS:
        return FETCH_AGAIN
    return f"it changed {abs(age):.0f} s ago: wait if it is still being written, else {FETCH_AGAIN}"
