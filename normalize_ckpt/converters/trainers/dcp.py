"""Torch distributed checkpoints: `.metadata` lists the chunks, each a small zip in a `.distcp`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from normalize_ckpt.converters.trainers.checkpoint import Checkpoint, mostly_float32
from normalize_ckpt.converters.trainers.chunks import Chunk, assemble, chunk_of, misfit
from normalize_ckpt.converters.trainers.folders import (
    METADATA,
    home_of,
    matching,
    require_all,
    several,
)
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError, coded
from normalize_ckpt.formats.access import ahead, open_binary, read_at
from normalize_ckpt.formats.budget import Budget, bytes_in
from normalize_ckpt.formats.checksums import inside
from normalize_ckpt.formats.pickles import Record, unpickle
from normalize_ckpt.formats.refusals import cut_short, expecting, past_limit, unsupported
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.formats.state_dicts import DEEPEST, VISITS, find_state_dict
from normalize_ckpt.formats.torch_file import read_archive
from normalize_ckpt.formats.torch_tensors import dtype_named, kind_of, name_of, sizes_of
from normalize_ckpt.layout import Shape
from normalize_ckpt.tensors import Extent

PARTS = re.compile(r"\.metadata(\.tmp)?|.+\.distcp")
SUBFOLDERS = re.compile(r"pytorch_model_fsdp_\d+")
# A chunk can be far smaller than a tensor, so the bytes of shards count for more than a file's.
BYTES_COUNT, MOST_SHARES = 4, 512
LONGEST_PREAMBLE = 4096
CONSOLIDATE = "consolidate it with `python -m torch.distributed.checkpoint.format_utils`"


class SavedTensor(NamedTuple):
    """A tensor of the model, under the `key` that the checkpoint gives it."""

    key: str
    dtype: DType
    shape: Shape


class ChunkExtent(NamedTuple):
    """Where the zip of one chunk lies in its file."""

    offset: int
    length: int
    entry: SavedTensor
    start: Shape
    shape: Shape


class Saved(NamedTuple):
    """`objects` says where the values that are no tensors lie, by key."""

    paths: list[Path]
    tensors: dict[str, tuple[SavedTensor, list[Chunk]]]
    objects: dict[str, Extent]


def read_dcp(folder: Path) -> Checkpoint | None:
    if len(inner := [match[0] for match in matching(folder, SUBFOLDERS)]) > 1:
        raise several(folder, "models", inner, "give one of them as the source")
    shards = folder / inner[0] if inner else folder
    if not (present := [shards / match[0] for match in matching(shards, PARTS)]):
        return None
    if present == [shards / METADATA] and not (inner or _is_pickle(present[0])):
        return None  # other programs use the name too
    saved = read_chunks(shards)
    tensors = {}
    for name in list(saved.tensors):
        (_, dtype, shape), chunks = saved.tensors.pop(name)
        tensors[name] = assemble(shards, name, dtype, shape, chunks)
    home = home_of(shards) if SUBFOLDERS.fullmatch(shards.name) and not inner else folder
    what = "a torch distributed checkpoint"
    return Checkpoint(what, saved.paths, tensors, home, mostly_float32(tensors))


def read_chunks(
    shards: Path, ignored: tuple[str, ...] = (), objects: tuple[str, ...] = ()
) -> Saved:
    """Nothing is read of the tensors whose keys start with one of the `ignored`."""
    present = [shards / match[0] for match in matching(shards, PARTS)]
    if (index := shards / METADATA) not in present:
        message = f"{shards} has no {METADATA}, which is written last"
        fix = "wait until the save has finished; if this is a copy, copy the hidden file too"
        raise InputError(message, fix, "still-being-written", [METADATA])
    with expecting(index, "its list of chunks"):
        entries, places, others = _read_index(index, _budget(index, present), ignored, objects)
    with coded("file-damaged"):
        files = require_all(shards, [shards / inside(index, name) for name in places])
    chunks: dict[str, list[Chunk]] = defaultdict(list)
    known: Preambles = {}
    for path, name in zip(files, list(places), strict=True):
        for key, chunk in _chunks_in(path, sorted(places.pop(name), key=lambda p: p.offset), known):
            chunks[key].append(chunk)
    tensors = {name: (entry, chunks[entry.key]) for name, entry in entries.items()}
    return Saved([index, *files], tensors, others)


def _budget(path: Path, shards: list[Path]) -> Budget:
    return Budget(path, BYTES_COUNT * bytes_in(shards), MOST_SHARES)


def _is_pickle(path: Path) -> bool:
    if not path.is_file():
        return False
    with open_binary(path) as file:
        return file.read(1) == b"\x80"


def _read_index(
    index: Path, budget: Budget, ignored: tuple[str, ...], objects: tuple[str, ...]
) -> tuple[dict[str, SavedTensor], dict[str, list[ChunkExtent]], dict[str, Extent]]:
    """The model's tensors by name, their chunks by file, and where the `objects` are."""
    sniff(index)
    with open_binary(index) as file:
        metadata = unpickle(file, budget).state
    described = metadata["state_dict_metadata"]
    records = find_state_dict(budget, _nested(budget, metadata, ignored), _is_weight)
    keys = {record: key for key, record in described.items()}
    entries, boxes = {}, {}
    for name, record in records.items():
        properties = record.state["properties"].state
        dtype = properties["dtype"] if type(properties) is dict else properties[0]
        shape = sizes_of(record.state["size"])
        entries[name] = entry = SavedTensor(keys[record], dtype_named(index, name, dtype), shape)
        listed = record.state.pop("chunks")
        sizes = ((sizes_of(c.state["offsets"]), sizes_of(c.state["sizes"])) for c in listed)
        boxes[entry.key] = entry, {start: box for start, box in sizes if 0 not in box}
        listed.clear()
    places: dict[str, list[ChunkExtent]] = defaultdict(list)
    others = {}
    for item, stored in metadata["storage_data"].items():
        key, where = item.state["fqn"], stored.state
        if key in objects:
            path = index.parent / inside(index, name_of(where["relative_path"]))
            others[key] = Extent(path, *sizes_of((where["offset"], where["length"])))
        elif type(key) is str and key in boxes:
            if where.get("transform_descriptors"):
                raise unsupported(index, f"{key} is compressed", CONSOLIDATE)
            (entry, wanted), start = boxes[key], sizes_of(item.state["offset"])
            if start in wanted:
                offset, length = sizes_of((where["offset"], where["length"]))
                place = ChunkExtent(offset, length, entry, start, wanted.pop(start))
                places[name_of(where["relative_path"])].append(place)
    return entries, dict(sorted(places.items())), others


