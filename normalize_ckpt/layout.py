"""Where the pieces of one tensor lie in another: the geometry of reading and of writing.

Everything is counted in elements of dense, row-major tensors. Nothing here touches data.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from operator import mul
from typing import Literal, NamedTuple

from normalize_ckpt.dtypes import DType

Shape = tuple[int, ...]
Side = Literal["source", "target"]
PRIME = (1 << 127) - 1
POINTS = (0x9E3779B97F4A7C15F39CC0605CEDC835, 0x6A09E667F3BCC908B2FB1366EA957D3E)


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
        fastest = {min(axes, key=view.strides.__getitem__) for view in self[1:] if axes}
        return len(fastest) > 1

    def moved(self, distance: int) -> "Piece":
        return self._replace(target=View(self.target.offset + distance, self.target.strides))

    def simplified(self) -> "Piece":
        """The same copy in the fewest axes, in the target's order."""
        axes: list[tuple[int, int, int]] = []
        given = zip(self.target.strides, self.source.strides, self.shape, strict=True)
        for target, source, size in sorted(given):
            if axes and (target, source) == (axes[-1][0] * axes[-1][2], axes[-1][1] * axes[-1][2]):
                axes[-1] = (*axes[-1][:2], axes[-1][2] * size)
            elif size > 1:
                axes.append((target, source, size))
        targets, sources, shape = zip(*(axes[::-1] or [(1, 1, 1)]), strict=True)
        return Piece(shape, View(self.source.offset, sources), View(self.target.offset, targets))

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


@dataclass(frozen=True, slots=True, eq=False)
class Stacked:
    """The pieces of a stack of experts, each with its weight's name.

    A large MoE has a million. But all ranks have the same `weights` and all layers the same
    `places`, so they share the two tuples.
    """

    weights: tuple[str, ...]
    places: tuple[Piece, ...]

    def __iter__(self) -> Iterator[tuple[str, Piece]]:
        return zip(self.weights, self.places, strict=True)

    def __len__(self) -> int:
        return len(self.weights)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | Stacked) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))


class Slot(NamedTuple):
    """A tensor to be written: pieces of named weights on zeros, or else the bytes `constant`."""

    dtype: DType
    shape: Shape
    pieces: tuple[tuple[str, Piece], ...] | Stacked = ()
    constant: bytes = b""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size

    @property
    def weights(self) -> tuple[str, ...]:
        """Each piece's."""
        pieces = self.pieces
        return pieces.weights if isinstance(pieces, Stacked) else tuple(name for name, _ in pieces)

    def taking(self, weights: tuple[str, ...]) -> "Slot":
        """The same pieces of other weights."""
        if isinstance(self.pieces, Stacked):
            return self._replace(pieces=Stacked(weights, self.pieces.places))
        return self._replace(pieces=tuple(zip(weights, (p for _, p in self.pieces), strict=True)))

    def signatures(self) -> dict[str, int]:
        """By weight. They are the same however the copying is cut into pieces."""
        totals: dict[str, int] = {}
        for name, (shape, *views) in self.pieces:
            totals[name] = (totals.get(name, 0) + signature(shape, *views)) % PRIME
        return totals


Layout = dict[str, Slot]  # what one rank's files hold


def weights_in(slots: Iterable[Slot]) -> set[str]:
    return set().union(*{slot.weights for slot in slots})


def differing(ours: Layout, theirs: Layout) -> Iterator[str]:
    """The tensors that only one has, or that would hold other values."""
    yield from ours.keys() ^ theirs.keys()
    for name in ours.keys() & theirs.keys():
        a, b = ours[name], theirs[name]
        alike = a._replace(pieces=()) == b._replace(pieces=())
        if a != b and not (alike and a.signatures() == b.signatures()):
            yield name


def same_layouts(ours: Sequence[Layout], theirs: Sequence[Layout]) -> bool:
    return not any(any(differing(*pair)) for pair in zip(ours, theirs, strict=True))


@lru_cache(maxsize=4096)
def signature(shape: Shape, *views: View) -> int:
    """A polynomial hash of the indices that each element has in these views.

    It is a sum over the elements, so those of a tiling add up to the whole's. It is also a product
    of geometric series, so it costs the same for any size.
    """

    def power(exponents: Iterable[int]) -> int:
        return prod(pow(x, n, PRIME) for x, n in zip(POINTS, exponents, strict=False)) % PRIME

    total = power(view.offset for view in views)
    for axis, size in enumerate(shape):
        step = power(view.strides[axis] for view in views)
        total *= size if step == 1 else (pow(step, size, PRIME) - 1) * pow(step - 1, -1, PRIME)
    return total % PRIME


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
