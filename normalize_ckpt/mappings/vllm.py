"""How vLLM divides a model among its ranks, and what it calls the parts."""

import struct
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Layout, Piece, Slot, corner
from normalize_ckpt.mappings.architectures import EMBEDDING, HEAD, LAYER, Architecture, Axis, Row
from normalize_ckpt.parallel import Parallel

OLDEST, NEWEST = (0, 20), (0, 35)  # the series whose rank files are known
GPUS = ("sm90", "sm80", "sm100")  # the families that can be traced; the probe starts as the first
RANK_RECORD = "rank-layout.json"  # beside rank files whose layout was traced


def rank_file(parallel: Parallel, gpu: int, part: int | str) -> str:
    stage, rank = divmod(gpu, parallel.tp)
    place = f"pp-{stage}-tp-{rank}" if parallel.pp > 1 else f"rank-{rank}"
    return f"model-{place}-part-{part}.safetensors"


class Share(NamedTuple):
    """A rank's part of an axis: `size` elements from `start`, some of them perhaps padding."""

    start: int
    size: int


Split = Callable[[Axis, int, int], Share | None]


def even(axis: Axis, rank: int, tp: int) -> Share | None:
    return None if axis.units % tp else Share(axis.size // tp * rank, axis.size // tp)


def even_or_repeated(axis: Axis, rank: int, tp: int) -> Share | None:
    if tp <= axis.units:
        return even(axis, rank, tp)
    return None if tp % axis.units else Share(rank // (tp // axis.units) * axis.width, axis.width)


def padded(axis: Axis, rank: int, tp: int) -> Share | None:
    return even(axis._replace(units=axis.units + -axis.units % 64), rank, tp)


SPLITS: dict[str, Split] = {"q": even, "kv": even_or_repeated, "ffn": even, "vocab": padded}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
FUSED_INTO = {part: whole for whole, parts in FUSED.items() for part in parts}
ONE = Slot(DType.F32, (), constant=struct.pack("<f", 1))
CONSTANTS = {f"self_attn.attn._{name}_scale": ONE for name in ("k", "v", "q", "prob")}
# Weights that transformers' class has and vLLM's lacks, by model type.
ABSENT = {"qwen3": ("o_proj.bias",)}


def indivisible(axes: Mapping[str, Axis], tp: int) -> list[Axis]:
    """The axes that cannot be split among `tp` ranks."""
    return [axis for name, axis in axes.items() if name in SPLITS and not SPLITS[name](axis, 0, tp)]


def rank_layout(architecture: Architecture, rank: int, tp: int, dtype: DType, tied: bool) -> Layout:
    groups: defaultdict[str, list[Row]] = defaultdict(list)
    for row in architecture.rows():  # the tables list fused parts in vLLM's order
        groups[".".join(FUSED_INTO.get(word, word) for word in row.name.split("."))].append(row)
    if tied:  # a tensor with two names is stored under the one that sorts first
        groups[HEAD] = groups.pop(EMBEDDING)
    shares = {
        name: (SPLITS[name](axis, rank, tp) if name in SPLITS else None) or Share(0, axis.size)
        for name, axis in architecture.axes.items()
    }
    layout = {name: _stacked(rows, shares, dtype) for name, rows in groups.items()}
    layers = map(LAYER.format, range(architecture.layers))
    return layout | {layer + name: slot for layer in layers for name, slot in CONSTANTS.items()}


def _stacked(rows: list[Row], shares: Mapping[str, Share], dtype: DType) -> Slot:
    """This rank's share of each weight, one below the other."""
    rest = rows[0].axes[1:]
    height = sum(shares[row.axes[0]].size for row in rows)
    shape = (height, *(shares[axis].size for axis in rest))
    pieces, top = [], 0
    for row in rows:
        mine = [shares[axis] for axis in row.axes]
        box = tuple(
            min(size, end - start) for (start, size), end in zip(mine, row.shape, strict=True)
        )
        if min(box) > 0:
            source = corner(row.shape, [share.start for share in mine])
            pieces.append((row.name, Piece(box, source, corner(shape, [top, *[0] * len(rest)]))))
        top += mine[0].size
    return Slot(dtype, shape, tuple(pieces))
