"""Quantizes a weight band by band, and gives its codes and its scales in one pass over it."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.diagnostics import Tally
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.kernels.device import SUMS, Band, Bytes, Coded, Device, Draft, as_bytes, plain
from normalize_ckpt.mappings.schemes import ROW
from normalize_ckpt.tensors import Codec, Encoded, Encoding, Scaling, Tensor, stored_in

SCALE_BYTES = 16 << 20  # scales wait for their turn up to this; the rest are computed again
LARGEST = plain(DType.F32)  # as a scale's formula, it gives the largest magnitude itself
ONE = as_bytes(np.ones(1, np.float32))


@dataclass
class Notes:
    """What one thread has learned of the weights that it quantized, by their names."""

    scales: dict[Encoding, tuple[Bytes, NDArray[np.bool_]]] = field(default_factory=dict)
    scales_taken: bool = False
    global_scales: dict[str, Bytes] = field(default_factory=dict)
    sums: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    def tallies(self) -> Iterator[Tally]:
        return (Tally(name, *sums.tolist()) for name, sums in self.sums.items())


def window_of(tensor: Encoded, band_bytes: int) -> tuple[int, int]:
    """The unit that reads are widened to, and the size of a band, in the tensor's elements."""
    if tensor.part == "global scale":
        return 1, 1
    unit = _unit(tensor)
    if tensor.part == "scales":
        return unit, max(1, band_bytes // tensor.dtype.size // unit) * unit
    return unit, _granules(tensor.encoding, band_bytes) * unit


def _granules(encoding: Encoding, band_bytes: int) -> int:
    """In a band. It has twice the usual bytes, since it takes several kernels' worth of Python."""
    each = encoding.granule * sum(operand.dtype.size for operand in encoding.operands[:2])
    return max(1, 2 * band_bytes // each)


def _unit(tensor: Encoded) -> int:
    """The elements that a granule of values gives."""
    if tensor.part == "scales":
        return tensor.shape[1]
    return tensor.encoding.granule * tensor.size // tensor.encoding.operands[0].size


class Encoder:
    """`fill` reads a tensor's elements from some index on. A result lasts until the next call."""

    def __init__(
        self, device: Device[Any], fill: Callable[[Tensor, int, Bytes], Bytes], notes: Notes
    ) -> None:
        self._device, self._fill, self._notes = device, fill, notes

    def read(self, tensor: Encoded, start: int, stop: int) -> Bytes:
        encoding, unit = tensor.encoding, 1 if tensor.part == "global scale" else _unit(tensor)
        granules = range(start // unit, -(-stop // unit))
        if tensor.part == "global scale":
            return self._global_scale(encoding)
        if tensor.part == "scales":
            return self._scales(encoding, granules)
        codes, scales, sums = self._encode(encoding, granules, encoding.codec)
        total = self._notes.sums.setdefault(encoding.name, np.zeros(1 + SUMS))
        total += (len(codes) * encoding.operands[0].size / tensor.nbytes, *sums)
        if encoding.scaling:
            self._remember(encoding, granules, scales.reshape(len(granules), -1))
        return codes

    def _encode(self, encoding: Encoding, granules: range, codec: Codec | None) -> Coded:
        values, scaling, pack = encoding.operands[0], encoding.scaling, encoding.pack
        start = granules.start * encoding.granule
        total = min(values.size, granules.stop * encoding.granule) - start
        if scaling:
            last = self._global_scale(encoding)
        else:
            key = zlib.crc32(encoding.name.encode(errors="replace"))
            last = np.array([start % (1 << 32), key], np.uint32).view(np.uint8)
        parts = [
            self._fill(t, start, self._device.staging(f"part {i}", total * t.dtype.size))
            for i, t in enumerate(encoding.operands)
        ]
        draft = Draft(codec, [*parts, last], total, values.shape[1], values.dtype, scaling, pack)
        try:
            return self._device.encode(draft)
        except FloatingPointError:
            raise _not_finite(encoding.name, values) from None

    def _remember(self, encoding: Encoding, granules: range, scales: Bytes) -> None:
        """A file has the scales after the codes. Those that were taken have had their turn."""
        notes = self._notes
        if encoding not in notes.scales:
            rows = -(-encoding.operands[0].size // encoding.granule)
            nbytes = rows * scales.shape[1]
            held = sum(own.nbytes for own, _ in notes.scales.values())
            if notes.scales_taken or held + nbytes > SCALE_BYTES:
                notes.scales, notes.scales_taken = {}, False
            if nbytes > SCALE_BYTES:
                return
            blank = np.empty((rows, scales.shape[1]), np.uint8)
            notes.scales[encoding] = blank, np.zeros(rows, np.bool_)
        kept, known = (own[granules.start : granules.stop] for own in notes.scales[encoding])
        kept[...], known[...] = scales, True

    def _scales(self, encoding: Encoding, granules: range) -> Bytes:
        wanted, kept = slice(granules.start, granules.stop), self._notes.scales.get(encoding)
        if kept and kept[1][wanted].all():
            self._notes.scales_taken = True
            return kept[0][wanted].reshape(-1)
        each = _granules(encoding, self._device.band_bytes)
        bands = (granules[i : i + each] for i in range(0, len(granules), each))
        return np.concatenate([self._encode(encoding, band, None).scales.copy() for band in bands])

    def _global_scale(self, encoding: Encoding) -> Bytes:
        """It takes a pass of its own over the weights that share it."""
        if not (fused := encoding.scaling.fused if encoding.scaling else ()):
            return ONE
        if (first := fused[0][0]) not in self._notes.global_scales:
            largest = np.array([max(self._largest(*member) for member in fused)], np.float32)
            band = Band(Codec("nvfp4_global_scale"), [as_bytes(largest)], 1, 1, DType.F32)
            self._notes.global_scales[first] = self._device.run(band).copy()
        return self._notes.global_scales[first]

    def _largest(self, name: str, weight: Tensor) -> float:
        columns = weight.shape[1]
        by_row = Scaling(LARGEST, DType.F32, ROW)
        encoding = Encoding(name, (weight,), LARGEST, columns, scaling=by_row)
        return float(self._scales(encoding, range(weight.shape[0])).view(np.float32).max())


def _not_finite(name: str, weight: Tensor) -> InputError:
    files = some(sorted({e.path for stored in stored_in([weight]) for e in stored.extents}))
    message = f"{files}: {name} has NaN, infinity or values near it, which cannot be quantized"
    fix = "copy the file again, or use a checkpoint from before the training diverged"
    return InputError(message, fix, "not-finite", [name])
