"""The kernel interface: packed bytes in, final bytes out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.kernels.formulas import FORMULAS
from normalize_ckpt.tensors import Codec

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Buffer = TypeVar("Buffer")
Step = Literal["decode", "merge", "rescale"]
SLACK = 4096  # bytes after each buffer that a kernel may touch, so that loads need no mask


def plain(dtype: DType) -> Codec:
    return Codec("plain", (FLOATS.index(dtype),))


class Update(NamedTuple):
    """A `Delta` for one band. Passing the same `down` array again saves preparing it."""

    down: Floats
    up: Floats
    scale: float
    magnitude: Floats | None = None


class Band(NamedTuple):
    """`total` values of a weight that has `columns` to a row, and how to finish them."""

    codec: Codec
    parts: Sequence[Bytes]
    total: int
    columns: int
    dtype: DType
    updates: Sequence[Update] = ()


class Kernel(NamedTuple):
    """What to compile. Every step reads `codec`, works in float32 and rounds to `dtype`.

    decode: the parts are the codec's.
    merge: the parts are values, down and up; adds `scale * up @ down`, summed in rank order.
    rescale: the parts are values and magnitudes; gives each row that length.
    """

    step: Step
    codec: Codec
    dtype: DType


class Sizes(NamedTuple):
    total: int
    columns: int
    rank: int = 0
    scale: float = 0.0


class Device(ABC, Generic[Buffer]):
    """Runs bands for one thread. Its buffers are reused: a result lasts until the next band."""

    band_bytes: int

    def __init__(self) -> None:
        self._downs: dict[int, tuple[Floats, Buffer]] = {}

    def run(self, band: Band) -> Bytes:
        """Raises OverflowError if a finite value is too large for `band.dtype`."""
        return self.download(self.compute(band), band.total * band.dtype.size)

    def compute(self, band: Band) -> Buffer:
        values = [self.upload(f"part {i}", part) for i, part in enumerate(band.parts)]
        if table := FORMULAS[band.codec.name].table:
            values.append(self.upload("table", np.frombuffer(table(), np.uint8)))
        steps, codec = self._steps(band), band.codec
        for i, (step, operands, sizes) in enumerate(steps):
            dtype = band.dtype if i == len(steps) - 1 else DType.F32
            out = self.allocate(f"values {i % 2}", band.total * dtype.size)
            self.launch(Kernel(step, codec, dtype), [*values, *operands], out, sizes)
            values, codec = [out], plain(dtype)
        return values[0]

    def _steps(self, band: Band) -> list[tuple[Step, list[Buffer], Sizes]]:
        sizes = Sizes(band.total, band.columns)
        steps: list[tuple[Step, list[Buffer], Sizes]] = []
        if band.codec.name != "plain" or not band.updates:  # a merge reads plain floats itself
            steps.append(("decode", [], sizes))
        for i, (down, up, scale, magnitude) in enumerate(band.updates):
            if i not in self._downs or self._downs[i][0] is not down:
                self._downs[i] = down, self.upload(f"down {i}", as_bytes(self.arrange(down)))
            factors = [self._downs[i][1], self.upload(f"up {i}", as_bytes(up))]
            steps.append(("merge", factors, sizes._replace(rank=len(down), scale=scale)))
            if magnitude is not None:
                steps.append(("rescale", [self.upload(f"length {i}", as_bytes(magnitude))], sizes))
        return steps

    def stage(self, name: str, data: Bytes) -> Bytes:
        """`data` in the staging memory of this name, where it may well be already."""
        staged = self.staging(name, len(data))
        if staged.ctypes.data != data.ctypes.data:
            staged[:] = data
        return staged

    def arrange(self, down: Floats) -> Floats:
        """`down` in the order in which the merge kernel reads it."""
        return down

    @abstractmethod
    def staging(self, name: str, nbytes: int) -> Bytes:
        """Host memory that is quick to upload from. The same name gives the same memory."""

    @abstractmethod
    def allocate(self, name: str, nbytes: int) -> Buffer: ...

    @abstractmethod
    def upload(self, name: str, data: Bytes) -> Buffer: ...

    @abstractmethod
    def launch(self, kernel: Kernel, parts: list[Buffer], out: Buffer, sizes: Sizes) -> None: ...

    @abstractmethod
    def download(self, buffer: Buffer, nbytes: int) -> Bytes: ...


def as_bytes(array: Floats) -> Bytes:
    return array.reshape(-1).view(np.uint8)
