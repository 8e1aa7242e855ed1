"""What people read: the verdict, what changed, the warnings, and last the command to copy.

`detail` is -1 under --quiet, and 1 under --verbose.
"""

import os
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import click

from normalize_ckpt import Batch, Comparison, Description, Diagnosis, Report, Verification
from normalize_ckpt.codes import KINDS, codes
from normalize_ckpt.commands.explain import Explanation, explain
from normalize_ckpt.diagnostics import CONVERT_IT
from normalize_ckpt.findings import Finding, as_planned, count
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.report import Evaluation, Progress
from normalize_ckpt.sizes import show_size

LINE_SECONDS = 10
WORST_SHOWN = 10
OPENINGS = {"written": "wrote", "planned": "would write", "up-to-date": "already up to date:"}
VERDICT_COLOURS = {0: "green", 1: "red", 5: "yellow"}


def say(lead: str, colour: str = "", rest: str = "", err: bool = False) -> None:
    """Only `lead` has the colour, which click leaves out anywhere but on a terminal."""
    # Names come from files, so they must not be able to steer the terminal.
    lead, rest = (
        "".join(c if c.isprintable() else ascii(c)[1:-1] for c in s) for s in (lead, rest)
    )
    if colour and not os.environ.get("NO_COLOR"):
        lead = click.style(lead, colour, bold=True)
    click.echo(lead + rest, err=err)


def _entry(kind: str, message: str, code: str | None, err: bool = False) -> None:
    colour = "red" if kind in ("error", "problem") else "yellow"
    say(f"{kind}:", colour, f" {message}" + f" [{code}]" * bool(code), err)


def _table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        say(indent + "  ".join(map(str.ljust, row, widths)).rstrip())


def _command(purpose: str, command: str) -> None:
    say(f"{purpose}:")
    say(f"  {command}", "cyan")


def _chat_hint(flags: str | None) -> None:
    if flags:
        _command("to get its reasoning or tool calls as fields of a chat response, add", flags)


@contextmanager
def progress(quiet: bool) -> Iterator[Progress | None]:
    """A bar on a terminal; elsewhere a line now and then, so none for a short job."""
    bar: Any = None
    last = time.monotonic()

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


def show_error(error: Mapping[str, Any], about: str = "") -> None:
    _entry("error", about + error["message"], error["code"], err=True)
    if error["fix"]:
        say("  fix:", "cyan", f" {error['fix']}", err=True)


def show_report(report: Report, detail: int) -> None:
    if detail >= 0:
        _summary(report, detail)
    _warnings(report)
    if report.command and detail >= 0:
        purpose = "then serve it with" if report.status == "planned" else "serve it with"
        exact = " (rank files load correctly only with these flags)" * (report.layout == "ranks")
        _command(purpose + exact, report.command)
        _chat_hint(report.chat_flags)


def _summary(report: Report, detail: int) -> None:
    parallel = Parallel(report.tp, report.pp, report.ep)
    layouts = {"ranks": f"rank files for {parallel}", "hf": "hf layout", "adapter": "LoRA adapter"}
    facts = (report.architecture, report.dtype, layouts[report.layout], show_size(report.nbytes))
    took = f" in {report.seconds:.1f} s on {report.device}" * (report.status == "written")
    rest = f" ({', '.join(filter(None, facts))}){took}"
    say(f"{OPENINGS[report.status]} {report.destination}", "green", rest)
    for change in _changes(report, detail) if report.status != "up-to-date" else ():
        say(f"  {as_planned(change) if report.status == 'planned' else change}")
    if report.evaluation:
        say(f"  passed --eval: {_headline(report.evaluation)}")
        _figures(report.evaluation, detail)
    if detail > 0:
        say("  time: " + ", ".join(f"{stage} {s:.2f} s" for stage, s in report.stages.items()))


