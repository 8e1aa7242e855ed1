"""What llama.cpp's converter did to a weight, as the pieces that undo it."""

from collections.abc import Callable
from math import gcd, prod
from typing import NamedTuple

from normalize_ckpt.layout import Piece, Shape, View, dense
from normalize_ckpt.mappings.architectures import Architecture, Row
from normalize_ckpt.tensors import Elementwise


class GgufPart(NamedTuple):
    """A GGUF tensor, the shape it must have, and its place in a weight. No pieces: as it is."""

    name: str
    shape: Shape
    pieces: tuple[Piece, ...] = ()


def as_it_is(row: Row, _: Architecture) -> list[GgufPart]:
    return [GgufPart(row.gguf, row.shape)]


class Storage(NamedTuple):
    """Where a weight's values lie, and the map that restores each of them."""

    parts: Callable[[Row, Architecture], list[GgufPart]] = as_it_is
    undo: Elementwise | None = None


def module_of(name: str) -> str:
    """`attn_q` for `blk.0.attn_q.bias`."""
    words = name.split(".")
    return words[2] if words[0] == "blk" and len(words) > 2 else words[0]


def _swapped(shape: Shape, axis: int, start: int, sizes: Shape) -> tuple[Piece, ...]:
    """From `start` on, `axis` is stored as (outer, a, b, inner), and a and b change places."""
    lines, unit = prod(shape[:axis]), prod(shape[axis + 1 :])
    outer, a, b, inner = *sizes[:3], sizes[3] * unit
    line, start = shape[axis] * unit, start * unit
    stored = View(start, (line, a * b * inner, inner, b * inner, 1))
    wanted = View(start, (line, *dense((outer, b, a, inner))))
    before = [Piece((lines, start), View(0, (line, 1)), View(0, (line, 1)))] if start else []
    return *before, Piece((lines, outer, b, a, inner), stored, wanted)


def halves_apart(shape: Shape, heads: int) -> tuple[Piece, ...]:
    """For RoPE, llama.cpp interleaves the two halves of each head's rows."""
    return _swapped(shape, 0, 0, (heads, shape[0] // heads // 2, 2, 1))


def rope_permuted(row: Row, table: Architecture) -> list[GgufPart]:
    return [GgufPart(row.gguf, row.shape, halves_apart(row.shape, table.axes[row.axes[0]].units))]


def tiled(row: Row, table: Architecture) -> list[GgufPart]:
    """Value heads take the key heads in turn, where transformers groups them by key head."""
    axis = next(i for i, name in enumerate(row.axes) if name.endswith(("values", "value_heads")))
    values, groups = table.axes[row.axes[axis].split("+")[-1]], table.axes["keys"].units
    sizes = 1, values.units // groups, groups, values.width
    start = row.shape[axis] - values.size
    return [GgufPart(row.gguf, row.shape, _swapped(row.shape, axis, start, sizes))]


def _placed(name: str, shape: Shape, offset: int, strides: Shape) -> GgufPart:
    return GgufPart(name, shape, (Piece(shape, View(0, dense(shape)), View(offset, strides)),))


def _flipped(sizes: Shape) -> Shape:
    return *sizes[:-2], sizes[-1], sizes[-2]


def inputs_first(row: Row, table: Architecture) -> list[GgufPart]:
    """GGUF has every matrix as [outputs, inputs]."""
    if row.gguf.endswith(".bias"):
        return as_it_is(row, table)
    return [_placed(row.gguf, _flipped(row.shape), 0, _flipped(dense(row.shape)))]


def gate_and_up(row: Row, _: Architecture) -> list[GgufPart]:
    """The outputs of gate and up alternate along the last axis."""
    shape, strides = (*row.shape[:-1], row.shape[-1] // 2), (*dense(row.shape)[:-1], 2)
    if not row.gguf.endswith(".bias"):
        shape, strides = _flipped(shape), _flipped(strides)
    names = row.gguf, row.gguf.replace("ffn_gate", "ffn_up")
    return [_placed(name, shape, offset, strides) for offset, name in enumerate(names)]


def keys_and_values(row: Row, table: Architecture) -> list[GgufPart]:
    """Each head's key rows, then its value rows. GGUF keeps them apart, and the keys transposed."""
    (heads, both, _), value, rank = table.axes["keys_values"], table.axes["v"].width, row.shape[1]
    key, head = both - value, both * rank
    return [
        _placed(row.gguf.replace("kv_b", "k_b"), (heads, rank, key), 0, (head, 1, rank)),
        _placed(row.gguf.replace("kv_b", "v_b"), (heads, value, rank), key * rank, (head, rank, 1)),
    ]


def transposes(part: GgufPart) -> bool:
    return any(piece.target.strides[-1] > min(piece.target.strides) for piece in part.pieces)


class Strips(NamedTuple):
    """A part's move in two steps. Each strip fills `granule` elements of the weight."""

    gather: tuple[Piece, ...]
    place: tuple[Piece, ...]
    granule: int = 1


def in_strips(part: GgufPart, width: int) -> Strips:
    """A band of a transposed matrix takes a few columns of every row. With the blocks gathered
    into strips of columns first, only those are decoded. Other moves stay as they are.
    """
    if not transposes(part):
        return Strips((), part.pieces)
    (piece,), (*outer, rows, columns) = part.pieces, part.shape
    *steps, down, across = piece.target.strides
    width = gcd(width, columns)
    shape = (*outer, columns // width, rows, width)
    stored = View(0, (*dense(part.shape)[:-2], width, columns, 1))
    strips = View(0, dense(shape))
    placed = View(piece.target.offset, (*steps, across * width, down, across))
    return Strips((Piece(shape, stored, strips),), (Piece(shape, strips, placed),), across * width)
