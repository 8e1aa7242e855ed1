"""From the chunks of a Megatron-Core checkpoint to the weights of a family's table."""

import re
from collections.abc import Iterator
from itertools import product
from math import prod
from pathlib import Path

from normalize_ckpt.converters.megatron.settings import DIFFERS, RunSettings
from normalize_ckpt.converters.trainers.arranged import RIGHT_CONFIG, apart, rearranged
from normalize_ckpt.converters.trainers.chunks import Chunk, assemble, chunk_of, misfit
from normalize_ckpt.converters.trainers.dcp import SavedTensor
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.architectures import MOST_LAYERS, Architecture
from normalize_ckpt.mappings.arrangements import ZERO_CENTRED
from normalize_ckpt.mappings.megatron import ARRANGEMENT
from normalize_ckpt.tensors import Extent, Stored, Tensor

Chunked = dict[str, tuple[SavedTensor, list[Chunk]]]
# Where a name lacks its number, the tensor has a leading axis for it, as long as this setting.
STACKS = {
    re.compile(r"(?<=^decoder\.layers\.)(?!\d)"): "num_hidden_layers",
    re.compile(r"(?<=\.experts\.experts\.)(?!\d)"): "num_experts",
}
FUSED = re.compile(r".*\.linear_(qkv|fc1)\.(weight|bias)")
MOST_PADDING = {"make_vocab_size_divisible_by": 128, "tensor_model_parallel_size": 64}


def weights_of(
    architecture: Architecture, chunked: Chunked, saved: RunSettings
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, (entry, chunks) in chunked.items():
        for own, tensor in _unstacked(architecture, name, entry, chunks):
            tensors.update(_unfused(architecture, own, tensor))
    usual = architecture.family.model_type in ZERO_CENTRED
    centred = bool(saved.values.get("layernorm_zero_centered_gamma", usual))
    weights = rearranged(architecture, ARRANGEMENT, tensors, centred)
    _cut_padding(architecture, weights, saved)
    if unused := sorted(weights.keys() - {row.name for row in architecture.rows()}):
        model = architecture.model
        wrong = f"{model.path} was trained with {some(unused)}, which the config has no place for"
        model.log.refuse_unless_allowed(DIFFERS, wrong, RIGHT_CONFIG, unused)
    return weights


def _unstacked(
    architecture: Architecture, name: str, entry: SavedTensor, chunks: list[Chunk]
) -> Iterator[tuple[str, Tensor]]:
    """Each layer and expert is put together from its own chunks, so most stay plain byte ranges."""
    path, stacks = architecture.model.path, [gap for gap in STACKS if gap.search(name)]
    counts = tuple(architecture.settings.number(STACKS[gap], MOST_LAYERS) for gap in stacks)
    if entry.shape[: len(counts)] != counts or prod(counts) > prod(entry.shape):
        wanted = " and ".join(f"{STACKS[gap]} {n}" for gap, n in zip(stacks, counts, strict=True))
        message = f"{path}: {entry.key} is {list(entry.shape)}, but the config has {wanted}"
        raise InputError(message, RIGHT_CONFIG, "config-mismatch", [entry.key])
    slices: dict[tuple[int, ...], list[Chunk]] = {}
    for chunk in chunks:
        for index, part in _sliced(path, entry, chunk, len(counts)):
            slices.setdefault(index, []).append(part)
    for index in product(*map(range, counts)):
        own = name
        for gap, number in zip(stacks, index, strict=True):
            own = gap.sub(f"{number}.", own, 1)
        yield (
            own,
            assemble(path, own, entry.dtype, entry.shape[len(counts) :], slices.get(index, ())),
        )


def _sliced(
    path: Path, entry: SavedTensor, chunk: Chunk, axes: int
) -> Iterator[tuple[tuple[int, ...], Chunk]]:
    """A rank may have saved several experts as one chunk."""
    start, box, data = chunk
    spans = [range(first, first + size) for first, size in zip(start[:axes], box, strict=False)]
    if len(spans) < axes or any(s.stop > size for s, size in zip(spans, entry.shape, strict=False)):
        raise misfit(path, entry.key, f"reach outside its shape {list(entry.shape)}")
    tensor = Stored(entry.dtype, box, (data,)) if isinstance(data, Extent) else data
    parts = apart(tensor, [box[axes:]] * prod(box[:axes]))
    for index, part in zip(product(*spans), parts, strict=True):
        yield index, chunk_of(start[axes:], part.shape, part)


def _unfused(architecture: Architecture, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Gate comes before up. Each KV group has its queries, any output gates, its key and value."""
    if not (match := FUSED.fullmatch(name)) or not tensor.shape:
        return {name: tensor}
    rows, number = tensor.shape[0], architecture.settings.number
    parts, turns = {"_w": rows // 2, "_v": rows // 2}, 1
    if match[1] == "qkv":
        turns, size = number("num_key_value_heads"), number("head_dim")
        queries = number("num_attention_heads") * size
        gates = (
            {".gate": queries}
            if "value_head" in architecture.axes or rows == 2 * (queries + turns * size)
            else {}
        )
        parts = {".query": queries, **gates, ".key": turns * size, ".value": turns * size}
    if rows != sum(parts.values()) or any(part % turns for part in parts.values()):
        message = f"{architecture.model.path}: {name} is {list(tensor.shape)}, "
        message += f"but the config implies {sum(parts.values())} rows"
        raise InputError(message, RIGHT_CONFIG, "config-mismatch", [name])
    split = apart(tensor, [(part, *tensor.shape[1:]) for part in parts.values()], turns)
    return {name + ending: part for ending, part in zip(parts, split, strict=True)}


def _cut_padding(
    architecture: Architecture, weights: dict[str, Tensor], saved: RunSettings
) -> None:
    """The rows that make the vocabulary divisible hold anything, and could be sampled."""
    model, size = architecture.model, architecture.size("vocab")
    ends = (architecture.embedding, architecture.head)
    if not (padded := [n for n in ends if n in weights and weights[n].shape[:1] > (size,)]):
        return
    rows = weights[padded[0]].shape[0]
    for name in padded:
        weights[name] = next(apart(weights[name], [(size, *weights[name].shape[1:])]))
    message = f"removed the vocabulary's padding, from {rows} rows to the config's {size}"
    model.log.note("padding-removed", message, padded)
    known = {key: n for key, n in saved.values.items() if type(n) is int}
    most = prod(known.get(key, usual) for key, usual in MOST_PADDING.items())
    if rows - size >= most or size < known.get("vocab_size", 0) < rows:
        wrong = f"{model.path}: {padded[0]} has {rows} rows, and those beyond the config's "
        wrong += f"vocab_size of {size} seem to be more than padding"
        fix = "if tokens were added, give their tokenizer, and their number with --set vocab_size=N"
        model.log.refuse_unless_allowed(DIFFERS, wrong, fix, ["vocab_size"])
