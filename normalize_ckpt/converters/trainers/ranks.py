"""One torch.save of a sharded state dict for each rank, as verl and accelerate write them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.converters.trainers.checkpoint import Checkpoint, mostly_float32
from normalize_ckpt.converters.trainers.chunks import Chunk, assemble, chunk_of, misfit
from normalize_ckpt.converters.trainers.folders import matching, rank_files, several
from normalize_ckpt.converters.trainers.placements import (
    MeshSplit,
    UnknownPlacementError,
    box_of,
    fields_of,
    splits_of,
)
from normalize_ckpt.dtypes import DType
from normalize_ckpt.findings import Finding
from normalize_ckpt.formats.budget import bytes_in
from normalize_ckpt.formats.refusals import expecting, past_limit, unsupported
from normalize_ckpt.formats.state_dicts import find_state_dict
from normalize_ckpt.formats.stored import read_bytes
from normalize_ckpt.formats.torch_file import TorchFile, read_torch_file
from normalize_ckpt.formats.torch_tensors import bare, is_weight, kind_of, sizes_of
from normalize_ckpt.layout import Shape
from normalize_ckpt.tensors import Extent, Stored, Tensor

VERL = re.compile(r"model_world_size_(\d+)_rank_(\d+)\.pt")
ACCELERATE = re.compile(r"(pytorch_model_fsdp_\d+)_rank(\d+)\.bin")
REPLICA_SAMPLE = 1 << 16  # bytes of an unsharded tensor that are compared between ranks
MOST_LOCAL_SHARDS = 16
GATHER = "save a full state dict from the training run"
CRITIC_LEFT_OUT = Finding("files-left-out", "read the model in actor/, not critic/", ("critic",))


def read_verl(folder: Path) -> Checkpoint | None:
    shards = folder if (files := matching(folder, VERL)) else folder / "actor"
    if not (worlds := sorted({match[1] for match in files or matching(shards, VERL)}, key=int)):
        return None
    if len(worlds) > 1:
        saves = [f"model_world_size_{world}_*" for world in worlds]
        raise several(shards, "checkpoints", saves)
    paths = rank_files(shards, f"model_world_size_{worlds[0]}_rank_{{}}.pt", int(worlds[0]))
    tensors, described = _read_ranks(shards, paths), shards / "huggingface"
    home = described if described.is_dir() else shards
    critic = shards != folder and (folder / "critic").is_dir()
    notes = (CRITIC_LEFT_OUT,) if critic else ()
    return Checkpoint("verl's shards", paths, tensors, home, mostly_float32(tensors), None, notes)


def read_accelerate_ranks(folder: Path) -> Checkpoint | None:
    """The names do not give the number of ranks, so a missing last one shows only as a gap."""
    if not (files := matching(folder, ACCELERATE)):
        return None
    if len(models := sorted({match[1] for match in files})) > 1:
        raise several(folder, "models", models)
    paths = rank_files(folder, f"{models[0]}_rank{{}}.bin", 1 + max(int(m[2]) for m in files))
    tensors = _read_ranks(folder, paths)
    return Checkpoint("accelerate's shards", paths, tensors, folder, mostly_float32(tensors))


class DTensorShard(NamedTuple):
    """A DTensor's shard. Where it goes depends on the mesh, which all the ranks together show."""

    splits: tuple[MeshSplit, ...]
    place: Shape
    local: Chunk


@dataclass
class Sharded:
    """What the ranks hold of one tensor."""

    dtype: DType
    shape: Shape
    chunks: list[Chunk] = field(default_factory=list)
    placed: list[DTensorShard] = field(default_factory=list)
    sample: bytearray | None = None


