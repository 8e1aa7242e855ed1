"""Streams the weights into their part files."""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.compute.bands import BandReader, naming_tensor
from normalize_ckpt.compute.bands.base import Bands, Span
from normalize_ckpt.compute.scan import Scan
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.errors import os_failures
from normalize_ckpt.findings import some
from normalize_ckpt.layout import Layout, Slot
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline.originals import header_of, with_original
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.pipeline.write.resources import Resources
from normalize_ckpt.pipeline.write.store import PartStore
from normalize_ckpt.report import Progress
from normalize_ckpt.tensors import Gathered, Tensor, constant

# Whoever does the work: it leaves each of the tasks finished in the store.
Writer = Callable[[Model, Sequence[PartTask], PartStore, Resources, Progress | None], None]
STEPS_AT_ONCE = 256


def write_parts(
    model: Model,
    tasks: Sequence[PartTask],
    store: PartStore,
    resources: Resources,
    progress: Progress | None,
) -> None:
    """On this machine's threads. Faults in the values that were allowed go to the model's log."""
    pool = WorkerPool(sum(task.nbytes for task in tasks), progress, resources.cores)
    scan = Scan(model, model.log.allowed)

    def work(mine: Iterator[PartTask]) -> None:
        band_reader = BandReader(resources.make_device, scan.reader(resources.tap))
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
    layouts, task = list(task.files.values()), with_original(task, model.weights)
    steps = band_reader.ahead(_steps(layouts, model, band_reader), lambda step: [step.span])
    with ExitStack() as stack:
        outputs = []
        for name, layout in task.files.items():
            nbytes = len(header := header_of(task, layout)) + sum(s.nbytes for s in layout.values())
            outputs.append(store.output(folder / name, nbytes, task))
            stack.enter_context(closing(outputs[-1])).write(header)
            outputs[-1].pool = pool
        for name, own in groupby(stack.enter_context(closing(steps)), attrgetter("name")):
            judges = [scan.judge(layout[name]) for layout in layouts]
            with naming_tensor(model, some(dict.fromkeys(layouts[0][name].weights))):
                for _, rank, _, (bands, start, stop) in own:
                    band = bands.read(start, stop)
                    judges[rank](band)
                    outputs[rank].write(band.data)
                    pool.advance(len(band))
        return {name: output.finish() for name, output in zip(task.files, outputs, strict=True)}


class Step(NamedTuple):
    """A band of the tensor `name` of one rank."""

    start: int
    rank: int
    name: str
    span: Span


def _steps(layouts: list[Layout], model: Model, band_reader: BandReader) -> Iterator[Step]:
    """Ranks that share a band take turns, so that they find it still there."""

    def steps_of(rank: int, name: str, bands: Bands) -> Iterator[Step]:
        return (Step(start, rank, name, bands.span(start, stop)) for start, stop in bands.steps())

    for name in layouts[0]:
        slots = [layout[name] for layout in layouts]
        opened = [band_reader.open(_tensor_for(slot, model.weights)) for slot in slots]
        ranks = [steps_of(rank, name, bands) for rank, bands in enumerate(opened)]
        in_turns = len(slots) > 1 and opened[0].shares_bands and _overlap(*slots[:2])
        order = heapq.merge(*ranks) if in_turns else chain(*ranks)
        # Many at a time, since each band drives the interpreter out of the processor's cache.
        while batch := list(islice(order, STEPS_AT_ONCE)):
            yield from batch


def _overlap(ours: Slot, theirs: Slot) -> bool:
    """Whether they read from the same stretch of some weight."""
    spans = {name: piece.span("source") for name, piece in ours.pieces}
    pairs = ((spans[name], piece.span("source")) for name, piece in theirs.pieces if name in spans)
    return any(low < stop and start < high for (low, high), (start, stop) in pairs)


def _tensor_for(slot: Slot, weights: Mapping[str, Tensor]) -> Tensor:
    if slot.constant:
        return constant(slot.dtype, slot.shape, slot.constant)
    return Gathered(slot.dtype, slot.shape, tuple((weights[n], piece) for n, piece in slot.pieces))
