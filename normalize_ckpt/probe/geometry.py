"""Two copies in a row as one, for loaders that go through a buffer."""

from collections.abc import Iterator
from typing import NamedTuple

from normalize_ckpt.layout import Piece, View


class CopyAxis(NamedTuple):
    """`near` is the stride in the buffer, and `far` that in the tensor on the other side."""

    near: int
    far: int
    size: int


class Box(NamedTuple):
    """Offsets, and axes from the longest stride in the buffer to the shortest."""

    near: int
    far: int
    axes: tuple[CopyAxis, ...]

    @property
    def width(self) -> int:
        return 1 + sum(axis.near * (axis.size - 1) for axis in self.axes)

    def at(self, index: int, axis: CopyAxis) -> "Box":
        return Box(self.near + index * axis.near, self.far + index * axis.far, self.axes)


def _box(shape: tuple[int, ...], near: View, far: View) -> Box:
    shape, far, near = Piece(shape, far, near).simplified()
    axes = () if shape == (1,) else tuple(map(CopyAxis, near.strides, far.strides, shape))
    return Box(near.offset, far.offset, axes)


def through(first: Piece, second: Piece) -> list[Piece]:
    """What `first` writes and `second` then reads, as copies from the start to the end."""
    written = _box(first.shape, first.target, first.source)
    read = _box(second.shape, second.source, second.target)
    return [piece.simplified() for piece in _meet(written, read)]


def _meet(a: Box, b: Box) -> Iterator[Piece]:
    """Copies from the far side of `a` to that of `b`. Each level takes the longest stride."""
    if a.near + a.width <= b.near or b.near + b.width <= a.near:
        return
    if not (stride := max((box.axes[0].near for box in (a, b) if box.axes), default=0)):
        yield Piece((), View(a.far, ()), View(b.far, ()))
        return
    for outer_a, inner_a in _in_steps(a, stride):
        for outer_b, inner_b in _in_steps(b, stride):
            gap = inner_a.near - inner_b.near
            # Step i of `a` can meet step i + shift of `b`.
            low = max((gap - inner_b.width) // stride + 1, 1 - outer_a.size)
            for shift in range(low, min(-(-(gap + inner_a.width) // stride), outer_b.size)):
                start, stop = max(0, -shift), min(outer_a.size, outer_b.size - shift)
                boxes = inner_a.at(start, outer_a), inner_b.at(start + shift, outer_b)
                for shape, source, target in _meet(*boxes):
                    yield Piece(
                        (stop - start, *shape),
                        View(source.offset, (outer_a.far, *source.strides)),
                        View(target.offset, (outer_b.far, *target.strides)),
                    )


def _in_steps(box: Box, stride: int) -> Iterator[tuple[CopyAxis, Box]]:
    """The box as parts, each an axis of this stride over a box of shorter strides."""
    once = CopyAxis(stride, 0, 1)
    if not box.axes or stride % box.axes[0].near:
        yield once, box
        return
    outer, rest = box.axes[0], box.axes[1:]
    group = stride // outer.near
    steps, left = divmod(outer.size, group)

    def inner(size: int) -> Box:
        return box._replace(axes=(outer._replace(size=size), *rest) if size > 1 else rest)

    if steps:
        yield CopyAxis(stride, outer.far * group, steps), inner(group)
    if left:
        yield once, inner(left).at(steps * group, outer)
