"""Paths as people type them."""

import os
from pathlib import Path

from normalize_ckpt.buckets.path import BUCKET_URL, BucketPath


def expanded(text: str | os.PathLike[str]) -> Path:
    """With `~` replaced. pathlib's own method raises for a user that does not exist."""
    if BUCKET_URL.match(os.fspath(text)):
        return BucketPath.of(os.fspath(text))
    return Path(os.path.expanduser(text))  # noqa: PTH111


def folder_of(path: Path) -> Path:
    """A source may be given as its folder, or as a file in it."""
    return path if path.is_dir() else path.parent
