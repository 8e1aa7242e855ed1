"""Paths as people type them."""

import os
from pathlib import Path


def expanded(text: str | os.PathLike[str]) -> Path:
    """With `~` replaced. pathlib's own method raises for a user that does not exist."""
    return Path(os.path.expanduser(text))  # noqa: PTH111
