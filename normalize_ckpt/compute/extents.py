"""Which stored bytes go into a range of a tensor. A bucket is asked for them ahead of time.

This follows `BandReader`. Where it errs, a job is slower or fetches more, but is never wrong.
"""

from collections.abc import Callable, Iterator

from normalize_ckpt.tensors import (
    Computed,
    Encoded,
    Extent,
    Gathered,
    Packed,
    Stored,
    Supplied,
    Tensor,
)

Span = tuple[Tensor, int, int]  # its elements [start, stop)
Window = Callable[[Tensor], tuple[int, int]]  # the unit that reads are widened to, and a band


def extents_of(tensor: Tensor, start: int, stop: int, window: Window) -> Iterator[Extent]:
    unit = window(tensor)[0]
    start, stop = start - start % unit, min(tensor.size, stop + -stop % unit)
    if not isinstance(tensor, Stored):
        for span in _sources(tensor, start, stop, window):
            yield from extents_of(*span, window)
        return
    first, last = start * tensor.dtype.size, stop * tensor.dtype.size
    for path, offset, length in tensor.extents:
        if max(first, 0) < min(last, length):
            yield Extent(path, offset + max(first, 0), min(last, length) - max(first, 0))
        first, last = first - length, last - length


def _sources(tensor: Tensor, start: int, stop: int, window: Window) -> Iterator[Span]:
    match tensor:
        case Gathered():
            for source, piece in tensor.overlapping(start, stop):
                for part in piece.clip("target", start, stop):
                    (low, high), band = part.span("source"), window(source)[1]
                    for first in range(low, high, band):  # a piece may skip most of its span
                        bits = part.clip("source", first, first + band)
                        yield from ((source, *bit.span("source")) for bit in bits)
        case Computed(source=source, deltas=deltas):
            if deltas and deltas[0].by_column:  # its columns are measured first
                start, stop = 0, tensor.size
            if not isinstance(source, Packed):
                yield source, start, stop
            for part, values, items, by_column in getattr(source, "components", ()):
                if values and not by_column:
                    yield part, start // values * items, -(-stop // values) * items
                else:  # every band needs a little of each row
                    yield part, 0, part.size
            factors = (t for delta in deltas for t in (delta.down, delta.up, delta.magnitude) if t)
            yield from ((factor, 0, factor.size) for factor in factors)
        case Encoded(part="codes", encoding=encoding):
            for values in encoding.operands:
                yield values, start * values.size // tensor.size, stop * values.size // tensor.size
        case Supplied(inputs=inputs):
            yield from ((whole, 0, whole.size) for whole in inputs)
