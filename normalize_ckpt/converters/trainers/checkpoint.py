"""What a reader of a trainer's or vendor's own format gives."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.findings import Finding
from normalize_ckpt.model import Config
from normalize_ckpt.tensors import Tensor


class Checkpoint(NamedTuple):
    """`what` names the format in a message. `paths` are all the files that were used.

    `home` is where a config and a tokenizer would lie. A `master_copy` is in float32 only because
    it is the optimizer's. `config` is set where the format has its own form of one.
    """

    what: str
    paths: list[Path]
    tensors: dict[str, Tensor]
    home: Path
    master_copy: bool = False
    config: Config | None = None
    findings: tuple[Finding, ...] = ()


def mostly_float32(tensors: Mapping[str, Tensor]) -> bool:
    """Under FSDP's mixed precision, the parameters themselves are the optimizer's copy."""
    wide = sum(tensor.size for tensor in tensors.values() if tensor.dtype is DType.F32)
    return 2 * wide > sum(tensor.size for tensor in tensors.values())
