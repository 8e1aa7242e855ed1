"""Streams the weights into their part files."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from normalize_ckpt.compute.bands import BandReader, T, naming_tensor
from normalize_ckpt.compute.scan import Scan
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.errors import os_failures
from normalize_ckpt.findings import some
from normalize_ckpt.formats.safetensors import header_bytes
from normalize_ckpt.layout import Slot
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline.parts import PartTask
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
) -> None:
    """On this machine's threads. Faults in the values that were allowed go to the model's log."""
    pool = WorkerPool(sum(task.nbytes for task in tasks), progress)
    scan = Scan(model, model.log.allowed)

    def work(mine: Iterator[PartTask]) -> None:
        band_reader = BandReader(resources.make_device, scan.reader())
        with os_failures(store.folder), closing(band_reader):
            for task in mine:
                with store.attempt(task) as (folder, digests):
                    digests |= _write_task(model, task, folder, band_reader, pool, scan, store)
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
    store: PartStore,
) -> dict[str, str]:
    layouts = list(task.files.values())
    by_name = [[layout[name] for layout in layouts] for name in layouts[0]]

    def tensors(slots: list[Slot]) -> Iterator[Tensor]:
        return (_tensor_for(slot, model.weights) for slot in slots)

    orders = (_in_turns(slots, map(band_reader.spans, tensors(slots))) for slots in by_name)
    band_reader.expect(span for order in orders for _, span in order)
    with ExitStack() as stack:
        outputs = []
        for name, layout in task.files.items():
            nbytes = len(header := header_bytes(layout)) + sum(s.nbytes for s in layout.values())
            outputs.append(store.output(folder / name, nbytes, len(layouts)))
            stack.enter_context(closing(outputs[-1])).write(header)
        for slots in by_name:
            streams = map(scan.passing, slots, map(band_reader.stream, tensors(slots)))
            with naming_tensor(model, some(dict.fromkeys(weight for weight, _ in slots[0].pieces))):
                for rank, band in _in_turns(slots, streams):
                    outputs[rank].write(band.data)
                    pool.advance(len(band))
        return {name: output.finish() for name, output in zip(task.files, outputs, strict=True)}


def _in_turns(slots: list[Slot], streams: Iterable[Iterator[T]]) -> Iterator[tuple[int, T]]:
    """Each rank's steps. Ranks that share a band take turns, so that they find it still there."""
    left = dict(enumerate(streams))
    at_once = len(slots) if _overlap(slots[0], slots[1 % len(slots)]) else 1
    while left:
        for rank, stream in list(left.items())[:at_once]:
            if (step := next(stream, None)) is None:
                del left[rank]
            else:
                yield rank, step


def _overlap(ours: Slot, theirs: Slot) -> bool:
    """Whether they read from the same stretch of some weight."""
    spans = {name: piece.span("source") for name, piece in ours.pieces}
    pairs = ((spans[name], piece.span("source")) for name, piece in theirs.pieces if name in spans)
    return any(low < stop and start < high for (low, high), (start, stop) in pairs)


def _tensor_for(slot: Slot, weights: Mapping[str, Tensor]) -> Tensor:
    if slot.constant:
        return constant(slot.dtype, slot.shape, slot.constant)
    return Gathered(slot.dtype, slot.shape, tuple((weights[n], piece) for n, piece in slot.pieces))
