"""The kernel interface: packed bytes in, final bytes out."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import isfinite
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.kernels.formulas import FORMULAS
from normalize_ckpt.tensors import Codec, Scaling

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Buffer = TypeVar("Buffer")
Step = Literal["decode", "merge", "rescale", "measure", "encode", "transpose", "read_rows"]
SLACK = 4096  # bytes after each buffer that a kernel may touch, so that loads need no mask
SUMS, SUMS_PART = 5, 5  # how many terms an encoder may give, and the part that they are added to
NOTHING = np.empty(0, np.uint8)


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


class Draft(NamedTuple):
    """`total` values that become codes, as an `Encoding` describes it.

    With a `scaling`, the parts are values of `dtype` and the global scale. Without a `codec`, only
    the scales are wanted.
    """

    codec: Codec | None
    parts: Sequence[Bytes]
    total: int
    columns: int
    dtype: DType = DType.F32
    scaling: Scaling | None = None
    pack: Codec | None = None


class Coded(NamedTuple):
    """`sums` are those of the terms that the encoder gives for each value."""

    codes: Bytes
    scales: Bytes
    sums: Floats


class Kernel(NamedTuple):
    """What to compile. Every step reads `codec`, works in float32 and rounds to `dtype`.

    decode: the parts are the codec's.
    merge: the parts are values, down and up; adds `scale * up @ down`, summed in rank order.
    rescale: the parts are values and magnitudes; gives each row that length.
    measure: the part is values; gives the largest magnitude in each block, NaN above all.
    encode: the parts are the codec's, then the sums to add to; gives a byte for each value.

    Only the CPU has `transpose` and `read_rows`, which move elements as they are.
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

    def encode(self, draft: Draft) -> Coded:
        """Raises FloatingPointError unless all is finite, and OverflowError for a huge scale."""
        parts = [self.upload(f"part {i}", part) for i, part in enumerate(draft.parts)]
        sizes, scales, nbytes = Sizes(draft.total, draft.columns), NOTHING, draft.total
        if draft.scaling:
            parts[1], scales = self._scale(draft, draft.scaling, *parts)
        if not draft.codec:
            return Coded(NOTHING, scales, np.zeros(SUMS, np.float32))
        sums = self.upload("sums", np.zeros(4 * SUMS, np.uint8))
        parts += [sums] * (SUMS_PART + 1 - len(parts))
        codes = self._step("encode", draft.codec, parts, DType.U8, sizes)
        if draft.pack:
            nbytes = draft.total * draft.pack.constants[0] // 8
            words = Sizes(nbytes // 4, draft.columns)
            codes = self._step("decode", draft.pack, [codes], DType.I32, words)
        terms = self.download(sums, 4 * SUMS, "summed").view(np.float32)
        return Coded(self.download(codes, nbytes), scales, _finite(terms))

    def _scale(
        self, draft: Draft, scaling: Scaling, values: Buffer, shared: Buffer
    ) -> tuple[Buffer, Bytes]:
        """What the values are divided by, and the scales as they are stored."""
        (height, width), sizes = scaling.block, Sizes(draft.total, draft.columns)
        blocks = Sizes(-(-draft.total // draft.columns // height) * -(-draft.columns // width), 1)
        measure = Codec("plain", (*plain(draft.dtype).constants, height, width))
        largest = self._step("measure", measure, [values], DType.F32, sizes, blocks.total)
        _finite(self.download(largest, 4 * blocks.total, "largest").view(np.float32))
        steps = scales = self._step(
            "decode", scaling.codec, [largest, shared], scaling.dtype, blocks
        )
        if scaling.fused:
            steps = self._step("decode", Codec("nvfp4_step"), [scales, shared], DType.F32, blocks)
        return steps, self.download(scales, blocks.total * scaling.dtype.size, "scales")

    def _step(
        self, step: Step, codec: Codec, parts: list[Buffer], dtype: DType, sizes: Sizes, n: int = 0
    ) -> Buffer:
        """It gives `n` elements, if that is not one for each value."""
        out = self.allocate(f"{step} {codec.name}", (n or sizes.total) * dtype.size)
        self.launch(Kernel(step, codec, dtype), parts, out, sizes)
        return out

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
    def download(self, buffer: Buffer, nbytes: int, name: str = "result") -> Bytes:
        """The same name may give the same memory."""


def _finite(values: Floats) -> Floats:
    if not isfinite(np.maximum.reduce(values)):
        raise FloatingPointError
    return values


def as_bytes(array: Floats) -> Bytes:
    return array.reshape(-1).view(np.uint8)
