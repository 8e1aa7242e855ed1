"""What the API returns. `to_dict` gives what `--json` prints."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

from normalize_ckpt.errors import NormalizeError
from normalize_ckpt.findings import Finding, Problem

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value) if each.repr}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def error_fields(error: NormalizeError) -> dict[str, Any]:
    told = {"type": type(error).__name__, "message": error.message, "fix": error.fix}
    return told | {"exit_code": error.exit_code, "code": error.code or None}


@dataclass(frozen=True)
class Result:
    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **_plain(self)}

    @property
    def ok(self) -> bool:
        return True

    @property
    def exit_code(self) -> int:
        return 0 if self.ok else 1


@dataclass(frozen=True)
class Merge:
    """Estimated from a fixed sample of rows.

    `relative_change` is the length of the change over that of the base weights. `survived` is one
    less the relative error that rounding leaves in the change. In weights that are quantized, it is
    the share of the change that they have on average.
    """

    weights: int
    relative_change: float
    survived: float


@dataclass(frozen=True)
class Rounding:
    """Of the weights that this run quantized. `worst` has the largest `relative_error`, in L2.

    For a scheme, that is estimated from a sixteenth of the values.
    Under --quantize keep, the codes moved by `kept` times the adapter's change, and by `noise`
    times its length in other directions. `clipped` is the share of values beyond their scales.
    """

    worst: str
    relative_error: float
    kept: float | None = None
    noise: float | None = None
    clipped: float | None = None


@dataclass(frozen=True)
class Score:
    """Of one text. `tokens` counts those that were predicted. What is not finite is None."""

    bits_per_byte: float | None
    perplexity: float | None
    tokens: int


@dataclass(frozen=True)
class Served(Score):
    """A server's score. `difference` is the mean absolute one between its log-probabilities and
    ours, or None if they cannot be paired.
    """

    model: str
    difference: float | None


@dataclass(frozen=True)
class Evaluation(Result):
    """Of `evaluate`. The first figures are those of the part that the limit applies to.

    `findings` are faults, `notes` are not, and `skipped` says why nothing was scored.
    """

    source: Path
    architecture: str | None
    bits_per_byte: float | None = None
    perplexity: float | None = None
    tokens: int = 0
    max_bits_per_byte: float | None = None
    parts: dict[str, Score] = field(default_factory=dict)
    stop_probability: float | None = None
    kl_divergence: float | None = None
    served: Served | None = None
    findings: tuple[Finding, ...] = ()
    notes: tuple[Finding, ...] = ()
    skipped: tuple[Finding, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.findings and not self.skipped

    @property
    def exit_code(self) -> int:
        return 1 if self.findings else 5 if self.skipped else 0


@dataclass(frozen=True)
class Report(Result):
    """Of `convert`. `nbytes` counts the weights; `command` serves the result.

    With `chat_flags` added to it, the server parses reasoning and tool calls.
    """

    status: Literal["written", "up-to-date", "planned"]
    destination: Path
    architecture: str | None
    layout: str
    tp: int
    pp: int
    ep: bool
    dtype: str | None
    device: str
    nbytes: int
    files: tuple[str, ...]
    findings: tuple[Finding, ...]
    merge: Merge | None
    command: str | None
    seconds: float
    stages: dict[str, float] = field(default_factory=dict, repr=False, compare=False)  # for -v
    evaluation: Evaluation | None = None
    chat_flags: str | None = None
    rounding: Rounding | None = None


@dataclass(frozen=True)
class Outcome:
    """One job of a batch. It has a `report`, or else an `error` as `--json` prints one."""

    source: str
    destination: str
    report: Report | None
    error: dict[str, Any] | None


@dataclass(frozen=True)
class Batch(Result):
    """Of `batch`, in the order of the file."""

    jobs: tuple[Outcome, ...]

    @property
    def ok(self) -> bool:
        return not any(job.error for job in self.jobs)


@dataclass(frozen=True)
class Diagnosis(Result):
    """Of `check`. `notes` are no faults; `skipped` is what could not be judged.

    `command` serves the source, if nothing was found, and `chat_flags` are as in a `Report`.
    """

    source: Path
    architecture: str | None
    target: str
    engine_version: str | None
    tp: int
    pp: int
    ep: bool
    findings: tuple[Problem, ...]
    notes: tuple[Finding, ...]
    skipped: tuple[Finding, ...]
    tp_sizes: tuple[int, ...]
    bytes_per_gpu: int | None
    command: str | None
    allow_unjudged: bool = False
    chat_flags: str | None = None

    @property
    def ok(self) -> bool:
        return not self.findings and (self.allow_unjudged or not self.skipped)

    @property
    def exit_code(self) -> int:
        return 1 if self.findings else 0 if self.ok else 5


@dataclass(frozen=True)
class Description(Result):
    """Of `inspect`. `dtypes` has the bytes of each type; `settings` are in the source's words."""

    source: Path
    format: str
    architecture: str | None
    tensors: int
    values: int
    nbytes: int
    dtypes: dict[str, int]
    settings: dict[str, str | int | float]
    tensor_list: tuple[dict[str, Any], ...] = ()  # on request: each one's name, dtype and shape


@dataclass(frozen=True)
class Verification(Result):
    """Of `verify`. `files` and `nbytes` count what was hashed."""

    folder: Path
    files: int
    nbytes: int
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        return not self.findings


@dataclass(frozen=True)
class Difference:
    """`relative` is the length of the differences over that of the first side's weight.

    A figure is None where it is not a finite number, as when only one side has a NaN.
    """

    name: str
    largest: float | None
    relative: float | None


@dataclass(frozen=True)
class Logits:
    """`kl_divergence` is of the second side from the first, in nats, averaged over positions."""

    positions: int
    kl_divergence: float
    top1_agreement: float


@dataclass(frozen=True)
class Comparison(Result):
    """Of `diff`. `differences` are the weights beyond `atol`, the worst first."""

    atol: float
    largest: float | None
    weights: int
    differences: tuple[Difference, ...]
    findings: tuple[Finding, ...]
    logits: Logits | None
    max_kl: float | None = None

    @property
    def ok(self) -> bool:
        """Beside `max_kl`, an `atol` of 0 is no limit."""
        if self.findings or self.largest is None:
            return False
        return self.largest <= self.atol or (self.max_kl is not None and not self.atol)
