"""Gives any range of any tensor's elements, in memory that does not grow with the tensor."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.compute.bands.base import (
    Bands,
    EncodedBands,
    Level,
    Span,
    StoredBands,
    SuppliedBands,
)
from normalize_ckpt.compute.bands.computed import ComputedBands
from normalize_ckpt.compute.bands.gathered import GatheredBands
from normalize_ckpt.compute.limits import usable_cores
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.stored import Reader
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.device import Bytes
from normalize_ckpt.model import Model
from normalize_ckpt.report import Progress
from normalize_ckpt.tensors import Computed, Encoded, Extent, Gathered, Stored, Supplied, Tensor

T = TypeVar("T")
KINDS: dict[type[Tensor], Callable[[Any, Level], Bands]] = {
    Stored: StoredBands,
    Supplied: SuppliedBands,
    Gathered: GatheredBands,
    Computed: ComputedBands,
    Encoded: EncodedBands,
}
MOST_KEPT_OPEN = 32


@contextmanager
def naming_tensor(model: Model, name: str) -> Iterator[None]:
    """Name the tensor in what goes wrong with its values."""
    try:
        yield
    except OverflowError:
        message = f"{model.path}: {name} has values beyond float16's largest, 65504"
        raise InputError(message, "use --dtype bfloat16", "float16-overflow", [name]) from None


class BandReader(Level):
    """For one thread. A result lasts until the next call."""

    @cached_property
    def _opened(self) -> dict[int, Bands]:
        return {}

    @cached_property
    def twin(self) -> "BandReader":
        """For a second tensor that is read side by side. It is closed with this one."""
        return BandReader(self._make_device, self.reader, self.notes)

    def close(self) -> None:
        """What is open refers back to its level, which would keep the buffers alive."""
        self.reader.close()
        self._opened.clear()
        for level in vars(self).values():
            if isinstance(level, BandReader):
                level.close()

    def open(self, tensor: Tensor) -> Bands:
        """The last few stay open, for a caller that has only the tensor at hand."""
        if not (bands := self._opened.get(id(tensor))):
            if len(self._opened) == MOST_KEPT_OPEN:
                del self._opened[next(iter(self._opened))]
            bands = self._opened[id(tensor)] = KINDS[type(tensor)](tensor, self)
        return bands

    def stream(self, tensor: Tensor) -> Iterator[Bytes]:
        for bands, start, stop in self.ahead(self.spans(tensor), lambda span: [span]):
            yield bands.read(start, stop)

    def spans(self, tensor: Tensor) -> Iterator[Span]:
        """The steps of `stream`."""
        bands = self.open(tensor)
        return ((bands, start, stop) for start, stop in bands.steps())

    def ahead(
        self, steps: Iterable[T], spans_of: Callable[[T], Iterable[Span]]
    ) -> Generator[T, None, None]:
        """Gives the steps back. What their spans need from a bucket is fetched ahead of them."""

        def extents(step: T) -> Iterator[Extent]:
            return (e for bands, start, stop in spans_of(step) for e in bands.extents(start, stop))

        return self.reader.ahead(steps, extents)


def each_tensor(
    tensors: Mapping[str, Tensor],
    work: Callable[[str, BandReader, WorkerPool], T],
    progress: Progress | None,
    make_reader: Callable[[], Reader] = Reader,
) -> dict[str, T]:
    """Calls `work` for each name, on all cores. It tells the pool of the bytes that it has read."""
    pool = WorkerPool(sum(tensor.nbytes for tensor in tensors.values()), progress)

    def thread(names: Iterator[str]) -> dict[str, T]:
        with closing(BandReader(Cpu, make_reader())) as reader, np.errstate(all="ignore"):
            return {name: work(name, reader, pool) for name in names}

    found = pool.run(usable_cores(), sorted(tensors, key=lambda n: -tensors[n].nbytes), thread)
    return {name: value for own in found for name, value in own.items()}


def numbers(data: Bytes, dtype: DType) -> NDArray[Any]:
    """numpy has no bfloat16, which is widened, and no float8, which is left as bytes."""
    if dtype is DType.BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype is DType.C64:
        return data.view(np.float32)
    return data if dtype.name.startswith("F8") else data.view(dtype.label)
