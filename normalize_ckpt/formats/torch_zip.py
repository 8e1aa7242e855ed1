"""The weights in one file of torch.save's: `pytorch_model.bin`, `.pt` or `.pth`."""

from pathlib import Path

from normalize_ckpt.formats.pickles import Record
from normalize_ckpt.formats.state_dicts import find_state_dict
from normalize_ckpt.formats.torch_file import read_torch_file
from normalize_ckpt.formats.torch_tensors import is_weight
from normalize_ckpt.tensors import Tensor


def read_state_dict(path: Path, nested: set[Path] | None = None) -> dict[str, Tensor]:
    """`path` is added to `nested` if they lie inside something else, as in a trainer's file."""
    file = read_torch_file(path)
    records = find_state_dict(file.budget, file.root, is_weight)
    top = file.root.entries if isinstance(file.root, Record) else file.root
    if nested is not None and not (isinstance(top, dict) and top.keys() & records.keys()):
        nested.add(path)
    return {name: file.tensor(name, record) for name, record in records.items()}
