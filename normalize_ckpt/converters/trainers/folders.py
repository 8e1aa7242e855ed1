"""What the trainers' folders have in common."""

import re
from collections.abc import Sequence
from pathlib import Path

from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some

METADATA = ".metadata"  # the index of a torch distributed checkpoint
KEEP_ONE = "move away the files of all but one"
MOST_RANKS = 100_000
DESCRIPTIONS = ("config.json", "adapter_config.json", "tokenizer_config.json")


def matching(folder: Path, pattern: re.Pattern[str]) -> list[re.Match[str]]:
    """Goes by names alone, so it is cheap."""
    names = sorted(entry.name for entry in folder.iterdir()) if folder.is_dir() else []
    return [match for name in names if (match := pattern.fullmatch(name))]


def home_of(folder: Path) -> Path:
    """Trainers put their shards in a subfolder of the one that has the config and tokenizer."""
    above = folder.absolute().parent if folder.name in ("", "..") else folder.parent
    described = (f for f in (folder, above) if any((f / name).exists() for name in DESCRIPTIONS))
    return next(described, folder)


def rank_files(folder: Path, template: str, world: int, first: int = 0) -> list[Path]:
    """`template` is a file's name, with a field for its rank."""
    if not 0 < world <= MOST_RANKS:
        message = f"{folder} has a world size that is not between 1 and {MOST_RANKS:,}"
        raise InputError(message, "copy the checkpoint again", "limit-exceeded", [folder.name])
    ranks = range(first, first + world)
    return require_all(folder, [folder / template.format(rank) for rank in ranks])


def require_all(folder: Path, files: list[Path]) -> list[Path]:
    if missing := [file for file in files if not file.exists()]:
        raise InputError(
            f"{folder} lacks {some(file.name for file in missing)}: "
            f"it has {len(files) - len(missing)} of {len(files)} files",
            "copy the files of every rank here (each node may have saved to a disk of its own), "
            "or wait if they are still being written",
            "shard-missing",
            [file.name for file in missing],
        )
    return files


def several(folder: Path, what: str, names: Sequence[str], fix: str = KEEP_ONE) -> InputError:
    message = f"{folder} holds several {what}: {some(names, 12)}"
    return InputError(message, fix, "several-weight-sets", names)
