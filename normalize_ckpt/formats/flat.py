"""A long run of elements that lies in many places, from which tensors are cut."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path

from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.refusals import unsupported
from normalize_ckpt.layout import Shape
from normalize_ckpt.tensors import Extent, Stored, Tensor


class Flat:
    """The elements of some stored tensors of one type, one after another."""

    def __init__(self, where: Path, parts: Sequence[Tensor]) -> None:
        stored = [part for part in parts if isinstance(part, Stored)]
        if len(stored) < len(parts) or len({part.dtype for part in parts}) > 1:
            raise unsupported(where, "its partitions are not contiguous, or differ in dtype")
        self.dtype = parts[0].dtype if parts else DType.F32
        self._extents = [extent for part in stored for extent in part.extents if extent.length]
        self._starts = [0, *accumulate(extent.length for extent in self._extents)]
        self._nothing = Extent(where, 0, 0)
        self.size = self._starts[-1] // self.dtype.size

    def between(self, start: int, count: int) -> Iterator[Extent]:
        """Where `count` elements from `start` on lie."""
        first, last = start * self.dtype.size, (start + count) * self.dtype.size
        index = bisect_right(self._starts, first) - 1
        while first < last:
            path, offset, _ = self._extents[index]
            stop = min(last, self._starts[index + 1])
            yield Extent(path, offset + first - self._starts[index], stop - first)
            first, index = stop, index + 1

    def tensor(self, shape: Shape, extents: Iterable[Extent]) -> Stored:
        return Stored(self.dtype, shape, tuple(extents) or (self._nothing,))