def _nested(budget: Budget, metadata: dict[str, Any], ignored: tuple[str, ...]) -> dict[str, Any]:
    """The state as it was given to `dcp.save`, which joined the nested keys with dots."""
    root: dict[str, Any] = {}
    routes = metadata.get("planner_data") or {}
    for key, record in metadata["state_dict_metadata"].items():
        if kind_of(record) == "TensorStorageMetadata" and not str(key).startswith(ignored):
            if len(route := routes.get(key, (key,))) > DEEPEST:
                raise past_limit(budget.path, DEEPEST, "levels of nesting")
            budget.spend(VISITS, len(route))
            *branches, leaf = (str(s) if type(s) is int else name_of(s) for s in route)
            level = root
            for branch in branches:
                level = level.setdefault(branch, {})
            if level.setdefault(leaf, record) is not record:
                raise ValueError
    return root


def _is_weight(value: Any) -> bool:
    return type(value) is Record and value.state["size"] != ()


# For chunks of one type and shape in zips of one length: the bytes that come before their values.
Preambles = dict[tuple[DType, Shape, int], bytes]


def _chunks_in(
    path: Path, places: list[ChunkExtent], known: Preambles
) -> Iterator[tuple[str, Chunk]]:
    sniff(path)
    if (end := max(place.offset + place.length for place in places)) > path.stat().st_size:
        raise cut_short(path, f"{METADATA} expects at least {end:,}")
    budget = _budget(path, [path])
    with open_binary(path) as file:
        for place in ahead(file, places, lambda each: (each.offset, LONGEST_PREAMBLE)):
            yield place.entry.key, _chunk_at(file, budget, place, known)


def _chunk_at(file: BinaryIO, budget: Budget, place: ChunkExtent, known: Preambles) -> Chunk:
    """Most zips begin exactly like one that was parsed before, which saves nearly all the time."""
    path, (offset, length, (key, dtype, _), start, shape) = budget.path, place
    preamble = known.get(kind := (dtype, shape, length))
    if preamble and read_at(file, offset, len(preamble)) == preamble:
        return Chunk(start, shape, Extent(path, offset + len(preamble), prod(shape) * dtype.size))
    if read_at(file, offset, 2) != b"PK":
        raise unsupported(path, f"a chunk of {key} is not in torch.save's format", CONSOLIDATE)
    archive = read_archive(file, Extent(path, offset, length), budget)
    tensor = archive.tensor(key, archive.root)
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise misfit(path, key, f"do not have the dtype and shape that {METADATA} gives")
    chunk = chunk_of(start, shape, tensor)
    if isinstance(chunk.data, Extent) and chunk.data.offset - offset <= LONGEST_PREAMBLE:
        known[kind] = read_at(file, offset, chunk.data.offset - offset)
    return chunk
