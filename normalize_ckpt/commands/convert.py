"""One conversion, from start to finish."""

import gc
import hashlib
import json
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.commands import links
from normalize_ckpt.commands.inputs import Inputs
from normalize_ckpt.commands.source_checks import Checker, SourceChecks
from normalize_ckpt.commands.verify import verify_folder, verify_sources
from normalize_ckpt.compute.integrity import Check, checks_of, run_checks
from normalize_ckpt.compute.measure import measure_rounding
from normalize_ckpt.compute.scan import Scan
from normalize_ckpt.converters.hub.ids import HubId
from normalize_ckpt.converters.locate import origins
from normalize_ckpt.diagnostics import Diagnostics
from normalize_ckpt.engines import engine_for
from normalize_ckpt.engines.streaming import no_rank_streaming, shell_command, streams_as_it_is
from normalize_ckpt.errors import InputError
from normalize_ckpt.extras import require_extra
from normalize_ckpt.findings import Finding, count, some
from normalize_ckpt.formats import checksums
from normalize_ckpt.formats.jsonfile import json_bytes
from normalize_ckpt.formats.stored import Tap
from normalize_ckpt.options import Options
from normalize_ckpt.paths import expanded
from normalize_ckpt.pipeline import manifest
from normalize_ckpt.pipeline.plan import Plan, make_plan
from normalize_ckpt.pipeline.write.destinations import destination_for, repository_in
from normalize_ckpt.pipeline.write.execute import Writer, write_parts
from normalize_ckpt.pipeline.write.existing import Existing
from normalize_ckpt.pipeline.write.publish import Staging
from normalize_ckpt.pipeline.write.resources import Resources, choose_resources
from normalize_ckpt.pipeline.write.store import PartStore
from normalize_ckpt.report import Evaluation, Progress, Report


def run_job(source: str, folder: str, options: Options, progress: Progress | None = None) -> Report:
    conversion = Conversion(source, folder, options, set())
    conversion.prepare(progress)
    with writer_for(options.ray if conversion.writes else None) as writer:
        return conversion.finish(writer, progress)


@contextmanager
def writer_for(ray: str | None) -> Iterator[Writer]:
    if not ray:
        yield write_parts
        return
    from normalize_ckpt.pipeline.write.cluster import connected

    with connected(ray) as writer:
        yield writer


def _plan_for(source: str, folder: Path, options: Options) -> tuple[Plan, list[Finding]]:
    """With the hf layout, if rank files were not asked for and could not be served from there."""
    engine = engine_for(options)
    open_choice = not options.layout and not options.no_merge and options.parallel.size > 1
    if not open_choice or not (why := no_rank_streaming(engine, folder)):
        return make_plan(source, options), []
    message = f"used the hf layout, which {engine.title} shards as it loads: {why}"
    fallback = Finding("layout-fallback", message, warning=True)
    return make_plan(source, replace(options, layout="hf")), [fallback]


