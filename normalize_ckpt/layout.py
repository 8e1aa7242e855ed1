"""Where the pieces of one tensor lie in another: the geometry of reading and of writing.

Everything is counted in elements of dense, row-major tensors. Nothing here touches data.
"""

from collections.abc import Iterator, Sequence
from math import prod
from operator import mul
from typing import Literal, NamedTuple

from normalize_ckpt.dtypes import DType

Shape = tuple[int, ...]
Side = Literal["source", "target"]


class View(NamedTuple):
    """A strided window on a dense tensor."""

    offset: int
    strides: Shape


class Piece(NamedTuple):
    """Two views of equal shape: `source` is copied to `target`.

    Neither view may overlap itself, which holds for any slice, reshape or transpose.
    """

    shape: Shape
    source: View
    target: View

    def span(self, side: Side) -> tuple[int, int]:
        """The smallest range of elements that holds this side's view."""
        offset, strides = self.source if side == "source" else self.target
        return offset, offset + sum(map(mul, self.shape, strides)) - sum(strides) + 1

    def is_dense(self) -> bool:
        """Whether this is one run of elements, in the same order on both sides."""
        start, stop = self.span("source")
        return stop - start == prod(self.shape) and self.source.strides == self.target.strides

    def transposes(self) -> bool:
        """Whether the axis that runs fastest in the target is not the one in the source."""
        axes = [axis for axis, size in enumerate(self.shape) if size > 1]
        return (
            bool(axes) and len({min(axes, key=view.strides.__getitem__) for view in self[1:]}) > 1
        )

    def clip(self, side: Side, start: int, stop: int) -> Iterator["Piece"]:
        """The parts of this piece whose elements on `side` lie in [start, stop)."""
        low, high = self.span(side)
        if high <= start or stop <= low or 0 in self.shape:
            return
        if start <= low and high <= stop:
            yield self
            return
        strides = (self.source if side == "source" else self.target).strides
        stride, axis = max((s, axis) for axis, s in enumerate(strides) if self.shape[axis] > 1)
        size = self.shape[axis]
        width = high - low - (size - 1) * stride
        # Steps [first, last) of the outermost axis fit whole; one on each side may fit in part.
        first = max(0, -((low - start) // stride))
        last = max(first, min(size, (stop - low - width) // stride + 1))
        if first > 0:
            yield from self._narrow(axis, first - 1, 1).clip(side, start, stop)
        if last > first:
            yield self._narrow(axis, first, last - first)
        if last < size:
            yield from self._narrow(axis, last, 1).clip(side, start, stop)

    def _narrow(self, axis: int, start: int, size: int) -> "Piece":
        shape, source, target = self
        return Piece(
            (*shape[:axis], size, *shape[axis + 1 :]),
            View(source.offset + start * source.strides[axis], source.strides),
            View(target.offset + start * target.strides[axis], target.strides),
        )


class Slot(NamedTuple):
    """A tensor to be written: pieces of named weights on zeros, or else the bytes `constant`."""

    dtype: DType
    shape: Shape
    pieces: tuple[tuple[str, Piece], ...] = ()
    constant: bytes = b""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size


Layout = dict[str, Slot]  # what one rank's files hold


def dense(shape: Sequence[int]) -> Shape:
    """The strides of a row-major tensor."""
    return tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))


def corner(tensor: Shape, start: Sequence[int]) -> View:
    """The view of a box that begins at index `start` of a tensor of this shape."""
    strides = dense(tensor)
    return View(sum(i * stride for i, stride in zip(start, strides, strict=True)), strides)


def whole(shape: Shape) -> Piece:
    """A tensor copied as it is."""
    view = View(0, (1,))
    return Piece((prod(shape),), view, view)
