"""What a model is made of. All of it is plain data: where bytes are, and what to do with them."""

from dataclasses import dataclass
from math import lcm, prod
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Piece, Shape


class Extent(NamedTuple):
    """A run of bytes in a file."""

    path: Path
    offset: int
    length: int


@dataclass(frozen=True)
class Stored:
    """A dense tensor whose bytes are these extents, in order."""

    dtype: DType
    shape: Shape
    extents: tuple[Extent, ...]

    @property
    def path(self) -> Path:
        """The file to name in a message."""
        return self.extents[0].path


@dataclass(frozen=True)
class Gathered:
    """A dense tensor put together from pieces of others. What no piece covers is zero."""

    dtype: DType
    shape: Shape
    pieces: tuple[tuple["Tensor", Piece], ...]


Tensor = Stored | Gathered


class Codec(NamedTuple):
    """A formula of `kernels.formulas`, and the constants that it is compiled with."""

    name: str
    constants: tuple[int, ...] = ()


@dataclass(frozen=True)
class Component:
    """One tensor of a quantized weight: every `values` decoded values take `items` of it.

    Items are elements, or whole columns where the format stores the weight transposed.
    With `values` 0 the tensor is needed whole, like a lookup table.
    """

    tensor: Tensor
    values: int = 0
    items: int = 0
    by_column: bool = False


@dataclass(frozen=True)
class Packed:
    """A quantized weight."""

    codec: Codec
    shape: Shape
    components: tuple[Component, ...]


@dataclass(frozen=True)
class Delta:
    """Add `scale * up @ down`; with a `magnitude` (DoRA), then give each row that length."""

    down: Tensor
    up: Tensor
    scale: float
    magnitude: Tensor | None = None


@dataclass(frozen=True)
class Weight:
    """A recipe: decode `source` to float32, add `deltas` in order, round once to `dtype`."""

    source: Tensor | Packed
    dtype: DType
    deltas: tuple[Delta, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.source.shape

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_copy(self) -> bool:
        """Whether the stored bytes are the result, so that no kernel is needed."""
        source = self.source
        return not isinstance(source, Packed) and source.dtype == self.dtype and not self.deltas

    @property
    def granule(self) -> int:
        """The recipe can be run on any range of values that starts and ends at a multiple."""
        components = self.source.components if isinstance(self.source, Packed) else ()
        row = self.shape[-1] if self.deltas else 1
        return lcm(row, *(component.values for component in components if component.values))


@dataclass(frozen=True)
class Slot:
    """A tensor to be written: pieces of named weights. What no piece covers is `fill` or zero."""

    dtype: DType
    shape: Shape
    pieces: tuple[tuple[str, Piece], ...] = ()
    fill: bytes = b""

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.size