class Conversion:
    """Making one plans it, which reads headers and refuses all that can be refused by them.

    `hashed` has the input files that are known to be sound, which the jobs of a batch share.
    """

    def __init__(self, source: str, folder: str, options: Options, hashed: set[Path]) -> None:
        self._hashed = hashed
        self._stages: dict[str, float] = {}
        self._mark = time.monotonic()
        if options.max_memory:  # garbage that went during planning would hide the plan's size
            gc.collect()
        blocks = sys.getallocatedblocks()
        repository = repository_in(folder, options)
        if options.ray:
            require_extra("ray", "--ray")
        plan, fallback = _plan_for(source, expanded(folder), options)
        self._plan_objects = sys.getallocatedblocks() - blocks
        self.destination = destination_for(folder, plan)
        self.plan = links.with_links(plan, self.destination)
        self._options, self._model = options, self.plan.model
        self.destination.require_apart_from(self._model.sources)
        self._manifest = json_bytes(manifest.manifest_of(self.plan))
        self._files = self.plan.files | {manifest.NAME: self._manifest}
        self._findings = list(self._model.log.findings)  # what follows is no part of the manifest
        self._findings += origins(source.path for source in self._model.sources)
        self._findings += fallback + self.plan.judge_destination(self.destination.shown)
        weights = (name for task in self.plan.tasks for name in task.files)
        self._names = tuple(sorted((*self._files, *weights, checksums.NAME)))
        self._command = self._serve_command(repository)
        self._chat_flags = self.plan.engine.chat_flags(self._model)
        self._inputs = Inputs(self._model.sources)
        self.expect_links(links.linked_by(self.plan))
        # A release that only rewords a message does not make a finished job stale.
        self._stored = manifest.as_worded_in(self.destination.path, self._manifest)
        self._needed = not self.destination.holds(self._fingerprint(self._stored))
        self._existing = self._alike() if self._needed else None
        if self._needed and not self._existing:
            self.destination.require_writable(options.force)
        self._device = self._resources.device if self._needed else "cpu"
        self._gate = None
        if options.criteria:
            require_extra("eval", "--eval")
            from normalize_ckpt.commands.gate import Gate

            self._gate = Gate(source, self.plan, self.destination.shown)
        self._lap("plan")

    @property
    def writes(self) -> bool:
        return self._needed and not self._options.dry_run

    def expect_links(self, files: set[Path]) -> None:
        """This job or another may link these, and unlink them again if it fails."""
        self._inputs.linking |= files

    def prepare(self, progress: Progress | None) -> None:
        """The long reads that come before writing: downloads, comparisons and checksums."""
        self._mark, options = time.monotonic(), self._options
        # Damage may leave sizes and times as they were.
        if options.force and not self._needed and not self.destination.stamps_are_hashes:
            self._needed = not verify_folder(self.destination.path, options.threads, None).ok
            self._lap("verify the destination")
            if self._needed:
                self.destination.require_writable(force=True)
        if self.writes:
            self._download(progress)
            scan = Scan(self._model, options.allow)
            scan.before_reading()
            scan.report(self._model.log)
        if self._existing:
            self._compare(self._existing, progress)
        if self.writes and options.verify_source:
            files, findings = verify_sources(self._model.sources, options.threads, progress)
            self._hashed |= files
            self._findings += findings
            self._lap("verify the source")

    def finish(self, writer: Writer, progress: Progress | None) -> Report:
        self._mark, plan = time.monotonic(), self.plan
        status: Literal["written", "up-to-date", "planned"]
        status = "written" if self.writes else "planned" if self._needed else "up-to-date"
        evaluation = None
        if self.writes:
            self._inputs.require_unchanged()
            self._device = self._resources.device
            job = self._fingerprint(self._manifest, links.only_linked(plan))
            force = self._options.force
            with self.destination.staged(job, self._device, force, self._names) as staging:
                self._write(staging, writer, progress)
                self._lap("write")
                evaluation = self._evaluate(staging, progress)
            if linked := links.linked_by(plan):
                self._inputs.take_ctimes(linked)
                self.destination.adopt(self._fingerprint(self._manifest), self.destination.stamps())
            self._lap("publish")
        elif not self._options.dry_run:
            self.destination.sweep(job := self._fingerprint(self._stored))
            if self._existing:
                self.destination.adopt(job, self._existing.stamps)
            evaluation = self._evaluate(None, progress)
        if self._options.link and self._needed:
            self._findings += links.link_findings(
                plan, self.destination.path if self.writes else None
            )
        # What the values showed, and the user allowed.
        (late := Diagnostics(allowable=self._model.log.allowable)).allow(self._options.allow)
        rounding = measure_rounding(self._model.log.tallies, late)
        self._findings += late.findings
        dtype = self._model.stored_dtype
        return Report(
            status=status,
            destination=self.destination.shown,
            architecture=self._model.architecture,
            layout=plan.layout,
            **self._options.parallel._asdict(),
            dtype=dtype.label if dtype else None,
            device=self._device,
            nbytes=plan.nbytes,
            files=self._names,
            findings=tuple(self._findings),
            merge=plan.merge,
            command=self._command,
            chat_flags=self._chat_flags,
            seconds=round(sum(self._stages.values()), 3),
            stages=self._stages,
            evaluation=evaluation,
            rounding=rounding,
        )

    def _serve_command(self, repository: HubId | None) -> str | None:
        plan, folder = self.plan, self.destination.shown
        streams = plan.layout != "adapter" or streams_as_it_is(self._model)
        if plan.layout == "ranks" and (
            why := no_rank_streaming(plan.engine, folder, len(self._names))
        ):
            message = f"{why}, so the command copies them first; --layout hf needs no copy"
            self._findings.append(Finding("ranks-not-streamed", message, warning=True))
            streams = False
        repositories = {repository: Path(str(folder))} if repository else {}
        return shell_command(plan.engine, plan.serve_command(folder), streams, repositories)

    def _evaluate(self, staging: Staging | None, progress: Progress | None) -> Evaluation | None:
        """What is staged, or else what was published."""
        if not self._gate:
            return None
        published = {name: self.destination.path / name for name in self._names}
        evaluation = self._gate.judge(staging.files if staging else published, progress)
        self._lap("evaluate")
        return evaluation

    def _lap(self, stage: str) -> None:
        started, self._mark = self._mark, time.monotonic()
        self._stages[stage] = self._stages.get(stage, 0) + self._mark - started

    @cached_property
    def _resources(self) -> Resources:
        tasks, destination = self.plan.tasks, self.destination
        held = destination.buffer_bytes(tasks)
        found = choose_resources(self._model, self._options, tasks, held, self._plan_objects)
        return found._replace(threads=min(found.threads, destination.most_threads or found.threads))

    def _fingerprint(self, described: bytes, linked: Collection[Path] = ()) -> str:
        """Of all that decides the output: the inputs' stamps, and the files made from options.

        The ctimes of files that are about to be `linked` are left out.
        """
        stamps = [
            sorted(stamp[:3] if file in linked else stamp for file, stamp in source.files.items())
            for source in self._model.sources
        ]
        digest = hashlib.sha256(json.dumps(stamps).encode())
        for content in (self._files | {manifest.NAME: described}).values():
            digest.update(content if isinstance(content, bytes) else b"")
        return digest.hexdigest()

    def _alike(self) -> Existing | None:
        """The destination, if only its weights can tell that it is not this job's output."""
        folder, options = self.destination.path, self._options
        if self.destination.interrupted or (options.dry_run and self._inputs.pending):
            return None
        # Its manifest may name another release or another folder. With --force that is renewed.
        described = self._stored if options.force else folder / manifest.NAME
        return self.destination.alike(self.plan, self._files | {manifest.NAME: described})

    def _compare(self, existing: Existing, progress: Progress | None) -> None:
        self._needed = not existing.has_weights(self.plan, self._resources, progress)
        self._inputs.require_unchanged()
        self._lap("compare the destination")
        if self._needed:
            self.destination.require_writable(self._options.force)

    def _download(self, progress: Progress | None) -> None:
        if self._inputs.pending and not self._existing:
            self.destination.require_space(self.plan.tasks)
        if self._inputs.remote:
            self._inputs.download(progress)
            self._lap("download")

    def _write(self, staging: Staging, writer: Writer, progress: Progress | None) -> None:
        store, tasks = staging.store, self.plan.tasks
        left = sorted(store.reopen(tasks), key=lambda task: -task.nbytes)
        if kept := len(tasks) - len(left):
            message = f"kept {kept} of {count(len(tasks), 'part')} from an interrupted run"
            self._findings.append(Finding("resumed", message))
        self.destination.require_space(left)
        digests = staging.put(self._files)
        with self._checking_sources(store, digests, progress) as (watch, tap):
            writer(self._model, left, store, self._resources._replace(tap=tap), watch)
            for task, attempt in zip(tasks, store.collect(tasks), strict=True):
                store.require_readable(attempt.folder, task)
                staging.parts |= {name: attempt.folder / name for name in task.files}
                digests |= attempt.digests
        staging.put({checksums.NAME: checksums.checksum_bytes(digests)})

    @contextmanager
    def _checking_sources(
        self, store: PartStore, digests: dict[str, str], progress: Progress | None
    ) -> Iterator[tuple[Progress | None, Tap | None]]:
        """The block enters the output's `digests`."""
        options = self._options
        found = [] if options.no_verify_source else checks_of(self._model)
        wanted = [check for check in found if not (check.digest and check.file in self._hashed)]
        if not options.verify_source:
            wanted = self._without_second_fetch(wanted)
        originals = {task.original: min(task.files) for task in self.plan.tasks if task.original}
        checks = SourceChecks(
            wanted, options.allow, originals, 0 if options.ray else self._resources.threads
        )
        checker: Checker = partial(run_checks, self._resources.threads)
        if options.ray:
            from normalize_ckpt.pipeline.write.cluster import check_on_cluster

            checker = partial(check_on_cluster, self._model.sources, store)
        try:
            with checks.beside(checker, progress) as watch:
                yield watch, checks.tap
        except InputError:
            self._inputs.require_unchanged()  # a file that is still being written is not damaged
            raise
        self._inputs.require_unchanged()
        checks.compare({file: digests[name] for file, name in originals.items()})
        self._hashed |= checks.hashed()
        self._findings += checks.findings(verified=not options.verify_source)

    def _without_second_fetch(self, checks: list[Check]) -> list[Check]:
        """A checksum goes through a file in order, while the job's reads jump."""
        remote = [c for c in checks if c.is_weights and isinstance(c.file, BucketPath)]
        if files := tuple(dict.fromkeys(str(check.file) for check in remote)):
            message = f"did not verify {some(files)}, which would fetch it twice"
            message += "; `check --deep` does, and so does --verify-source with a SHA256SUMS"
            self._findings.append(Finding("source-unverified", message, files, warning=True))
        return [check for check in checks if str(check.file) not in files]
