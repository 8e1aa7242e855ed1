"""Puts a tensor together from the boxes of it that ranks saved."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.layout import Piece, Shape, View, corner, dense
from normalize_ckpt.tensors import Extent, Gathered, Stored, Tensor, strided

MOST_CUT_AXES = 4
ONE_SAVE = "check that all the files come from the same checkpoint, and that none is missing"


class Chunk(NamedTuple):
    """The box of this shape at index `start`. Plain bytes come as an extent: there are millions."""

    start: Shape
    shape: Shape
    data: Extent | Tensor


def chunk_of(start: Shape, shape: Shape, tensor: Tensor) -> Chunk:
    """Whatever `tensor` has beyond `shape` is padding."""
    if tensor.shape[1:] == shape[1:] and isinstance(tensor, Stored) and len(tensor.extents) == 1:
        path, offset, _ = tensor.extents[0]
        return Chunk(start, shape, Extent(path, offset, prod(shape) * tensor.dtype.size))
    if tensor.shape != shape:
        tensor = strided(tensor, shape, dense(tensor.shape))
    return Chunk(start, shape, tensor)


def assemble(
    folder: Path, name: str, dtype: DType, shape: Shape, chunks: Iterable[Chunk]
) -> Tensor:
    """Of several chunks for the same box, which are replicas, the first is used."""
    boxes: dict[tuple[Shape, Shape], Chunk] = {}
    for chunk in chunks:
        if 0 not in chunk.shape:
            boxes.setdefault(chunk[:2], chunk)
    ordered = [boxes[box] for box in sorted(boxes)]
    _require_cover(folder, name, shape, ordered)
    rows = [c.data for c in ordered if isinstance(c.data, Extent) and c.shape[1:] == shape[1:]]
    if len(rows) == len(ordered):  # the usual case, and the one that needs no copying
        return Stored(dtype, shape, tuple(rows) or (Extent(folder, 0, 0),))
    pieces = []
    for start, box, data in ordered:
        source = Stored(dtype, box, (data,)) if isinstance(data, Extent) else data
        pieces.append((source, Piece(box, View(0, dense(box)), corner(shape, start))))
    return Gathered(dtype, shape, tuple(pieces))


def _require_cover(folder: Path, name: str, shape: Shape, chunks: Sequence[Chunk]) -> None:
    if any(len(chunk.start) != len(shape) or len(chunk.shape) != len(shape) for chunk in chunks):
        raise misfit(folder, name, "differ from the full tensor in number of dimensions")
    if (found := sum(prod(chunk.shape) for chunk in chunks)) < prod(shape):
        how = f"hold {found:,} of its {prod(shape):,} values"
        raise misfit(folder, name, how, "shard-missing")
    cut = [
        axis
        for axis, size in enumerate(shape)
        if any(chunk.start[axis] or chunk.shape[axis] != size for chunk in chunks)
    ]
    if len(cut) > MOST_CUT_AXES:
        raise misfit(folder, name, f"split more than {MOST_CUT_AXES} dimensions", "limit-exceeded")
    # Boxes tile a box exactly when their corners, with alternating signs, add up to its corners.
    corners: Counter[Shape] = Counter()
    signs = [prod(sides) for sides in product((1, -1), repeat=len(cut))]
    whole = [((0,) * len(shape), shape, -1)] if prod(shape) else []
    for start, box, weight in (*whole, *((chunk.start, chunk.shape, 1) for chunk in chunks)):
        points = product(*((start[axis], start[axis] + box[axis]) for axis in cut))
        for point, sign in zip(points, signs, strict=True):
            corners[point] += sign * weight
    if any(corners.values()):
        raise misfit(folder, name, f"overlap, or reach outside its shape {list(shape)}")


def misfit(folder: Path, name: str, how: str, code: str = "file-damaged") -> InputError:
    return InputError(f"{folder}: the shards of {name} {how}", ONE_SAVE, code, [name])
