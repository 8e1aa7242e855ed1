"""What people read: progress on stderr, and a summary at the end."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from normalize_ckpt import Comparison, NormalizeError, Report, Verification
from normalize_ckpt.findings import count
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
            say("Rank files fit only these flags: vLLM takes another TP size with a mere warning.")
            say("For --quantization or --convert at serve time, use --layout hf.")


def _summary(report: Report) -> Iterator[str]:
    layout = f"rank files for TP {report.tp}" if report.layout == "ranks" else "hf layout"
    facts = (report.architecture, report.dtype, layout, show_size(report.nbytes))
    took = f", in {report.seconds:.1f} s on {report.device}" if report.status == "written" else ""
    yield f"{OPENINGS[report.status]} {report.destination} ({', '.join(filter(None, facts))}){took}"
    if report.status == "up-to-date":
        return
    yield from (f"  {finding.message}" for finding in report.findings if not finding.warning)
    if merge := report.merge:
        moved = f"{count(merge.weights, 'weight')} by {100 * merge.relative_change:.3g}%"
        yield f"  the merge moves {moved}, and {merge.survived:.0%} of that survives rounding"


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
