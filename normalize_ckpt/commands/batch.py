"""Many conversions. All are planned before any is run, and a failure stops only its own job."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from normalize_ckpt.commands.convert import Conversion, writer_for
from normalize_ckpt.commands.jobs_file import Entry
from normalize_ckpt.commands.links import linked_by
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.errors import NormalizeError, os_failures
from normalize_ckpt.extras import require_extra
from normalize_ckpt.report import Batch, Outcome, Progress, Report, error_fields

JOBS_ON_A_CLUSTER = 32  # at once, since a small model is a single task


def run_batch(entries: Sequence[Entry], ray: str | None, progress: Progress | None) -> Batch:
    if ray:
        require_extra("ray", "--ray")
    conversions: dict[int, Conversion] = {}
    reports: dict[int, Report] = {}
    errors: dict[int, NormalizeError] = {}
    hashed: set[Path] = set()  # so that the base of many adapters is hashed once

    @contextmanager
    def isolated(index: int) -> Iterator[None]:
        try:
            with os_failures(entries[index].destination):
                yield
        except NormalizeError as error:
            errors[index] = error
            conversions.pop(index, None)

    for index, entry in enumerate(entries):
        with isolated(index):
            conversions[index] = Conversion(*entry, hashed)
    inputs = [source for job in conversions.values() for source in job.plan.model.sources]
    linked = {file for job in conversions.values() for file in linked_by(job.plan)}
    for job in conversions.values():
        job.expect_links(linked)
    for index in list(conversions):
        with isolated(index):
            conversions[index].destination.require_apart_from(inputs)
            conversions[index].prepare(progress)
    sizes = [job.plan.nbytes for job in conversions.values() if job.writes]
    pool = WorkerPool(sum(sizes), progress if sizes else None)

    with writer_for(ray if sizes else None) as writer:

        def work(indexes: Iterator[int]) -> None:
            for index in indexes:
                with isolated(index):
                    reports[index] = conversions.pop(index).finish(writer, _counted_by(pool))

        pool.run(JOBS_ON_A_CLUSTER if ray else 1, list(conversions), work)
    failures = {index: error_fields(error) for index, error in errors.items()}
    outcomes = (
        Outcome(source, destination, reports.get(index), failures.get(index))
        for index, (source, destination, _) in enumerate(entries)
    )
    return Batch(tuple(outcomes))


def _counted_by(pool: WorkerPool) -> Progress:
    """One job's progress as a share of the whole. It is also where the job learns of a stop."""
    counted = 0

    def progress(done: int, total: int) -> None:
        nonlocal counted
        pool.advance(done - counted)
        counted = done

    return progress
