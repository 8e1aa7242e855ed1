"""Judges values, for the damage that no header shows. `convert` and `check --deep` share it."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

from normalize_ckpt.compute import finite, holes, scales
from normalize_ckpt.compute.bands import BandReader, each_tensor
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.diagnostics import Diagnostics
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.safetensors import read_header
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.formats.stored import Tap
from normalize_ckpt.formats.torch_zip import read_state_dict
from normalize_ckpt.kernels.device import Bytes
from normalize_ckpt.layout import Slot, whole
from normalize_ckpt.mappings.files import USUAL_NAMES
from normalize_ckpt.mappings.names import natural
from normalize_ckpt.model import Model
from normalize_ckpt.report import Progress
from normalize_ckpt.tensors import Encoded, Stored, Tensor, encodings, stored_in

FIXES = {
    "not-finite": "copy the file again, or use a checkpoint from before the training diverged",
    "file-has-hole": "wait until it is complete, or copy or download it again",
    "scale-zero": "quantize the model again, with calibration data that reaches every layer",
}


def scan_values(model: Model, progress: Progress | None) -> None:
    """Reads every value, and logs every fault."""
    scan, weights = Scan(model, FIXES), model.distinct_weights
    scan.before_reading()

    def fits_float16(name: str, reader: BandReader, pool: WorkerPool) -> bool:
        dtype, judge, largest = weights[name].dtype, scan.judge(_slot(name, weights[name])), 0
        narrowed = model.declared_dtype is DType.F16 and _has_numbers(model, name)
        limit = finite.BEYOND_FLOAT16.get(dtype) if narrowed else None
        try:
            for band in reader.stream(weights[name]):
                judge(band)
                pool.advance(len(band))
                if limit:
                    largest = max(largest, finite.magnitude_bits(band, dtype))
        except OverflowError:
            return False
        return not (limit and limit <= largest < finite.INFINITY[dtype])

    fits = each_tensor(weights, fits_float16, progress, scan.reader)
    scan.report(model.log)
    if large := [name for name in weights if not fits[name]]:
        message = f"{model.path}: the config says float16, which cannot hold {some(large)}"
        flags = ["--dtype", "bfloat16"]
        error = InputError(message, "use --dtype bfloat16", "float16-overflow", large, flags)
        model.log.refusals.append(error)


def _slot(name: str, weight: Tensor) -> Slot:
    return Slot(weight.dtype, weight.shape, ((name, whole(weight.shape)),))


def _has_numbers(model: Model, name: str) -> bool:
    """For FSDP's sake, bitsandbytes and HQQ may label their packed codes as floats."""
    return f"{name}.absmax" not in model.weights and not name.endswith(".W_q")


def _is_finite(band: Bytes, dtype: DType, name: str) -> bool:
    """Words such as "of rank 1" or "as float32" may follow the name."""
    return finite.is_finite(band, dtype, name.partition(" ")[0])


