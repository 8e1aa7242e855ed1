"""Collects what a recipe needs for each band, and hands it to the kernels."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from normalize_ckpt.compute.bands.base import NOTHING, Bands, Cached, Level
from normalize_ckpt.compute.bands.columns import columns_of
from normalize_ckpt.dtypes import DType
from normalize_ckpt.kernels.device import Band, Bytes, Floats, Update, as_bytes, plain
from normalize_ckpt.tensors import Component, Computed, Delta, Packed, Tensor

PANEL_BYTES = 8 << 20  # of the columns of a component that is stored transposed
FACTOR_VALUES = 1 << 17  # a band needs few rows of a LoRA's B, so more are read with them
ELEMENTWISE: dict[str, Callable[[Floats, float], object]] = {
    "add": lambda values, operand: np.add(values, operand, out=values),
    "multiply": lambda values, operand: np.multiply(values, operand, out=values),
    # In float64, where the last bit that differs between processors is rounded away.
    "log of negative": lambda values, _: np.log(-values, out=values, dtype=np.float64),
}


class ComputedBands(Bands):
    tensor: Computed

    def __init__(self, tensor: Computed, level: Level) -> None:
        super().__init__(tensor, level)
        self._cut(level.device.band_bytes, tensor.granule)
        source, self._columns = tensor.source, tensor.columns
        if not isinstance(source, Packed):
            source = Packed(plain(source.dtype), (Component(source, 1, 1),))
        self._codec, self._components = source
        self._by_column = bool(tensor.deltas) and tensor.deltas[0].by_column

    def _make(self, start: int, stop: int) -> Bytes:
        tensor, columns = self.tensor, self._columns
        if self._by_column:
            codec, parts = plain(DType.F32), [self._with_column_lengths(start, stop)]
        elif tensor.maps:
            codec, parts = plain(DType.F32), [self._mapped(start, stop)]
        else:
            codec = self._codec
            parts = [self._part(i, part, start, stop) for i, part in enumerate(self._components)]
        deltas, rows = tensor.deltas[self._by_column :], (start // columns, stop // columns)
        updates = [self._update(i, delta, *rows) for i, delta in enumerate(deltas)]
        band = Band(codec, parts, stop - start, columns, tensor.dtype, updates)
        return self.level.device.run(band)

    def _inputs(self, start: int, stop: int) -> Iterator[tuple[Tensor, int, int]]:
        if self._by_column:  # its columns are measured first
            start, stop = 0, self.size
        for part, values, items, by_column in self._components:
            if values and not by_column:
                yield part, start // values * items, -(-stop // values) * items
            else:  # every band needs a little of each row
                yield part, 0, part.size
        factors = (t for d in self.tensor.deltas for t in (d.down, d.up, d.magnitude) if t)
        yield from ((factor, 0, factor.size) for factor in factors)

    def _mapped(self, start: int, stop: int) -> Bytes:
        out = self.level.device.staging("part 0", (stop - start) * 4)
        values = self.level.operands.fill(self.tensor.decoded, start, out).view(np.float32)
        with np.errstate(all="ignore"):
            for operation, operand in self.tensor.maps:
                ELEMENTWISE[operation](values, operand)
        return out

    def _part(self, index: int, component: Component, start: int, stop: int) -> Bytes:
        tensor, values, items, by_column = component
        level, size = self.level, tensor.dtype.size
        first, last = 0, (end := tensor.shape[1] if by_column else tensor.size)
        if values:
            first, last = start // values * items, min(end, -(-stop // values) * items)
        if not by_column:
            out = level.device.staging(f"part {index}", (last - first) * size)
            return level.operands.fill(tensor, first, out)
        lines, wanted, name = tensor.shape[0], last - first, f"panel {index}"
        if tensor.nbytes <= PANEL_BYTES:  # one read, though a rank may need only its later columns
            whole = columns_of(level, name, tensor, range(0, lines * end, end), end, end)
            panel = whole[:, first * size : last * size]
        else:
            ahead = min(end - first, max(1, PANEL_BYTES // (lines * wanted * size)) * wanted)
            panel = columns_of(level, name, tensor, range(first, lines * end, end), wanted, ahead)
        out = level.device.staging(f"part {index}", lines * wanted * size)
        out.reshape(lines, -1)[...] = panel
        return out

    def _update(self, index: int, delta: Delta, top: int, bottom: int) -> Update:
        rank = delta.down.shape[0]
        down = self._factor(f"down {index}", delta.down, 0, rank, self._columns)
        up = self._factor(f"up {index}", delta.up, top, bottom, rank)
        if not delta.magnitude:
            return Update(down, up, delta.scale)
        lengths = self._factor(f"length {index}", delta.magnitude, top, bottom, 1)
        return Update(down, up, delta.scale, lengths.ravel())

    def _factor(self, name: str, tensor: Tensor, top: int, bottom: int, width: int) -> Floats:
        """Rows [top, bottom) of that width. All of a tensor is the same array every time."""
        held = self.level.held.get(name, NOTHING)
        if not held.covers(tensor, top, bottom):
            last = min(tensor.size // width, max(bottom, top + FACTOR_VALUES // width))
            values = np.empty((last - top, width), np.float32)
            self.level.operands.fill(tensor, top * width, as_bytes(values))
            held = self.level.held[name] = Cached(tensor, top, last, values)
        whole = bottom - top == len(held.data)
        return held.data if whole else held.data[top - held.start : bottom - held.start]

    def _with_column_lengths(self, start: int, stop: int) -> Bytes:
        """DoRA on a transposed weight. A first pass measures the columns, in a fixed order."""
        level, delta, columns = self.level, self.tensor.deltas[0], self._columns
        assert delta.magnitude
        bare = delta._replace(magnitude=None, by_column=False)
        summed = level.operands.open(replace(self.tensor, dtype=DType.F32, deltas=(bare,)))
        out = level.device.staging("part 0", (stop - start) * 4)
        with np.errstate(all="ignore"):
            if level.held.get("column factors", NOTHING).tensor is not self.tensor:
                bands = (summed.read(*step).view(np.float32) for step in summed.steps())
                squares = sum(
                    np.square(band.reshape(-1, columns), dtype=np.float64).sum(0) for band in bands
                )
                magnitudes = level.operands.fill(
                    delta.magnitude, 0, np.empty(4 * columns, np.uint8)
                )
                factors = magnitudes.view(np.float32) / np.sqrt(squares).astype(np.float32)
                level.held["column factors"] = Cached(self.tensor, 0, columns, factors)
            values = summed.fill(start, out).view(np.float32).reshape(-1, columns)
            values *= level.held["column factors"].data
        return out
