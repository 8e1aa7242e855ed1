"""The weights in one file of torch.save's: `pytorch_model.bin`, `.pt` or `.pth`."""

from pathlib import Path

from normalize_ckpt.formats.state_dicts import find_state_dict
from normalize_ckpt.formats.torch_file import read_torch_file
from normalize_ckpt.formats.torch_tensors import is_weight
from normalize_ckpt.tensors import Tensor


def read_state_dict(path: Path) -> dict[str, Tensor]:
    file = read_torch_file(path)
    records = find_state_dict(path, file.root, is_weight)
    return {name: file.tensor(name, record) for name, record in records.items()}
