"""Checkpoints in the formats of trainers and vendors."""

from pathlib import Path

from normalize_ckpt.converters.trainers.checkpoint import Checkpoint
from normalize_ckpt.errors import InputError
from normalize_ckpt.model import Config

UNREADABLE = {
    "*.distcp": ("a torch DCP checkpoint", "consolidate it with `accelerate merge-weights`"),
    "*fsdp*/*.distcp": ("a torch DCP checkpoint", "consolidate it with `accelerate merge-weights`"),
    "global_step*/*_states.pt": ("DeepSpeed shards", "consolidate them with zero_to_fp32.py"),
    "model_world_size_*": ("verl shards", "consolidate them with verl.model_merger"),
    "consolidated*": ("weights in a vendor's own format", "use the model's Hugging Face format"),
}


def read_checkpoint(folder: Path, config: Config | None) -> Checkpoint | None:
    """None if `folder` holds no such format. `config` is the Hugging Face one, if there is one."""
    for pattern, (what, fix) in UNREADABLE.items():
        if any(folder.glob(pattern)):
            raise InputError(f"{folder} holds {what}, which cannot be read", fix)
    return None
