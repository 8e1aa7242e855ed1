"""What there is to tell about a model. It is output only: code learns its facts elsewhere."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from normalize_ckpt.errors import InputError, Refusals
from normalize_ckpt.findings import Finding, Problem

CONVERT_IT = "convert it"


class Tally(NamedTuple):
    """Sums over the `values` of a weight that were quantized, some of them perhaps twice.

    `weight`, `error` and an adapter's `change` are squares. `along` is the error times the change.
    """

    name: str
    values: float
    weight: float
    error: float
    change: float
    along: float
    clipped: float


@dataclass
class Diagnostics:
    """`convert` reports the `findings`, and stops at `refusals`.

    `check` reports the refusals too, the source's `problems`, and in `skips` what was not judged.
    The `allowable` refusals wait for `allow`, so that every step runs as if there were none.
    It keeps the `allowed` codes for the faults that show only when the values are read.
    """

    findings: list[Finding] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    refusals: Refusals = field(default_factory=Refusals)
    skips: list[Finding] = field(default_factory=list)
    allowable: list[InputError] = field(default_factory=list)
    allowed: list[str] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)

    def note(self, code: str, message: str, subjects: Iterable[str] = ()) -> None:
        self.findings.append(Finding(code, message, tuple(subjects)))

    def warn(self, code: str, message: str, subjects: Iterable[str] = ()) -> None:
        self.findings.append(Finding(code, message, tuple(subjects), warning=True))

    def repair(self, code: str, wrong: str, done: str, subjects: Iterable[str] = ()) -> None:
        """Something that was `wrong` with the source, and what was `done` about it."""
        names = tuple(subjects)
        self.note(code, done, names)
        self.repairable(code, wrong, names)

    def repairable(self, code: str, wrong: str, subjects: Iterable[str] = ()) -> None:
        """Something wrong with the source that any conversion puts right, with nothing to tell."""
        self.problems.append(Problem(code, wrong, tuple(subjects), CONVERT_IT, repairable=True))

    def unrepairable(self, code: str, wrong: str, fix: str, subjects: Iterable[str] = ()) -> None:
        """Something that stays wrong in the output, and yet is no reason to withhold that."""
        names = tuple(subjects)
        self.warn(code, f"{wrong}; {fix}", names)
        self.problems.append(Problem(code, wrong, names, fix))

    def refuse_unless_allowed(
        self, code: str, wrong: str, fix: str, subjects: Iterable[str] = ()
    ) -> None:
        """Something that a conversion can go on with, if the user says so with --allow."""
        fix = f"{fix}; or pass --allow {code} to go on regardless"
        self.allowable.append(InputError(wrong, fix, code, subjects))

    def allow(self, codes: Collection[str]) -> None:
        """Makes each allowable refusal a warning if it has one of these codes, or else final.

        An unrepairable problem that has one of them is left as only its warning.
        """
        self.problems = [p for p in self.problems if p.repairable or p.code not in codes]
        for error in self.allowable:
            if error.code in codes:
                self.warn(error.code, error.message, error.subjects)
            else:
                self.refusals.append(error)
        self.allowable, self.allowed = [], list(codes)

    def skipped(self, code: str, message: str, subjects: Iterable[str] = ()) -> None:
        self.skips.append(Finding(code, message, tuple(subjects), warning=True))

    def has_problem(self, code: str) -> bool:
        """So that one problem is not told twice."""
        return any(problem.code == code for problem in self.problems)

    def extend(self, other: "Diagnostics") -> "Diagnostics":
        for name, entries in vars(other).items():
            getattr(self, name).extend(entries)
        return self

    def withdraw(self, *codes: str) -> None:
        """Takes back the entries that a later step has settled. Final refusals stay."""
        self.findings = [entry for entry in self.findings if entry.code not in codes]
        self.problems = [entry for entry in self.problems if entry.code not in codes]
        self.skips = [entry for entry in self.skips if entry.code not in codes]
        self.allowable = [entry for entry in self.allowable if entry.code not in codes]

    def withdraw_all_but(self, codes: Collection[str]) -> None:
        self.findings = [finding for finding in self.findings if finding.code in codes]
        self.problems, self.skips = [], []

    def withdraw_repairs(self, refusal: InputError) -> None:
        """No problem is repairable, since a conversion would end in this refusal."""
        fix = f"converting is refused: {refusal.message}; {refusal.fix}"
        self.problems = [
            replace(problem, fix=fix, repairable=False) if problem.repairable else problem
            for problem in self.problems
        ]