class Scan:
    """Raises the first fault, unless its code is `tolerated`. Several threads may use it."""

    def __init__(self, model: Model, tolerated: Collection[str]) -> None:
        self._model, self._tolerated = model, tolerated
        self._faults: dict[str, dict[str, str]] = defaultdict(dict)  # by code and weight

    def before_reading(self) -> None:
        """The faults that a few small reads show, so that a long job stops at its start."""
        for path, name in holes.files_ending_in_zeros(self._names):
            wrong = f"{path} ends in zero bytes, as an unfinished download does: see {name}"
            self._found("file-has-hole", name, wrong)
        used = {tensor.extents for tensor in self._names}
        weights = self._model.as_read or self._model.weights  # rank files are judged as they are
        with closing(BandReader()) as reader:
            found = scales.scales_among(weights)
            for name, codes in reader.ahead(found, lambda each: reader.spans(weights[each[0]])):
                stored = [t for t in stored_in([weights[name]]) if t.extents in used]
                if stored and scales.has_bad_zero(reader, weights[name], codes):
                    self._found("scale-zero", name, f"{stored[0].path}: {name} has a scale of zero")

        for file in self._model.files.values():
            if isinstance(file, Path) and file.name in USUAL_NAMES:
                self._judge_module(file)

    def _judge_module(self, file: Path) -> None:
        """The weights of a sentence-transformers module, which are copied as a side file."""
        tensors: Mapping[str, Tensor] = {}
        with suppress(InputError):  # the module's own code may read what we cannot
            tensors = read_state_dict(file) if sniff(file) == "zip" else read_header(file)
        weights = {f"{file.parent.name}/{name}": tensor for name, tensor in tensors.items()}
        scan = Scan(Model(file, {}, weights), self._tolerated)
        scan._faults = self._faults
        scan.before_reading()
        with closing(BandReader(reader=scan.reader())) as reader:
            for name, weight in weights.items():
                deque(map(scan.judge(_slot(name, weight)), reader.stream(weight)), 0)

    def reader(self, tap: Tap | None = None) -> holes.WatchingReader:
        """For one thread. It looks for holes in whatever it reads."""

        def found(tensor: Stored, offset: int) -> None:
            name, path = self._names[tensor], tensor.file_at(offset)
            wrong = f"{path} has a run of zero bytes that cuts through a row of {name}"
            self._found("file-has-hole", name, wrong)

        return holes.WatchingReader(found, tap)

    def judge(self, slot: Slot) -> Callable[[Bytes], None]:
        """For the slot's bands, while they are still in the processor's cache."""
        name = slot.weights[0] if slot.pieces else ""
        encoded = isinstance(self._model.weights.get(name), Encoded)  # its encoder has judged it
        judged = name and not encoded and _has_numbers(self._model, name)

        def look_at(band: Bytes) -> None:
            nonlocal judged
            if judged and not _is_finite(band, slot.dtype, name):
                self._blame(dict.fromkeys(slot.weights))
                judged = False

        return look_at

    def _blame(self, names: Iterable[str]) -> None:
        """Some of these weights are not finite. Reading them again shows which, and from where."""
        with closing(BandReader()) as reader:

            def is_finite(tensor: Tensor, name: str) -> bool:
                return all(_is_finite(b, tensor.dtype, name) for b in reader.stream(tensor))

            for name in names:
                weight = self._model.weights[name]
                if name in self._faults["not-finite"] or is_finite(weight, name):
                    continue
                parts = list(stored_in([weight]))
                bad = next((part for part in parts if not is_finite(part, name)), None)
                extents = (extent for part in ([bad] if bad else parts) for extent in part.extents)
                files = some(dict.fromkeys(extent.path for extent in extents))
                cause = "" if bad else " once it is decoded or merged"
                self._found("not-finite", name, f"{files}: {name} has NaN or infinity{cause}")

    def report(self, log: Diagnostics) -> None:
        """The tolerated faults, one entry for each code."""
        for code, faults in sorted(self._faults.items()):
            if names := sorted(faults, key=natural):
                more = f" ({count(len(names), 'tensor')} in all)" * (len(names) > 1)
                log.refuse_unless_allowed(code, faults[names[0]] + more, FIXES[code], names)

    @cached_property
    def _names(self) -> dict[Stored, str]:
        """For each stored tensor, a weight that is made from it."""
        weights = reversed(self._model.weights.items())
        names = {tensor: name for name, weight in weights for tensor in stored_in([weight])}
        coded = (each for weight in self._model.weights.values() for each in encodings(weight))
        return names | {tensor: each.name for each in coded for tensor in stored_in(each.operands)}

    def _found(self, code: str, name: str, wrong: str) -> None:
        if code not in self._tolerated:
            log = Diagnostics()
            log.refuse_unless_allowed(code, wrong, FIXES[code], [name])
            raise log.allowable[0]
        self._faults[code].setdefault(name, wrong)