def _changes(report: Report, detail: int) -> Iterator[str]:
    changes = [finding for finding in report.findings if not finding.warning]
    routine = [finding for finding in changes if detail < 1 and codes()[finding.code].routine]
    for finding in changes:
        if finding not in routine:
            yield finding.message + f" [{finding.code}]" * (detail > 0)
    if merge := report.merge:
        moved = f"{count(merge.weights, 'weight')} by {100 * merge.relative_change:.3g}%"
        yield f"the merge changes {moved}; {merge.survived:.0%} of that change survives rounding"
    if rounding := report.rounding:
        yield f"the largest relative error is {rounding.relative_error:.1%}, in {rounding.worst}"
        if rounding.kept is not None:
            yield (
                f"rounding keeps {rounding.kept:.0%} of the adapter's change, adds noise of "
                f"{rounding.noise:g} times its size, and clips {rounding.clipped:.2%} of the values"
            )
    if routine:
        yield f"made {count(len(routine), 'routine repair')}, which -v lists"


def _warnings(report: Report, about: str = "") -> None:
    for note in report.evaluation.notes if report.evaluation else ():
        _entry("warning", about + note.message, note.code, err=True)
    for finding in (finding for finding in report.findings if finding.warning):
        message = as_planned(finding.message) if report.status == "planned" else finding.message
        _entry("warning", about + message, finding.code, err=True)


def show_batch(result: Batch, detail: int) -> None:
    rows = [("status", "size", "seconds", "source", "destination")]
    for job in result.jobs:
        figures = "failed", "", ""
        if report := job.report:
            figures = report.status, show_size(report.nbytes), f"{report.seconds:.1f}"
        rows.append((*figures, job.source, job.destination))
    if detail >= 0:
        failed = sum(not job.report for job in result.jobs)
        say(f"{count(len(result.jobs), 'job')}, {failed} failed", VERDICT_COLOURS[result.exit_code])
        _table(rows)
    for job in result.jobs:
        if job.report and detail > 0:
            _summary(job.report, detail)
        if job.report:
            _warnings(job.report, f"{job.source}: ")
        if job.error:
            show_error(job.error, f"{job.source}: ")


def show_diagnosis(result: Diagnosis, detail: int) -> None:
    if detail >= 0:
        _verdict(result)
    for problem in result.findings:
        _entry("problem", problem.message, problem.code)
        if problem.fix != CONVERT_IT:
            say("  fix:", "cyan", f" {problem.fix}")
    _entries("warning", result.notes)
    _entries("not judged", result.skipped)
    told = [p.code for p in result.findings] + [f.code for f in result.notes + result.skipped]
    for code in dict.fromkeys(told) if detail > 0 else ():
        show_explanation(explain(code), detail)
    if told and not detail:
        say(f"for a cause and a remedy, run `normalize-ckpt explain {told[0]}`")
    for command in dict.fromkeys(p.command for p in result.findings if p.command):
        total, repaired = len(result.findings), sum(p.command == command for p in result.findings)
        which = f"{repaired} of the {total} problems" if repaired < total else "it"
        _command(f"to repair {which}, run", command)
    if result.command and detail >= 0:
        _command("serve it with", result.command)
        _chat_hint(result.chat_flags)


def _verdict(result: Diagnosis) -> None:
    from normalize_ckpt.engines import ENGINES

    engine = ENGINES[result.target].title
    if result.engine_version:
        engine += f" {result.engine_version} at {Parallel(result.tp, result.pp, result.ep)}"
    verdict, rest = "serves as it is", ""
    if result.findings:
        verdict, rest = "does not serve as it is", f": {count(len(result.findings), 'problem')}"
    elif result.skipped:
        verdict, rest = "shows no problem", ", but not everything could be judged"
    say(f"{result.source} {verdict}", VERDICT_COLOURS[result.exit_code], f" on {engine}{rest}")
    if result.tp_sizes:
        say(f"  valid TP sizes: {', '.join(map(str, result.tp_sizes))}")
    if result.bytes_per_gpu:
        say(f"  weights on each GPU: {show_size(result.bytes_per_gpu)}")


def _entries(kind: str, findings: Iterable[Finding]) -> None:
    for finding in findings:
        _entry(kind, finding.message, finding.code)


def show_evaluation(result: Evaluation, detail: int) -> None:
    if detail >= 0:
        verdict = {0: "passes", 1: "fails", 5: "cannot be evaluated"}[result.exit_code]
        if result.ok and result.max_bits_per_byte is None and not result.served:
            verdict = "has no limit to meet"
        rest = f": {_headline(result)}" if result.parts else ""
        say(f"{result.source} {verdict}", VERDICT_COLOURS[result.exit_code], rest)
        _figures(result, detail + 1)
    _entries("problem", result.findings)
    _entries("warning", result.notes)
    _entries("not judged", result.skipped)


