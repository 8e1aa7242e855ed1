"""What a model is made of. A tensor is plain data: where its bytes are, or how to make them.

The kinds nest, and `compute.bands` gives any range of elements of any of them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate
from math import lcm, prod
from pathlib import Path
from typing import Literal, NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Piece, Shape, View, dense


@dataclass(frozen=True, slots=True)
class Dense:
    """Row-major elements."""

    dtype: DType
    shape: Shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.size


class Extent(NamedTuple):
    """A run of bytes in a file."""

    path: Path
    offset: int
    length: int


@dataclass(frozen=True, slots=True)  # a large MoE has 200,000 of these
class Stored(Dense):
    """Its bytes are these extents, in order."""

    extents: tuple[Extent, ...]

    @property
    def path(self) -> Path:
        """The file to name in a message."""
        return self.extents[0].path

    def file_at(self, offset: int) -> Path:
        """The file that has this byte."""
        ends = accumulate(extent.length for extent in self.extents)
        return next(e.path for e, end in zip(self.extents, ends, strict=True) if offset < end)


@dataclass(frozen=True)
class Supplied(Dense):
    """Its bytes come whole from a function, which gets those of `inputs` when they are needed."""

    make: Callable[..., bytes]
    inputs: tuple["Tensor", ...] = ()


@dataclass(frozen=True)
class Gathered(Dense):
    """Put together from pieces of others of its dtype. What no piece covers is zero.

    Any range can be read, but most cheaply between multiples of `granule`.
    """

    pieces: tuple[tuple["Tensor", Piece], ...] = ()
    granule: int = 1

    @cached_property
    def _spans(self) -> list[tuple[int, int]]:
        return [piece.span("target") for _, piece in self.pieces]

    @cached_property
    def transposes(self) -> bool:
        return any(piece.transposes() for _, piece in self.pieces)

    def overlapping(self, start: int, stop: int) -> list[tuple["Tensor", Piece]]:
        spans = zip(self._spans, self.pieces, strict=True)
        return [pair for (low, high), pair in spans if low < stop and start < high]


class Codec(NamedTuple):
    """A formula of `kernels.formulas`, and the constants that it is compiled with."""

    name: str
    constants: tuple[int, ...] = ()


class Component(NamedTuple):
    """One tensor of a quantized weight: every `values` decoded values take `items` of it.

    Items are elements, or whole columns where the format stores the weight transposed.
    With `values` 0 the tensor is needed whole, like a lookup table.
    """

    tensor: "Tensor"
    values: int = 0
    items: int = 0
    by_column: bool = False


class Packed(NamedTuple):
    """A quantized weight."""

    codec: Codec
    components: tuple[Component, ...]


class Delta(NamedTuple):
    """Add `scale * up @ down`. With a `magnitude` (DoRA), then give each row that length,
    or each column if `by_column`. All three tensors are float32.
    """

    down: "Tensor"
    up: "Tensor"
    scale: float
    magnitude: "Tensor | None" = None
    by_column: bool = False


class Elementwise(NamedTuple):
    """A function of each value alone."""

    operation: Literal["add", "multiply", "log of negative"]
    operand: float = 0.0


@dataclass(frozen=True)
class Computed(Dense):
    """A recipe: decode `source` to float32, apply `maps`, add `deltas`, round once to `dtype`."""

    source: "Tensor | Packed"
    deltas: tuple[Delta, ...] = ()
    maps: tuple[Elementwise, ...] = ()

    @cached_property
    def decoded(self) -> "Computed":
        """The first step alone."""
        return Computed(DType.F32, self.shape, self.source)

    @property
    def columns(self) -> int:
        """The length of a row. To a delta, a convolution's kernel is one row."""
        return self.deltas[0].down.shape[1] if self.deltas else (self.shape or (1,))[-1]

    @cached_property
    def granule(self) -> int:
        """The recipe can be run on any range of values that starts and ends at a multiple."""
        components = self.source.components if isinstance(self.source, Packed) else ()
        row = self.columns if self.deltas else 1
        return lcm(row, *(component.values for component in components if component.values))


class Scaling(NamedTuple):
    """How new scales follow from the largest magnitude in each `block` of rows and columns.

    The weights that are `fused`, by their names, share a global scale.
    """

    codec: Codec
    dtype: DType
    block: tuple[int, int]
    fused: tuple[tuple[str, "Tensor"], ...] = ()


@dataclass(frozen=True, eq=False)
class Encoding:
    """How the matrix `name` becomes codes: `codec` gives a byte for each value, which `pack` packs.

    The codec reads the `operands`, all of one shape, and the new scales if it has a `scaling`.
    It can be run on any range of values that starts and ends at a multiple of `granule`.
    """

    name: str
    operands: tuple["Tensor", ...]
    codec: Codec
    granule: int
    pack: Codec | None = None
    scaling: Scaling | None = None