def _read_ranks(folder: Path, paths: list[Path]) -> dict[str, Tensor]:
    found: dict[str, Sharded] = {}
    save_bytes = bytes_in(paths)
    for path in paths:  # one at a time, since a rank's records are far larger than what is kept
        file = read_torch_file(path, save_bytes)
        for name, record in find_state_dict(file.budget, file.root, is_weight).items():
            with expecting(path, f"the description of {name}"):
                _collect(file, name, record, found)
    tensors = {}
    for name in list(found):
        sharded = found.pop(name)
        with expecting(folder, f"the placement of {name}"):
            chunks = [*sharded.chunks, *_placed(folder, name, sharded)]
        tensors[name] = assemble(folder, name, sharded.dtype, sharded.shape, chunks)
    return tensors


def _collect(file: TorchFile, name: str, record: Any, found: dict[str, Sharded]) -> None:
    def entry(local: Tensor, shape: Shape) -> Sharded:
        sharded = found.get(name) or found.setdefault(name, Sharded(local.dtype, shape))
        if (sharded.dtype, sharded.shape) != (local.dtype, shape):
            raise misfit(file.path, name, "differ between ranks in dtype or global shape")
        return sharded

    value = bare(record)
    if kind_of(value) == "DTensor":
        fields = fields_of(value)
        local, spec = file.tensor(name, fields["_local_tensor"]), fields["_spec"]
        sharded = entry(local, sizes_of(value.args[2]))
        # A rank that is not in the mesh, as under pipeline parallelism, holds nothing.
        if (place := spec.state["mesh"].state["_coordinate_on_dim"]) is not None:
            try:
                splits = _shared(splits_of(spec))
            except UnknownPlacementError as error:
                raise unsupported(file.path, f"{name} has {error}", GATHER) from None
            chunk = chunk_of((), _shared(local.shape), local)
            sharded.placed.append(DTensorShard(splits, _shared(sizes_of(place)), chunk))
    elif kind_of(value) == "ShardedTensor":
        shards, metadata, *_ = value.state
        if len(shards) > MOST_LOCAL_SHARDS:
            raise past_limit(file.path, MOST_LOCAL_SHARDS, f"shards of {name} in one rank")
        for shard in map(fields_of, shards):
            local, box = file.tensor(name, shard["tensor"]), fields_of(shard["metadata"])
            if local.shape != sizes_of(box["shard_sizes"]):
                raise ValueError
            chunk = chunk_of(sizes_of(box["shard_offsets"]), local.shape, local)
            entry(local, sizes_of(fields_of(metadata)["size"])).chunks.append(chunk)
    else:
        local = file.tensor(name, record)
        _add_replica(file.path, name, entry(local, local.shape), local)


def _add_replica(path: Path, name: str, sharded: Sharded, local: Tensor) -> None:
    """A plain tensor that differs between ranks may be a shard that has lost its placement."""
    sample = read_bytes(local, 0, REPLICA_SAMPLE) if isinstance(local, Stored) else None
    if not sharded.chunks:
        sharded.chunks.append(chunk_of((0,) * len(local.shape), local.shape, local))
        sharded.sample = sample
    elif sample != sharded.sample:
        raise unsupported(path, f"{name} differs between ranks, but is not a DTensor", GATHER)


def _placed(folder: Path, name: str, sharded: Sharded) -> Iterator[Chunk]:
    mesh = tuple(1 + max(axis) for axis in zip(*(d.place for d in sharded.placed), strict=True))
    for splits, place, (_, held, data) in sharded.placed:
        try:
            start, shape, room = box_of(sharded.shape, splits, place, mesh)
        except UnknownPlacementError as error:
            raise unsupported(folder, f"{name} has {error}", GATHER) from None
        if held == shape:
            yield Chunk(start, held, data)
        elif all(a <= b <= c for a, b, c in zip(shape, held, room, strict=True)):
            padded = Stored(sharded.dtype, held, (data,)) if isinstance(data, Extent) else data
            yield chunk_of(start, shape, padded)
        elif 0 not in shape:
            how = f"do not add up to {list(sharded.shape)}: one of them is {list(held)}"
            raise misfit(folder, name, how, "shard-missing")


@lru_cache(maxsize=4096)
def _shared(value: tuple[Any, ...]) -> tuple[Any, ...]:
    """One object for equal values, which recur in every rank and layer."""
    return value
