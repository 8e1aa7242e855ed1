"""Gives any range of any tensor's elements, in memory that does not grow with the tensor."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import chain
from math import lcm, prod
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.buckets.snapshot import in_use
from normalize_ckpt.compute.encoding import Encoder, Notes, window_of
from normalize_ckpt.compute.extents import Span, extents_of
from normalize_ckpt.compute.limits import usable_cores
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.stored import Reader
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.device import Band, Bytes, Device, Floats, Update, as_bytes, plain
from normalize_ckpt.layout import Shape, View
from normalize_ckpt.model import Model
from normalize_ckpt.report import Progress
from normalize_ckpt.tensors import (
    Component,
    Computed,
    Delta,
    Encoded,
    Extent,
    Gathered,
    Packed,
    Stored,
    Supplied,
    Tensor,
)

T = TypeVar("T")
PANEL_BYTES = 8 << 20  # transposed storage takes one read per line, so lines are read ahead
MATRIX_BYTES = 36 << 20  # a matrix to be transposed is held whole up to this, as gpt-oss's are
ELEMENTWISE: dict[str, Callable[[Floats, float], object]] = {
    "add": lambda values, operand: np.add(values, operand, out=values),
    "multiply": lambda values, operand: np.multiply(values, operand, out=values),
    # In float64, where the last bit that differs between processors is rounded away.
    "log of negative": lambda values, _: np.log(-values, out=values, dtype=np.float64),
}


@contextmanager
def naming_tensor(model: Model, name: str) -> Iterator[None]:
    """Name the tensor in what goes wrong with its values."""
    try:
        yield
    except OverflowError:
        message = f"{model.path}: {name} has values beyond float16's largest, 65504"
        raise InputError(message, "use --dtype bfloat16", "float16-overflow", [name]) from None


class Cached(NamedTuple):
    """Elements, or columns, [start, stop) of a tensor."""

    tensor: Tensor | None = None
    start: int = 0
    stop: int = 0
    data: Bytes = np.empty(0, np.uint8)

    def covers(self, tensor: Tensor, start: int, stop: int) -> bool:
        return self.tensor is tensor and self.start <= start and stop <= self.stop


class BandReader:
    """For one thread. A result lasts until the next call.

    It keeps the last band, which is how ranks share one read and one computation. Each level of a
    nested tensor has a reader of its own, so that their buffers stay apart.
    """

    def __init__(
        self,
        make_device: Callable[[], Device[Any]] = Cpu,
        reader: Reader | None = None,
        notes: Notes | None = None,
    ) -> None:
        self._make_device, self._reader = make_device, reader or Reader()
        self.notes = notes or Notes()
        self._memory = Cpu()  # for bytes that no kernel sees
        self._cached = self._matrix = Cached()
        self._panels: dict[int, Cached] = {}
        self._prepared: dict[str, tuple[object, Floats]] = {}
        self._pace: Iterator[object] = iter(())

    @cached_property
    def _device(self) -> Device[Any]:
        return self._make_device()

    @cached_property
    def _sources(self) -> "BandReader":
        return BandReader(self._make_device, self._reader, self.notes)

    @cached_property
    def _operands(self) -> "BandReader":
        return BandReader(Cpu, self._reader, self.notes)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._device, self._sources.fill, self.notes)

    @cached_property
    def twin(self) -> "BandReader":
        """For a second tensor that is read side by side. It is closed with this one."""
        return BandReader(self._make_device, self._reader, self.notes)

    def close(self) -> None:
        self._pace = iter(())
        self._reader.close()

    def stream(self, tensor: Tensor) -> Iterator[Bytes]:
        """All of a tensor, cut so that each step needs one band of one source."""
        for span in self.ahead(self.spans(tensor), lambda span: [span]):
            next(self._pace, None)
            yield self.read(*span)

    def spans(self, tensor: Tensor) -> Iterator[Span]:
        """The steps of `stream`."""
        start = 0
        while start < tensor.size:
            stop = min(tensor.size, start + self._step(tensor, start))
            yield tensor, start, stop
            start = stop

    def ahead(self, steps: Iterable[T], spans_of: Callable[[T], Iterable[Span]]) -> Iterator[T]:
        """Gives the steps back. What their spans need from a bucket is fetched ahead of them."""

        def extents(step: T) -> Iterator[Extent]:
            return (e for span in spans_of(step) for e in extents_of(*span, self._window))

        return self._reader.ahead(steps, extents)

    def expect(self, spans: Iterable[Span]) -> None:
        """Says in which order the streams that follow will take their steps."""
        self._pace = iter(())  # which ends the last one
        if in_use():
            steps = chain([list[Span]()], ([span] for span in spans))
            self._pace = self.ahead(steps, lambda step: step)
            next(self._pace)

    def _step(self, tensor: Tensor, start: int) -> int:
        if not isinstance(tensor, Gathered) or not (here := tensor.overlapping(start, start + 1)):
            return self._window(tensor)[1]
        source, piece = here[0]
        window = self._sources._window(source)[1]
        if prod(piece.shape) > window and piece.transposes() and not _fits_cache(source):
            # Each step reads all of the source.
            return min(PANEL_BYTES // tensor.dtype.size, piece.span("target")[1] - start)
        lines = window // piece.source.strides[0] * piece.target.strides[0]
        return min(lines or window, window, piece.span("target")[1] - start)

    def _window(self, tensor: Tensor) -> tuple[int, int]:
        """The unit that reads are widened to, whole rows if they fit, and the size of a band."""
        if isinstance(tensor, Encoded):
            return window_of(tensor, self._device.band_bytes)
        computed = isinstance(tensor, Computed)
        granule = tensor.granule if isinstance(tensor, Computed | Gathered) else 1
        nbytes = (self._device if computed else self._memory).band_bytes
        if isinstance(tensor, Gathered) and tensor.size > nbytes and tensor.transposes:
            nbytes = PANEL_BYTES
        band = nbytes // tensor.dtype.size
        unit = lcm(granule, *tensor.shape[-1:])
        unit = unit if 0 < unit <= band else granule
        return unit, max(1, band // unit) * unit

    def read(self, tensor: Tensor, start: int, stop: int) -> Bytes:
        """The bytes of elements [start, stop), which should be about a band."""
        first_piece = tensor.overlapping(start, stop)[:1] if isinstance(tensor, Gathered) else []
        for source, piece in first_piece:
            low, high = piece.span("target")
            if isinstance(source, Encoded) and stop - start > self._sources._window(source)[1]:
                break  # a band of codes stands for many bands of values
            if low <= start and stop <= high and piece.is_dense():  # no copy is needed
                shift = piece.source.offset - low
                return self._sources.read(source, start + shift, stop + shift)
        if not self._cached.covers(tensor, start, stop):
            self._cached = Cached()
            self._cached = self._produce(tensor, start, stop)
        size, first = tensor.dtype.size, self._cached.start
        return self._cached.data[(start - first) * size : (stop - first) * size]

    def _produce(self, tensor: Tensor, start: int, stop: int) -> Cached:
        if isinstance(tensor, Supplied):
            buffers = ((t, np.empty(t.nbytes, np.uint8)) for t in tensor.inputs)
            made = tensor.make(*(self._operands.fill(t, 0, out).data for t, out in buffers))
            return Cached(tensor, 0, tensor.size, np.frombuffer(made, np.uint8))
        unit = self._window(tensor)[0]
        start, stop = start - start % unit, min(tensor.size, stop + -stop % unit)
        if isinstance(tensor, Computed):
            return Cached(tensor, start, stop, self._device.run(self._band(tensor, start, stop)))
        if isinstance(tensor, Encoded):
            return Cached(tensor, start, stop, self._encoder.read(tensor, start, stop))
        out = self._memory.staging("stored", (stop - start) * tensor.dtype.size)
        return Cached(tensor, start, stop, self.fill(tensor, start, out))

    def fill(self, tensor: Tensor, start: int, out: Bytes) -> Bytes:
        """Fill `out`, of any length, with the elements from `start` on."""
        size = tensor.dtype.size
        if isinstance(tensor, Stored):
            self._reader.read_into(tensor, start * size, out.data)
        elif isinstance(tensor, Gathered):
            self._gather(tensor, start, out)
        else:
            stop, window = start + len(out) // size, self._window(tensor)[1]
            for first in range(start, stop, window):
                data = self.read(tensor, first, min(stop, first + window))
                out[(first - start) * size :][: len(data)] = data
        return out

    def _gather(self, tensor: Gathered, start: int, out: Bytes) -> None:
        size = tensor.dtype.size
        stop = start + len(out) // size
        pieces = tensor.overlapping(start, stop)
        parts = [(t, p, part) for t, p in pieces for part in p.clip("target", start, stop)]
        if sum(prod(part.shape) for *_, part in parts) < stop - start:
            out[:] = 0
        for source, piece, part in parts:
            (low, high), (unit, window) = part.span("source"), self._sources._window(source)
            scattered = high - low > max(window, 2 * prod(part.shape)) and piece.transposes()
            read = self._from_matrix if scattered and _fits_cache(source) else self._sources.read
            for first in range(low - low % unit, high, window):
                for bit in part.clip("source", first, first + window):
                    data = read(source, *bit.span("source"))
                    values = _view(data, bit.shape, bit.source, bit.source.offset, size)
                    _view(out, bit.shape, bit.target, start, size)[...] = values

    def _from_matrix(self, stack: Tensor, start: int, stop: int) -> Bytes:
        """Every band of a transposed matrix needs some of each line, and so does every rank."""
        each, size = prod(stack.shape[-2:]), stack.dtype.size
        if (first := start - start % each) + each < stop:
            return self._sources.read(stack, start, stop)
        if not self._matrix.covers(stack, start, stop):
            self._matrix, out = Cached(), self._memory.staging("matrix", each * size)
            self._matrix = Cached(stack, first, first + each, self._sources.fill(stack, first, out))
        return self._matrix.data[(start - first) * size : (stop - first) * size]

    def _band(self, tensor: Computed, start: int, stop: int) -> Band:
        source, deltas, columns = tensor.source, tensor.deltas, tensor.columns
        if deltas and deltas[0].by_column:
            codec, parts = plain(DType.F32), [self._with_column_lengths(tensor, start, stop)]
            deltas = deltas[1:]
        elif tensor.maps:
            codec, parts = plain(DType.F32), [self._mapped(tensor, start, stop)]
        else:
            if not isinstance(source, Packed):
                source = Packed(plain(source.dtype), (Component(source, 1, 1),))
            codec = source.codec
            parts = [self._part(i, part, start, stop) for i, part in enumerate(source.components)]
        rows = start // columns, stop // columns
        updates = [self._update(i, delta, *rows) for i, delta in enumerate(deltas)]
        return Band(codec, parts, stop - start, columns, tensor.dtype, updates)

    def _mapped(self, tensor: Computed, start: int, stop: int) -> Bytes:
        out = self._device.staging("part 0", (stop - start) * 4)
        values = self._operands.fill(tensor.decoded, start, out).view(np.float32)
        with np.errstate(all="ignore"):
            for operation, operand in tensor.maps:
                ELEMENTWISE[operation](values, operand)
        return out

    def _part(self, index: int, component: Component, start: int, stop: int) -> Bytes:
        tensor, values, items, by_column = component
        size, end = tensor.dtype.size, tensor.shape[1] if by_column else tensor.size
        first, last = 0, end
        if values:
            first, last = start // values * items, min(end, -(-stop // values) * items)
        lines = tensor.shape[0] if by_column else 1
        out = self._device.staging(f"part {index}", lines * (last - first) * size)
        if not by_column:
            return self._operands.fill(tensor, first, out)
        if not self._panels.get(index, Cached()).covers(tensor, first, last):
            self._panels[index] = self._panel(index, tensor, first, last - first)
        panel = self._panels[index]
        wanted = slice((first - panel.start) * size, (last - panel.start) * size)
        out.reshape(lines, -1)[...] = panel.data[:, wanted]
        return out

    def _panel(self, index: int, matrix: Tensor, first: int, step: int) -> Cached:
        (lines, width), size = matrix.shape, matrix.dtype.size
        if matrix.nbytes <= PANEL_BYTES:  # one read, though a rank may need only its later columns
            first, step = 0, width
        last = min(width, first + max(1, PANEL_BYTES // (lines * step * size)) * step)
        data = self._memory.staging(f"panel {index}", lines * (last - first) * size)
        for i, line in enumerate(data.reshape(1 if last - first == width else lines, -1)):
            self._operands.fill(matrix, i * width + first, line)
        return Cached(matrix, first, last, data.reshape(lines, -1))

    def _update(self, index: int, delta: Delta, top: int, bottom: int) -> Update:
        rank = delta.down.shape[0]
        down = self._once(f"down {index}", delta, lambda: self._floats(delta.down))
        up = self._floats(delta.up, top * rank, bottom * rank).reshape(-1, rank)
        magnitude = self._floats(delta.magnitude, top, bottom) if delta.magnitude else None
        return Update(down, up, delta.scale, magnitude)

    def _floats(self, tensor: Tensor, start: int = 0, stop: int | None = None) -> Floats:
        values = np.empty(tensor.shape if stop is None else stop - start, np.float32)
        self._operands.fill(tensor, start, as_bytes(values))
        return values

    def _once(self, name: str, owner: object, prepare: Callable[[], Floats]) -> Floats:
        """Something that all the bands of one weight need."""
        if self._prepared.get(name, (None,))[0] is not owner:
            self._prepared[name] = owner, prepare()
        return self._prepared[name][1]

    def _with_column_lengths(self, tensor: Computed, start: int, stop: int) -> Bytes:
        """DoRA on a transposed weight. A first pass measures the columns, in a fixed order."""
        delta, columns = tensor.deltas[0], tensor.columns
        bare = delta._replace(magnitude=None, by_column=False)
        summed = replace(tensor, dtype=DType.F32, deltas=(bare,))

        def factors() -> Floats:
            assert delta.magnitude
            bands = (b.view(np.float32).reshape(-1, columns) for b in self._operands.stream(summed))
            squares = sum(np.square(band, dtype=np.float64).sum(0) for band in bands)
            lengths: Floats = np.sqrt(squares).astype(np.float32)
            return np.divide(self._floats(delta.magnitude).ravel(), lengths, out=lengths)

        out = self._device.staging("part 0", (stop - start) * 4)
        with np.errstate(all="ignore"):
            scales = self._once("column factors", tensor, factors)
            values = self._operands.fill(summed, start, out).view(np.float32).reshape(-1, columns)
            values *= scales
        return out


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


def _fits_cache(stack: Tensor) -> bool:
    return prod(stack.shape[-2:]) * stack.dtype.size <= MATRIX_BYTES


def _view(data: Bytes, shape: Shape, view: View, origin: int, size: int) -> NDArray[Any]:
    """`view` on bytes that begin at element `origin`."""
    strides = [stride * size for stride in view.strides]
    return np.ndarray(shape, f"u{size}", data, (view.offset - origin) * size, strides)


def numbers(data: Bytes, dtype: DType) -> NDArray[Any]:
    """numpy has no bfloat16, which is widened, and no float8, which is left as bytes."""
    if dtype is DType.BF16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype is DType.C64:
        return data.view(np.float32)
    return data if dtype.name.startswith("F8") else data.view(dtype.label)