@dataclass(frozen=True)
class Encoded(Dense):
    """One of the tensors that an encoding gives."""

    encoding: Encoding
    part: Literal["codes", "scales", "global scale"] = "codes"


Tensor = Stored | Supplied | Gathered | Computed | Encoded


def constant(dtype: DType, shape: Shape, data: bytes) -> Supplied:
    return Supplied(dtype, shape, partial(bytes, data))


def recipe(tensor: Tensor) -> Computed:
    if isinstance(tensor, Computed):
        return tensor
    unrounded = cast(tensor, DType.F32) if any(recipes(tensor)) else tensor
    return Computed(tensor.dtype, tensor.shape, unrounded)


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    """A recipe is rounded straight to the new type, so that it is still rounded only once."""
    if tensor.dtype is dtype:
        return tensor
    if isinstance(tensor, Gathered) and any(recipes(tensor)):
        sources = {id(source): cast(source, dtype) for source, _ in tensor.pieces}
        pieces = tuple((sources[id(source)], piece) for source, piece in tensor.pieces)
        return replace(tensor, dtype=dtype, pieces=pieces)
    result = replace(recipe(tensor), dtype=dtype)
    if result.deltas or result.maps or isinstance(result.source, Packed):
        return result
    return result.source if result.source.dtype is dtype else result


def mapped(tensor: Tensor, function: Elementwise | None) -> Tensor:
    if not function:
        return tensor
    before = recipe(tensor)
    assert not before.deltas
    return replace(before, maps=(*before.maps, function))


def with_delta(tensor: Tensor, delta: Delta) -> Computed:
    before = recipe(tensor)
    return replace(before, deltas=(*before.deltas, delta))


def strided(tensor: Tensor, shape: Shape, strides: Shape, offset: int = 0) -> Gathered:
    """A dense copy of a view."""
    piece = Piece(shape, View(offset, strides), View(0, dense(shape)))
    return Gathered(tensor.dtype, shape, ((tensor, piece),))


def reshaped(tensor: Tensor, shape: Shape, offset: int = 0) -> Gathered:
    """The elements from `offset` on, under a new shape."""
    if isinstance(tensor, Gathered) and tensor.size == prod(shape):
        return replace(tensor, shape=shape)
    first = tensor.overlapping(offset, offset + 1) if isinstance(tensor, Gathered) else []
    for source, part in first:
        exact = source.shape == shape and part.span("target") == (offset, offset + source.size)
        if exact and part.is_dense():  # one expert of a stack must not drag the others along
            tensor, offset = source, 0
    piece = Piece((prod(shape),), View(offset, (1,)), View(0, (1,)))
    return Gathered(tensor.dtype, shape, ((tensor, piece),))


def transposed(matrix: Tensor) -> Gathered:
    return strided(matrix, matrix.shape[::-1], dense(matrix.shape)[::-1])


def joined(tensors: Sequence[Tensor], shape: Shape) -> Gathered:
    """The elements of these tensors, one after another."""
    pieces, offset = [], 0
    for tensor in tensors:
        pieces.append((tensor, Piece((tensor.size,), View(0, (1,)), View(offset, (1,)))))
        offset += tensor.size
    return Gathered(tensors[0].dtype, shape, tuple(pieces))


def recipes(tensor: Tensor) -> Iterator[Computed]:
    """The outermost recipes that go into a tensor."""
    if isinstance(tensor, Computed):
        yield tensor
    elif isinstance(tensor, Gathered):
        for source in {id(source): source for source, _ in tensor.pieces}.values():
            yield from recipes(source)


def encodings(tensor: Tensor) -> Iterator[Encoding]:
    """The outermost encodings whose codes go into a tensor."""
    if isinstance(tensor, Encoded) and tensor.part == "codes":
        yield tensor.encoding
    elif isinstance(tensor, Gathered):
        for source in {id(source): source for source, _ in tensor.pieces}.values():
            yield from encodings(source)


def stored_in(tensors: Iterable[Tensor]) -> Iterator[Stored]:
    """Every stored tensor that goes into these, once."""
    left, seen = list(tensors), set()
    while left:
        if id(tensor := left.pop()) in seen:
            continue
        seen.add(id(tensor))
        match tensor:
            case Stored():
                yield tensor
            case Supplied():
                left += tensor.inputs
            case Gathered():
                left += (source for source, _ in tensor.pieces)
            case Encoded():
                scaling = tensor.encoding.scaling
                left += (
                    *tensor.encoding.operands,
                    *dict(scaling.fused if scaling else ()).values(),
                )
            case Computed(source=source):
                parts = source.components if isinstance(source, Packed) else [Component(source)]
                left += (part.tensor for part in parts)
                left += (t for d in tensor.deltas for t in (d.down, d.up, d.magnitude) if t)
