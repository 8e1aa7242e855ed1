"""Reads a tensor that is put together from strided pieces of others.

Layers, experts and the bands of one weight repeat a few shapes at other offsets. So the geometry is
worked out without offsets, and remembered.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.compute.bands.base import NOTHING, Bands, Cached, Level, Span, cut
from normalize_ckpt.compute.bands.columns import columns_of
from normalize_ckpt.kernels.device import Bytes
from normalize_ckpt.layout import Piece, Shape, View
from normalize_ckpt.tensors import Gathered, Stored, Tensor

MATRIX_BYTES, PASS_BYTES = 36 << 20, 8 << 20  # the first has room for one of gpt-oss's experts
LARGE_TRANSPOSE = 1 << 20  # a piece of so many elements is worth loading LLVM for
# What is held of a piece's source. Every band of a transposed matrix needs some of each row. So the
# matrix is held whole if it fits, and else as many columns as do. Only a local file can be read by
# columns. Any other source takes a pass for each band, and therefore gets larger bands.
Holding = Literal["band", "matrix", "columns", "passes"]


class Outline:
    """A piece without its offsets, in the fewest axes. The first is the target's outermost."""

    def __init__(self, piece: Piece) -> None:
        self.piece = piece = piece.simplified()
        self.source_span, self.target_span = piece.span("source")[1], piece.span("target")[1]
        self.source_stride, self.target_stride = piece.source.strides[0], piece.target.strides[0]
        self.dense, self.transposes = piece.is_dense(), piece.transposes()
        self.large_transpose = self.transposes and prod(piece.shape) >= LARGE_TRANSPOSE

    def without_first_axis(self, window: int) -> "Outline | None":
        """If each step of that axis takes more than a band of the source, as an expert may."""
        shape, (_, source), (_, target) = self.piece
        if len(shape) == 1 or source[0] < max(source):
            return None
        inner = outline_of(shape[1:], source[1:], target[1:])
        return inner if inner.source_span > window else None


@lru_cache(maxsize=1024)
def outline_of(shape: Shape, source: Shape, target: Shape) -> Outline:
    return Outline(Piece(shape, View(0, source), View(0, target)))


class Move(NamedTuple):
    """One strided copy from elements [low, high) of the source. The rest is in bytes."""

    low: int
    high: int
    shape: Shape
    source_strides: Shape
    target_offset: int
    target_strides: Shape


@lru_cache(maxsize=1024)
def _moves(
    outline: Outline, steps: int, offset: int, length: int, phase: int, window: int, itemsize: int
) -> tuple[int, list[Move]]:
    """How many elements these steps of the first axis give to a range, and by which moves.

    They begin at `offset` of the range, and `phase` elements into a unit of the source.
    """
    shape, source, target = outline.piece
    piece = Piece((steps, *shape[1:]), source, View(offset, target.strides))
    strides = [tuple(stride * itemsize for stride in view.strides) for view in (source, target)]
    moves = [
        Move(*bit.span("source"), bit.shape, strides[0], bit.target.offset * itemsize, strides[1])
        for part in piece.clip("target", 0, length)
        for first in range(-phase, part.span("source")[1], window)
        for bit in part.clip("source", first, first + window)
    ]
    return sum(prod(move.shape) for move in moves), moves


