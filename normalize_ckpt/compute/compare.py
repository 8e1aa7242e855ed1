"""Compares the values of two tensors, band by band."""

import math
from collections.abc import Iterator
from contextlib import closing, suppress

import numpy as np

from normalize_ckpt.compute.bands import BandReader, numbers
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.kernels.device import Bytes
from normalize_ckpt.tensors import Tensor


def distance(
    reader: BandReader, a: Tensor, b: Tensor, pool: WorkerPool
) -> tuple[float | None, float | None]:
    """The largest absolute difference, and the L2 norm of `a - b` over that of `a`."""
    largest = squares = length = 0.0
    for ours, theirs in _side_by_side(reader, a, b):
        pool.advance(len(ours))
        x = numbers(ours, a.dtype)
        length += float(np.einsum("i,i", x, x, dtype=np.float64))
        if a.dtype is b.dtype and np.array_equal(ours, theirs):
            continue
        if "F8" in a.dtype.name + b.dtype.name:
            return None, None
        y = numbers(theirs, b.dtype)
        same = (x == y) | (np.isnan(x) & np.isnan(y))
        gaps = np.abs(np.subtract(x, y, dtype=np.float64, where=~same, out=np.zeros(len(x))))
        if not math.isfinite(peak := float(gaps.max())):
            return None, None
        largest, squares = max(largest, peak), squares + float(np.einsum("i,i", gaps, gaps))
    return largest, math.sqrt(squares / length) if 0 < length < math.inf else None


def _side_by_side(reader: BandReader, a: Tensor, b: Tensor) -> Iterator[tuple[Bytes, Bytes]]:
    """The same elements of two tensors of one shape, band by band."""
    theirs = reader.twin.open(b)
    for ours, start, stop in reader.ahead(
        reader.spans(a), lambda span: [span, (theirs, *span[1:])]
    ):
        out = np.empty((stop - start) * b.dtype.size, np.uint8)
        yield ours.read(start, stop), theirs.fill(start, out)


def same_values(a: Tensor, b: Tensor) -> bool:
    """Bit for bit. It stops at the first band that differs."""
    if a == b or (a.dtype, a.shape) != (b.dtype, b.shape):
        return a == b
    # Factors that are not finite are refused by name when they are written.
    with closing(BandReader()) as reader, suppress(ArithmeticError):
        return all(np.array_equal(*bands) for bands in _side_by_side(reader, a, b))
    return False
