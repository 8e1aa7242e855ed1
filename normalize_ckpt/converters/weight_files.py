"""Which files of a folder are the model, and the tensors in them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats import safetensors, torch_zip
from normalize_ckpt.formats.checksums import inside
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.mappings.names import unwrapped
from normalize_ckpt.tensors import Tensor

INDEX = ".index.json"
USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")  # in the order that loaders prefer
NOT_THE_MODEL = re.compile(r"\.|adapter_model|consolidated|optimizer|new_embeddings|model-rank-")
SHARD = re.compile(r"(.+)-(\d+)-of-(\d+)(\.\w+)")


class WeightFiles(NamedTuple):
    shards: list[Path]
    listing: Path | None = None

    @property
    def paths(self) -> list[Path]:
        return [*self.shards, self.listing] if self.listing else self.shards


def find_weights(path: Path) -> WeightFiles | None:
    """Given a folder, an index, or any one shard."""
    if path.is_dir():
        return next(filter(None, (_weights_named(path / name) for name in USUAL_NAMES)), None)
    if path.name.endswith(INDEX):
        return WeightFiles(_listed(path), path)
    if match := SHARD.fullmatch(path.name):
        return _numbered(sorted(path.parent.glob(f"*-of-{match[3]}{match[4]}")))
    return WeightFiles([path])


def _weights_named(single: Path) -> WeightFiles | None:
    folder, index = single.parent, single.with_name(single.name + INDEX)
    present = {file for file in folder.iterdir() if file.suffix == single.suffix}
    shards = _listed(index) if index.exists() else []
    if single in present and shards and single not in shards and present >= set(shards):
        raise InputError(
            f"{folder} holds two sets of weights: {single.name}, and the shards of {index.name}",
            f"give the one that you mean as the source, such as {index}",
        )
    if single in present and single not in shards:
        return WeightFiles([single])
    prefix = "pytorch_model" if single.suffix == ".bin" else ""
    loose = [f for f in present if f.name.startswith(prefix) and not NOT_THE_MODEL.match(f.name)]
    if shards and (present & set(shards) or not loose):  # else the index is left from another save
        return WeightFiles(shards, index)
    return _numbered(sorted(loose)) if loose else None


def _listed(index: Path) -> list[Path]:
    return sorted({index.parent / inside(index, name) for name in _weight_map(index).values()})


def _weight_map(index: Path) -> dict[str, str]:
    places = read_object(index).get("weight_map")
    if not isinstance(places, dict) or {type(name) for name in places.values()} != {str}:
        raise InputError(f"{index} has no usable weight_map", "delete it, or copy it again")
    return places


def _numbered(files: list[Path]) -> WeightFiles:
    """With no index, only the shards' numbers can show that one is missing."""
    matches = [match for file in files if (match := SHARD.fullmatch(file.name))]
    for total in sorted({match[3] for match in matches}):
        if (found := sum(match[3] == total for match in matches)) < int(total):
            message = f"{files[0].parent} has {found} of the {int(total)} shards named *-of-{total}"
            raise InputError(message, "copy the missing shards, or remove those of an older save")
    return WeightFiles(files)


def read_file(path: Path) -> dict[str, Tensor]:
    kind = sniff(path)
    if kind == "zip" or (kind != "safetensors" and path.suffix in (".bin", ".pt", ".pth")):
        return torch_zip.read_state_dict(path)
    return dict(safetensors.read_header(path))


def read_tensors(files: WeightFiles) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    homes: dict[str, Path] = {}
    for shard in files.shards:
        for name, tensor in read_file(shard).items():
            if homes.setdefault(name, shard) != shard:
                message = f"{name} is in both {homes[name]} and {shard}"
                raise InputError(message, "move away the file that is not part of this model")
            tensors[name] = tensor
    if files.listing and (missing := [n for n in _weight_map(files.listing) if n not in tensors]):
        raise InputError(f"{files.listing} lists {some(missing)}, which no shard has", FETCH_AGAIN)
    if not any(tensor.size for tensor in tensors.values()):
        raise placeholders(files.shards[0], tensors)
    return tensors


def placeholders(path: Path, names: Iterable[str]) -> InputError:
    return InputError(
        f"{path} holds no values for {some(names) or 'any tensor'}, as when ZeRO-3 saves "
        "without gathering the weights",
        "run the checkpoint's zero_to_fp32.py, or save again with the weights gathered",
    )


def strip_wrappers(path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    before: dict[str, str] = {}
    for name in tensors:
        if (other := before.setdefault(unwrapped(name), name)) != name:
            message = f"{path}: {other} and {name} are one name once wrappers are stripped"
            raise InputError(message, "leave one of them out with --drop")
        if name.endswith(("_flat_param", "flat_param_0")):
            message = f"{path}: {name} is an FSDP flat parameter, which records no shapes"
            raise InputError(message, "save the model again with a full state dict")
    return {new: tensors[old] for new, old in before.items()}
