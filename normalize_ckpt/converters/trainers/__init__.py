"""Checkpoints in the formats of trainers and vendors."""

from pathlib import Path

from normalize_ckpt.converters.trainers.checkpoint import Checkpoint
from normalize_ckpt.converters.trainers.consolidated import as_consolidated, read_consolidated
from normalize_ckpt.model import Config

__all__ = ["Checkpoint", "as_consolidated", "read_checkpoint"]


def read_checkpoint(folder: Path, config: Config | None) -> Checkpoint | None:
    """None if `folder` holds no such format. `config` is the Hugging Face one, if there is one."""
    from normalize_ckpt.converters.trainers import dcp, deepspeed, ranks

    # Each gives None, from the names of files alone, for a folder that is not of its format.
    readers = dcp.read_dcp, ranks.read_verl, ranks.read_accelerate_ranks, deepspeed.read_deepspeed
    found = next(filter(None, (read(folder) for read in readers)), None)
    return found or read_consolidated(folder, config)
