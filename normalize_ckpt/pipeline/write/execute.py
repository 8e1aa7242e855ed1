"""Streams the weights into their part files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from normalize_ckpt.compute.bands import BandReader, naming_tensor
from normalize_ckpt.compute.scan import Scan
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.errors import EnvironmentFailure, os_failures
from normalize_ckpt.findings import some
from normalize_ckpt.formats.safetensors import header_bytes
from normalize_ckpt.layout import Slot
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.write.output import Output
from normalize_ckpt.pipeline.write.resources import Resources
from normalize_ckpt.pipeline.write.store import PartStore
from normalize_ckpt.report import Progress
from normalize_ckpt.tensors import Gathered, Tensor, constant

# Whoever does the work: it leaves each of the tasks finished in the store.
Writer = Callable[[Model, Sequence[PartTask], PartStore, Resources, Progress | None], None]


def write_parts(
    model: Model,
    tasks: Sequence[PartTask],
    store: PartStore,
    resources: Resources,
    progress: Progress | None,
    open_output: Callable[[Path], Output] = Output,
) -> None:
    """On this machine's threads. Faults in the values that were allowed go to the model's log."""
    pool = WorkerPool(sum(task.nbytes for task in tasks), progress)
    scan = Scan(model, model.log.allowed)

    def work(mine: Iterator[PartTask]) -> None:
        band_reader = BandReader(resources.make_device, scan.reader())
        with os_failures(store.folder), closing(band_reader):
            for task in mine:
                with store.attempt(task) as (folder, digests):
                    digests |= _write_task(
                        model, task, folder, band_reader, pool, scan, open_output
                    )
        model.log.tallies.extend(band_reader.notes.tallies())

    pool.run(resources.threads, tasks, work)
    scan.report(model.log)


def _write_task(
    model: Model,
    task: PartTask,
    folder: Path,
    band_reader: BandReader,
    pool: WorkerPool,
    scan: Scan,
    open_output: Callable[[Path], Output],
) -> dict[str, str]:
    layouts = list(task.files.values())
    with ExitStack() as stack:
        outputs = [stack.enter_context(closing(open_output(folder / name))) for name in task.files]
        for output, layout in zip(outputs, layouts, strict=True):
            output.write(header_bytes(layout))
        for name, first in layouts[0].items():
            slots = [layout[name] for layout in layouts]
            tensors = (_tensor_for(slot, model.weights) for slot in slots)
            bands = map(scan.passing, slots, map(band_reader.stream, tensors))
            streams = dict(zip(outputs, bands, strict=True))
            # In turns, so that ranks that share a band find it still there.
            at_once = len(slots) if _overlap(first, slots[1 % len(slots)]) else 1
            with naming_tensor(model, some(dict.fromkeys(weight for weight, _ in first.pieces))):
                while streams:
                    for output, stream in list(streams.items())[:at_once]:
                        if (band := next(stream, None)) is None:
                            del streams[output]
                        else:
                            output.write(band.data)
                            pool.advance(len(band))
        return {name: output.finish() for name, output in zip(task.files, outputs, strict=True)}


def _overlap(ours: Slot, theirs: Slot) -> bool:
    """Whether they read from the same stretch of some weight."""
    spans = {name: piece.span("source") for name, piece in ours.pieces}
    pairs = ((spans[name], piece.span("source")) for name, piece in theirs.pieces if name in spans)
    return any(low < stop and start < high for (low, high), (start, stop) in pairs)


def _tensor_for(slot: Slot, weights: Mapping[str, Tensor]) -> Tensor:
    if slot.constant:
        return constant(slot.dtype, slot.shape, slot.constant)
    return Gathered(slot.dtype, slot.shape, tuple((weights[n], piece) for n, piece in slot.pieces))


def reopen(folder: Path, task: PartTask) -> None:
    """With the library that engines use, which proves each header against its file's size."""
    from safetensors import SafetensorError, safe_open

    for name in task.files:
        try:
            with safe_open(folder / name, "numpy"):
                pass
        except SafetensorError as error:
            message = f"{folder / name} does not open after it was written: {error}"
            raise EnvironmentFailure(message, "check that disk, and run the job again") from error