class Placed(NamedTuple):
    """An outline that fills elements within [low, high), from element `origin` of its source on."""

    low: int
    high: int
    origin: int
    source: Bands
    outline: Outline
    holding: Holding = "band"

    def moves(self, start: int, stop: int) -> tuple[int, int, list[Move]]:
        """For elements [start, stop): where the moves count from, and what `_moves` gives."""
        low, high, origin, source, outline, holding = self
        stride, size = outline.target_stride, outline.piece.shape[0]
        first = max(0, (start - high) // stride + size)
        steps = min(size, (stop - 1 - low) // stride + 1) - first
        origin += first * outline.source_stride
        phase, window = origin % source.unit, source.window
        if holding in ("matrix", "columns"):
            phase, window = 0, outline.source_span
        offset = low + first * stride - start
        found = _moves(outline, steps, offset, stop - start, phase, window, source.itemsize)
        return origin, *found


class GatheredBands(Bands):
    tensor: Gathered

    def __init__(self, tensor: Gathered, level: Level) -> None:
        super().__init__(tensor, level)
        self._runs = [self._held(run) for run in _interleaved(self._place())]
        self._placed = [placed for run in self._runs for placed in run]
        self._lows = [placed.low for placed in self._placed]
        self._reach = list(accumulate((placed.high for placed in self._placed), max))
        self.shares_bands = all(placed.holding != "columns" for placed in self._placed)
        in_passes = any(placed.holding == "passes" for placed in self._placed)
        self._cut(PASS_BYTES if in_passes else level.memory.band_bytes, tensor.granule)

    def _place(self) -> Iterator[Placed]:
        for source, (shape, (origin, source_strides), (low, target_strides)) in self.tensor.pieces:
            if 0 in shape:
                continue
            bands = self.level.sources.open(source)
            outline, places = outline_of(shape, source_strides, target_strides), [(origin, low)]
            while inner := outline.without_first_axis(bands.window):
                places = [
                    (origin + i * outline.source_stride, low + i * outline.target_stride)
                    for origin, low in places
                    for i in range(outline.piece.shape[0])
                ]
                outline = inner
            for origin, low in places:
                yield Placed(low, low + outline.target_span, origin, bands, outline)

    def _held(self, run: list[Placed]) -> list[Placed]:
        """With what to hold of each source, where a band would need a little of all of it."""
        turned = [placed for placed in run if placed.outline.transposes]
        spanned = sum(placed.outline.source_span for placed in turned)
        if not turned or spanned <= turned[0].source.window:
            return run
        matrices = {(id(p.source.tensor), _matrix_at(p.source.tensor, p.origin)) for p in turned}

        def holding(placed: Placed) -> Holding:
            source, outline = placed.source.tensor, placed.outline
            start, stop = _matrix_at(source, placed.origin)
            fits = (stop - start) * self.itemsize * len(matrices) <= MATRIX_BYTES
            fits &= placed.origin + outline.source_span <= stop
            if fits and len(matrices) == 1:
                return "matrix"
            local = isinstance(source, Stored) and self.level.reader.descriptor(source)
            return "columns" if (fits or local) and len(outline.piece.shape) == 2 else "passes"

        return [p._replace(holding=holding(p)) if p.outline.transposes else p for p in run]

    def steps(self) -> Iterator[tuple[int, int]]:
        """Pieces that interleave go together, and the zeros after them too."""
        edges = [*(run[0].low for run in self._runs), self.size]
        yield from cut(0, edges[0], self.window)
        for run, (start, stop) in zip(self._runs, pairwise(edges), strict=True):
            yield from cut(start, stop, self._step(run[0]))

    def _step(self, placed: Placed) -> int:
        outline = placed.outline
        most = self.window if placed.holding == "passes" else placed.source.window
        rows = most // max(outline.source_stride, outline.target_stride)
        return rows * outline.target_stride or most

    def _overlapping(self, start: int, stop: int) -> list[Placed]:
        near = self._placed[bisect_right(self._reach, start) : bisect_left(self._lows, stop)]
        return near if len(near) < 2 else [placed for placed in near if start < placed.high]

    def span(self, start: int, stop: int) -> Span:
        for low, high, origin, source, outline, _ in self._overlapping(start, stop):
            if outline.dense and low <= start and stop <= high and stop - start <= source.window:
                return source.span(origin + start - low, origin + stop - low)  # with no copy
        return self, start, stop

    def read(self, start: int, stop: int) -> Bytes:
        bands, start, stop = self.span(start, stop)
        return Bands.read(bands, start, stop)

    def _make(self, start: int, stop: int) -> Bytes:
        out = self.level.memory.staging("stored", (stop - start) * self.itemsize)
        self._gather(start, stop, out)
        return out

    def fill(self, start: int, out: Bytes) -> Bytes:
        stop = start + len(out) // self.itemsize
        # The columns that a range needs are held beside it, so then it must not be long.
        ranges = [(start, stop)] if self.shares_bands else cut(start, stop, self.window)
        for first, last in ranges:
            self._gather(first, last, out[(first - start) * self.itemsize :])
        return out

    def _gather(self, start: int, stop: int, out: Bytes) -> None:
        found = [(placed, *placed.moves(start, stop)) for placed in self._overlapping(start, stop)]
        if sum([count for _, _, count, _ in found]) < stop - start:
            out[: (stop - start) * self.itemsize] = 0
        kind = f"u{self.itemsize}"
        for i, (placed, origin, _, moves) in enumerate(found):
            for low, high, shape, source_strides, offset, target_strides in moves:
                values: NDArray[Any]
                if placed.holding == "columns":
                    values = self._columns(placed, i, len(found), origin + low, shape)
                else:
                    data = self._range(placed, origin + low, origin + high)
                    values = np.ndarray(shape, kind, data, 0, source_strides)
                target: NDArray[Any] = np.ndarray(shape, kind, out, offset, target_strides)
                if placed.outline.large_transpose:
                    self.level.memory.transpose(values, target)
                else:
                    target[...] = values

    def _range(self, placed: Placed, start: int, stop: int) -> Bytes:
        level, source = self.level, placed.source.tensor
        if placed.holding != "matrix":
            return placed.source.read(start, stop)
        held = level.held.get("matrix 0", NOTHING)
        if held.rows or not held.covers(source, start, stop):
            first, last = _matrix_at(source, start)
            level.held["matrix 0"] = NOTHING
            out = level.memory.staging("matrix 0", (last - first) * self.itemsize)
            held = Cached(source, first, last, placed.source.fill(first, out))
            level.held["matrix 0"] = held
        return held.data[(start - held.start) * self.itemsize :]

    def _columns(
        self, placed: Placed, index: int, pieces: int, start: int, shape: Shape
    ) -> NDArray[Any]:
        """For one of the `pieces` of a band, which share the room."""
        step, pitch = placed.outline.piece.source.strides
        wanted, rows = (shape[0] - 1) * step + 1, range(start, start + shape[1] * pitch, pitch)
        left = (placed.origin + placed.outline.source_span - 1 - start) % pitch + 1
        room = MATRIX_BYTES // pieces // self.itemsize // len(rows)
        ahead = max(wanted, min(left, room))
        data = columns_of(self.level, f"matrix {index}", placed.source.tensor, rows, wanted, ahead)
        return data.view(f"u{self.itemsize}")[:, ::step].T

    def _inputs(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        for placed in self._overlapping(start, stop):
            source, (origin, _, moves) = placed.source.tensor, placed.moves(start, stop)
            if placed.holding == "matrix":
                yield source, *_matrix_at(source, origin)
            else:
                yield from ((source, origin + move.low, origin + move.high) for move in moves)


def _interleaved(pieces: Iterable[Placed]) -> list[list[Placed]]:
    """In the target's order, with those together whose ranges overlap."""
    runs, reach = list[list[Placed]](), 0
    for placed in sorted(pieces, key=attrgetter("low")):
        if placed.low >= reach:
            runs.append([])
        runs[-1].append(placed)
        reach = max(reach, placed.high)
    return runs


def _matrix_at(stack: Tensor, index: int) -> tuple[int, int]:
    """The range of the matrix that has this element."""
    each = prod(stack.shape[-2:])
    return index - index % each, index - index % each + each
