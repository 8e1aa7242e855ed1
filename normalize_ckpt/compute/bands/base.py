"""What all kinds of tensors share when they are read, and the kinds that need no more."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, pairwise
from math import lcm
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.compute.encoding import Encoder, Notes, window_of
from normalize_ckpt.formats.stored import Reader
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.device import Bytes, Device
from normalize_ckpt.tensors import Encoded, Extent, Stored, Supplied, Tensor


class Cached(NamedTuple):
    """A range of a tensor. With `rows`, which is a count and a stride, the range is repeated."""

    tensor: Tensor | None = None
    start: int = 0
    stop: int = 0
    data: NDArray[Any] = np.empty(0, np.uint8)
    rows: tuple[int, int] | None = None

    def covers(self, tensor: Tensor, start: int, stop: int) -> bool:
        return self.tensor is tensor and self.start <= start and stop <= self.stop


NOTHING = Cached()


class Level(ABC):
    """One thread's buffers for one level of nested tensors, so that the levels' stay apart.

    It keeps the last `band`, which is how ranks share one read and one computation. What serves
    many bands is `held` under a name.
    """

    def __init__(
        self,
        make_device: Callable[[], Device[Any]] = Cpu,
        reader: Reader | None = None,
        notes: Notes | None = None,
    ) -> None:
        self._make_device, self.reader = make_device, reader or Reader()
        self.notes = notes or Notes()
        self.memory = Cpu()  # for bytes that no formula sees
        self.band = NOTHING
        self.held: dict[str, Cached] = {}

    @abstractmethod
    def open(self, tensor: Tensor) -> "Bands": ...

    def fill(self, tensor: Tensor, start: int, out: Bytes) -> Bytes:
        """Fill `out`, of any length, with the elements from `start` on."""
        return self.open(tensor).fill(start, out)

    @cached_property
    def device(self) -> Device[Any]:
        return self._make_device()

    @cached_property
    def sources(self) -> "Level":
        return type(self)(self._make_device, self.reader, self.notes)

    @cached_property
    def operands(self) -> "Level":
        return type(self)(Cpu, self.reader, self.notes)


class Bands(ABC):
    """A tensor that is open for reading. Its geometry is worked out once, for all of its bands.

    Reads are widened to multiples of `unit`, and a band has `window` elements.
    """

    tensor: Tensor
    unit: int
    window: int
    shares_bands = True  # with other tensors that are cut from the same source

    def __init__(self, tensor: Tensor, level: Level) -> None:
        self.tensor, self.level = tensor, level
        self.size, self.itemsize = tensor.size, tensor.dtype.size

    def _cut(self, band_bytes: int, granule: int = 1) -> None:
        """Into whole rows, if they fit."""
        band, rows = band_bytes // self.itemsize, lcm(granule, *self.tensor.shape[-1:])
        self.unit = rows if 0 < rows <= band else granule
        self.window = max(1, band // self.unit) * self.unit

    def steps(self) -> Iterator[tuple[int, int]]:
        """The whole tensor, in ranges that each need one band of one source."""
        return cut(0, self.size, self.window)

    def span(self, start: int, stop: int) -> "Span":
        """Where these elements can be read most directly."""
        return self, start, stop

    def read(self, start: int, stop: int) -> Bytes:
        """The bytes of elements [start, stop), which should be about a band."""
        level = self.level
        tensor, first, last, data, _ = level.band
        if tensor is not self.tensor or start < first or last < stop:
            level.band = NOTHING  # its buffer is about to be overwritten
            first, last = self._widened(start, stop)
            level.band = Cached(self.tensor, first, last, data := self._make(first, last))
        if start == first and stop == last:
            return data
        return data[(start - first) * self.itemsize : (stop - first) * self.itemsize]

    def fill(self, start: int, out: Bytes) -> Bytes:
        for first, last in cut(start, start + len(out) // self.itemsize, self.window):
            data = self.read(first, last)
            out[(first - start) * self.itemsize :][: len(data)] = data
        return out

    def extents(self, start: int, stop: int) -> Iterator[Extent]:
        """The stored bytes that `read` will want. A bucket is asked for them ahead of time.

        Where this errs, a job is slower or fetches more, but is never wrong.
        """
        for tensor, first, last in self._inputs(*self._widened(start, stop)):
            yield from self.level.sources.open(tensor).extents(first, last)

    def _widened(self, start: int, stop: int) -> tuple[int, int]:
        return start - start % self.unit, min(self.size, stop + -stop % self.unit)

    @abstractmethod
    def _make(self, start: int, stop: int) -> Bytes: ...

    def _inputs(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        """The ranges of other tensors that go into this one."""
        return iter(())


Span = tuple[Bands, int, int]  # its elements [start, stop)


def cut(start: int, stop: int, step: int) -> Iterator[tuple[int, int]]:
    return pairwise(chain(range(start, stop, step), [stop]))


class StoredBands(Bands):
    tensor: Stored

    def __init__(self, tensor: Stored, level: Level) -> None:
        super().__init__(tensor, level)
        self._cut(level.memory.band_bytes)

    def _make(self, start: int, stop: int) -> Bytes:
        return self.fill(start, self.level.memory.staging("stored", (stop - start) * self.itemsize))

    def fill(self, start: int, out: Bytes) -> Bytes:
        self.level.reader.read_into(self.tensor, start * self.itemsize, out.data)
        return out

    def extents(self, start: int, stop: int) -> Iterator[Extent]:
        first, last = (index * self.itemsize for index in self._widened(start, stop))
        for path, offset, length in self.tensor.extents:
            if max(first, 0) < min(last, length):
                yield Extent(path, offset + max(first, 0), min(last, length) - max(first, 0))
            first, last = first - length, last - length


class SuppliedBands(Bands):
    tensor: Supplied

    def __init__(self, tensor: Supplied, level: Level) -> None:
        super().__init__(tensor, level)
        self._cut(level.memory.band_bytes)

    def _widened(self, start: int, stop: int) -> tuple[int, int]:
        return 0, self.size

    def _make(self, start: int, stop: int) -> Bytes:
        buffers = ((t, np.empty(t.nbytes, np.uint8)) for t in self.tensor.inputs)
        inputs = (self.level.operands.fill(t, 0, out).data for t, out in buffers)
        return np.frombuffer(self.tensor.make(*inputs), np.uint8)

    def _inputs(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        return ((whole, 0, whole.size) for whole in self.tensor.inputs)


class EncodedBands(Bands):
    tensor: Encoded

    def __init__(self, tensor: Encoded, level: Level) -> None:
        super().__init__(tensor, level)
        self.unit, self.window = window_of(tensor, level.device.band_bytes)
        self._encoder = Encoder(level.device, level.sources.fill, level.notes)

    def _make(self, start: int, stop: int) -> Bytes:
        return self._encoder.read(self.tensor, start, stop)

    def _inputs(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        for values in self.tensor.encoding.operands if self.tensor.part == "codes" else ():
            yield values, start * values.size // self.size, stop * values.size // self.size
