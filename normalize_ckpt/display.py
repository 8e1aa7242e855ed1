"""What people read: progress on stderr, and a summary at the end."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from normalize_ckpt import (
    Batch,
    Comparison,
    Description,
    Diagnosis,
    NormalizeError,
    Report,
    Verification,
)
from normalize_ckpt.findings import count
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.report import Progress
from normalize_ckpt.sizes import show_size

LINE_SECONDS = 10
WORST_SHOWN = 10
OPENINGS = {"written": "wrote", "planned": "would write", "up-to-date": "already up to date:"}


def say(line: str, err: bool = False) -> None:
    """Names come from files, so they must not be able to steer the terminal."""
    click.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), err=err)


@contextmanager
def progress(quiet: bool) -> Iterator[Progress | None]:
    """A bar on a terminal; elsewhere the total, then a line now and then."""
    bar: Any = None
    last = -float(LINE_SECONDS)

    def on_terminal(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            from tqdm import tqdm

            bar = stack.enter_context(tqdm(total=total, unit="B", unit_scale=True, leave=False))
        if total != bar.total or done < bar.n:  # the next phase
            bar.reset(total)
        bar.update(done - bar.n)

    def in_log(done: int, total: int) -> None:
        nonlocal last
        if time.monotonic() - last >= LINE_SECONDS:
            last = time.monotonic()
            say(f"{done / max(total, 1):.0%} of {show_size(total)}", err=True)

    with ExitStack() as stack:
        yield None if quiet else on_terminal if sys.stderr.isatty() else in_log


def show_error(error: NormalizeError) -> None:
    say(f"error: {error.message}", err=True)
    if error.fix:
        say(f"  fix: {error.fix}", err=True)


def show_report(report: Report, quiet: bool) -> None:
    if not quiet:
        for line in _summary(report):
            say(line)
    for finding in report.findings:
        if finding.warning:
            say(f"warning: {finding.message}", err=True)
    if report.command and not quiet:
        say("serve it with:")
        say(f"  {report.command}")
        if report.layout == "ranks":
            say("Rank files fit only these flags: another TP size may load with a mere warning.")
            say("To quantize or convert the model at serve time, use --layout hf.")


def _summary(report: Report) -> Iterator[str]:
    parallel = Parallel(report.tp, report.pp, report.ep)
    layouts = {"ranks": f"rank files for {parallel}", "hf": "hf layout", "adapter": "adapter"}
    layout = layouts[report.layout]
    facts = (report.architecture, report.dtype, layout, show_size(report.nbytes))
    took = f", in {report.seconds:.1f} s on {report.device}" if report.status == "written" else ""
    yield f"{OPENINGS[report.status]} {report.destination} ({', '.join(filter(None, facts))}){took}"
    if report.status == "up-to-date":
        return
    yield from (f"  {finding.message}" for finding in report.findings if not finding.warning)
    if merge := report.merge:
        moved = f"{count(merge.weights, 'weight')} by {100 * merge.relative_change:.3g}%"
        yield f"  the merge moves {moved}, and {merge.survived:.0%} of that survives rounding"


def show_batch(result: Batch, quiet: bool) -> None:
    rows = [("status", "size", "seconds", "source", "destination")]
    for job in result.jobs:
        figures = "failed", "", ""
        if report := job.report:
            figures = report.status, show_size(report.nbytes), f"{report.seconds:.1f}"
            for finding in report.findings:
                if finding.warning:
                    say(f"warning: {job.source}: {finding.message}", err=True)
        if job.error:
            say(f"error: {job.source}: {job.error['message']}", err=True)
            say(f"  fix: {job.error['fix']}", err=True)
        rows.append((*figures, job.source, job.destination))
    if quiet:
        return
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say("  ".join(map(str.ljust, row, widths)).rstrip())
    say(f"{count(len(result.jobs), 'job')}, {sum(not job.report for job in result.jobs)} failed")


def show_diagnosis(result: Diagnosis, quiet: bool) -> None:
    for problem in result.findings:
        say(f"{problem.code}: {problem.message}")
        say(f"  fix: {problem.fix}")
    for kind, findings in (("note", result.notes), ("not judged", result.skipped)):
        for finding in findings:
            say(f"{kind}: {finding.message}")
    for command in dict.fromkeys(p.command for p in result.findings if p.command):
        repaired = sum(problem.command == command for problem in result.findings)
        say(f"to repair {repaired} of {count(len(result.findings), 'problem')}, run:")
        say(f"  {command}")
    if quiet:
        return
    from normalize_ckpt.engines import ENGINES

    engine = ENGINES[result.target].title
    if result.engine_version:
        engine += f" {result.engine_version} at {Parallel(result.tp, result.pp, result.ep)}"
    verdicts = {0: "serves as it is", 1: "does not serve as it is", 5: "shows nothing wrong"}
    say(f"{result.source} {verdicts[result.exit_code]} on {engine}")
    if result.tp_sizes:
        say(f"  valid TP sizes: {', '.join(map(str, result.tp_sizes))}")
    if result.bytes_per_gpu:
        say(f"  weights on each GPU: {show_size(result.bytes_per_gpu)}")
    if result.command:
        say(f"  {result.command}")


def show_description(result: Description, quiet: bool) -> None:
    shares = (f"{show_size(nbytes)} of {dtype}" for dtype, nbytes in result.dtypes.items())
    rows = {
        "format": result.format,
        "architecture": result.architecture,
        "tensors": f"{result.tensors:,}, with {result.values:,} values",
        "size": f"{show_size(result.nbytes)}: {', '.join(shares)}",
        **result.settings,
    }
    width = max(map(len, rows))
    for name, value in rows.items():
        if value is not None and not quiet:
            say(f"{name:{width}}  {value}")


def show_verification(result: Verification, quiet: bool) -> None:
    for finding in result.findings:
        say(finding.message)
    if not quiet:
        verdict = "is intact" if result.ok else f"has {count(len(result.findings), 'problem')}"
        say(
            f"{result.folder} {verdict} ({count(result.files, 'file')}, {show_size(result.nbytes)})"
        )


def show_comparison(result: Comparison, quiet: bool) -> None:
    def figure(number: float | None) -> str:
        return "no finite number" if number is None else f"{number:.3g}"

    for finding in result.findings:
        say(finding.message)
    for worst in result.differences[:WORST_SHOWN]:
        say(f"{worst.name}: by up to {figure(worst.largest)}, relative {figure(worst.relative)}")
    if quiet and result.ok:
        return
    largest = f"the largest difference is {figure(result.largest)} (--atol {result.atol:g})"
    if logits := result.logits:
        say(f"logits at {count(logits.positions, 'position')}: {largest}")
        say(
            f"KL divergence {logits.kl_divergence:.3g}, top-1 agreement {logits.top1_agreement:.1%}"
        )
    elif result.weights:
        say(f"{len(result.differences)} of {count(result.weights, 'weight')} differ; {largest}")
