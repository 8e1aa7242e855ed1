"""What the API returns. `to_dict` gives what `--json` prints."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from normalize_ckpt.findings import Finding

Progress = Callable[[int, int], None]  # bytes done, bytes in all


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


@dataclass(frozen=True)
class Result:
    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **_plain(asdict(self))}

    @property
    def ok(self) -> bool:
        return True


@dataclass(frozen=True)
class Merge:
    """Estimated from a fixed sample of rows.

    `relative_change` is the length of the change over that of the base weights. `survived` is one
    less the relative error that rounding leaves in the change.
    """

    weights: int
    relative_change: float
    survived: float


@dataclass(frozen=True)
class Report(Result):
    """Of `convert`. `nbytes` counts the weights; `command` serves the result."""

    status: Literal["written", "up-to-date", "planned"]
    destination: Path
    architecture: str | None
    layout: str
    tp: int
    dtype: str | None
    device: str
    nbytes: int
    files: tuple[str, ...]
    findings: tuple[Finding, ...]
    merge: Merge | None
    command: str | None
    seconds: float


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

    @property
    def ok(self) -> bool:
        return not self.findings and self.largest is not None and self.largest <= self.atol
