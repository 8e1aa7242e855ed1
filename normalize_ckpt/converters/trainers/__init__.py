"""Checkpoints in the formats of trainers and vendors."""

from pathlib import Path

from normalize_ckpt.converters.trainers.checkpoint import Checkpoint
from normalize_ckpt.converters.trainers.consolidated import read_consolidated
from normalize_ckpt.converters.trainers.dcp import read_dcp
from normalize_ckpt.converters.trainers.deepspeed import read_deepspeed
from normalize_ckpt.converters.trainers.params import agreed
from normalize_ckpt.converters.trainers.ranks import read_accelerate_ranks, read_verl
from normalize_ckpt.converters.trainers.translate import translated
from normalize_ckpt.converters.trainers.vendor_names import EMBEDDING
from normalize_ckpt.model import Config

__all__ = ["Checkpoint", "read_checkpoint"]

# Each gives None, from the names of files alone, for a folder that is not of its format.
TRAINERS = (read_dcp, read_verl, read_accelerate_ranks, read_deepspeed)


def read_checkpoint(folder: Path, config: Config | None) -> Checkpoint | None:
    """None if `folder` holds no such format. `config` is the Hugging Face one, if there is one."""
    if not (checkpoint := next(filter(None, (read(folder) for read in TRAINERS)), None)):
        return read_consolidated(folder, config)
    # torchtitan's Llama is Meta's. Its other models share the names, but not the order of rows.
    if EMBEDDING in checkpoint.tensors and config and config.get("model_type") == "llama":
        sizes = agreed(folder / "params.json", {}, config)
        tensors, findings = translated(folder, [checkpoint.tensors], sizes)
        return checkpoint._replace(tensors=tensors, findings=(*checkpoint.findings, *findings))
    return checkpoint
