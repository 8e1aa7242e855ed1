"""Turn any LLM checkpoint into one that an inference engine loads.

The names in `__all__` are the whole public interface. The functions import what they need when
they are called, which keeps `--help` and `verify` quick.
"""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from normalize_ckpt.errors import (
    EnvironmentFailure,
    InputError,
    NormalizeError,
    UsageError,
    os_failures,
)
from normalize_ckpt.findings import Finding
from normalize_ckpt.report import (
    Comparison,
    Difference,
    Logits,
    Merge,
    Progress,
    Report,
    Verification,
)
from normalize_ckpt.version import __version__

__all__ = [
    "Comparison",
    "Difference",
    "EnvironmentFailure",
    "Finding",
    "InputError",
    "Logits",
    "Merge",
    "NormalizeError",
    "Report",
    "UsageError",
    "Verification",
    "__version__",
    "convert",
    "diff",
    "verify",
]

_Path = str | PathLike[str]


def convert(
    src: _Path,
    dst: _Path,
    *,
    target: str = "vllm",
    engine_version: str | None = None,
    tp: int = 1,
    layout: str | None = None,
    base: _Path | None = None,
    lora: _Path | Sequence[_Path | tuple[_Path, float]] = (),
    already_merged: bool = False,
    residual_base: bool = False,
    dtype: str = "auto",
    dequantize: bool = False,
    drop: str | Sequence[str] = (),
    device: str = "auto",
    threads: int | None = None,
    max_memory: int | str | None = None,
    max_shard_size: int | str | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Convert the checkpoint `src` into the folder `dst`. The keywords are the command's flags.

    `progress` is called from this thread with the bytes done and the bytes in all.
    Raises a `NormalizeError`, and then leaves `dst` as it was.
    """
    given = dict(locals())
    from normalize_ckpt.pipeline.options import check_options, path_text
    from normalize_ckpt.pipeline.run import run_job

    source, folder = path_text("source", src), path_text("destination", dst)
    with os_failures(folder):
        return run_job(source, folder, check_options(given), progress)


def verify(folder: _Path, *, progress: Progress | None = None) -> Verification:
    """Hash every file of `folder` against its SHA256SUMS."""
    from normalize_ckpt.pipeline.verify import verify_folder

    with os_failures(folder):
        return verify_folder(Path(folder).expanduser(), None, progress)


def diff(
    a: _Path,
    b: _Path,
    *,
    atol: float = 0.0,
    base: _Path | None = None,
    logits: bool = False,
    max_memory: int | str | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare two checkpoints weight by weight, or by their `logits` in transformers."""
    from normalize_ckpt.extras import require_extra
    from normalize_ckpt.pipeline.compare import compare_weights, load_side
    from normalize_ckpt.pipeline.options import check_size, check_tolerance, path_text

    atol, limit = check_tolerance(atol), check_size("max-memory", max_memory)
    base_text = None if base is None else path_text("base", base)
    with os_failures(a):
        first, second = (load_side(path_text("checkpoint", side), base_text) for side in (a, b))
        if not logits:
            return compare_weights(first, second, atol, progress)
        require_extra("peft", "--logits")
        from normalize_ckpt.pipeline.logits import compare_logits

        return compare_logits(first, second, atol, limit)