def _headline(result: Evaluation) -> str:
    bits, limit = _figure(result.bits_per_byte), result.max_bits_per_byte
    rest = "" if limit is None else f" (the limit is {limit:g})"
    return f"{bits} bits per byte on the {next(iter(result.parts))}{rest}"


def _figures(result: Evaluation, detail: int) -> None:
    scores = result.parts | ({"server": result.served} if result.served else {})
    rows = [
        (name, _figure(s.bits_per_byte), _figure(s.perplexity, 5), f"{s.tokens:,}")
        for name, s in scores.items()
    ]
    if rows and detail > 0:
        _table([("", "bits per byte", "perplexity", "tokens"), *rows], "  ")
    if result.stop_probability is not None:
        say(f"  after the chat's answer, it stops with probability {result.stop_probability:.2g}")
    if result.kl_divergence is not None:
        say(f"  the KL divergence from the source is {result.kl_divergence:.3g}")
    if (served := result.served) and served.difference is not None:
        say(f"  the log-probabilities of {served.model} are {served.difference:.3g} off on average")


def _figure(number: float | None, digits: int = 3) -> str:
    return "not finite" if number is None else f"{number:.{digits}g}"


def show_explanation(result: Explanation, detail: int) -> None:
    say(result.code, "cyan")
    parts = {"cause": result.cause, "engine": result.engine, "remedy": result.remedy}
    for title, text in (
        parts | {"reported": " Or: ".join(map(KINDS.__getitem__, result.kinds))}
    ).items():
        for number, line in enumerate(textwrap.wrap(text, 86, break_on_hyphens=False)):
            say(f"  {'' if number else title + ':':10}{line}")


def show_description(result: Description, detail: int) -> None:
    shares = (f"{show_size(nbytes)} of {dtype}" for dtype, nbytes in result.dtypes.items())
    facts = {
        "format": result.format,
        "architecture": result.architecture,
        "tensors": f"{result.tensors:,}, with {result.values:,} values",
        "size": f"{show_size(result.nbytes)}: {', '.join(shares)}",
        **result.settings,
    }
    if detail >= 0:
        _table([(name, str(value)) for name, value in facts.items() if value is not None])
    _table([(t["name"], t["dtype"], str(list(t["shape"]))) for t in result.tensor_list], "  ")


def show_verification(result: Verification, detail: int) -> None:
    if detail >= 0:
        verdict = "is intact" if result.ok else f"has {count(len(result.findings), 'problem')}"
        hashed = f" ({count(result.files, 'file')}, {show_size(result.nbytes)})"
        say(f"{result.folder} {verdict}", VERDICT_COLOURS[result.exit_code], hashed)
    _entries("problem", result.findings)


def show_comparison(result: Comparison, detail: int) -> None:
    if result.ok and detail < 0:
        return
    verdict, colour = "match" if result.ok else "mismatch", VERDICT_COLOURS[result.exit_code]
    largest = f"the largest difference is {_figure(result.largest)}"
    largest += f" (--atol {result.atol:g})" * (result.max_kl is None or result.atol > 0)
    if logits := result.logits:
        agreement = f"top-1 agreement {logits.top1_agreement:.1%}"
        say(verdict, colour, f": in the logits at {count(logits.positions, 'position')}, {largest}")
        say(f"  KL divergence {logits.kl_divergence:.3g}, {agreement}")
    else:
        differing = f": {len(result.differences)} of {count(result.weights, 'weight')} differ, and "
        say(verdict, colour, (differing + largest) * bool(result.weights))
    worst = result.differences if detail > 0 else result.differences[:WORST_SHOWN]
    rows = [(d.name, f"max {_figure(d.largest)}", f"relative {_figure(d.relative)}") for d in worst]
    _table(rows, "  ")
    if more := len(result.differences) - len(worst):
        say(f"  and {more} more, which -v lists")
    _entries("problem", result.findings)
