"""Turn any LLM checkpoint into one that an inference engine loads.

The names in `__all__` are the whole public interface. The functions import what they need when
they are called, which keeps `--help` and `verify` quick.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike

from normalize_ckpt.buckets.snapshot import snapshot
from normalize_ckpt.errors import (
    EnvironmentFailure,
    InputError,
    NormalizeError,
    UsageError,
    os_failures,
)
from normalize_ckpt.findings import Finding, Problem
from normalize_ckpt.paths import expanded
from normalize_ckpt.report import (
    Batch,
    Comparison,
    Description,
    Diagnosis,
    Difference,
    Evaluation,
    Logits,
    Merge,
    Outcome,
    Progress,
    Report,
    Rounding,
    Score,
    Served,
    Verification,
)
from normalize_ckpt.typed import typed
from normalize_ckpt.version import __version__

__all__ = [
    "Batch",
    "Comparison",
    "Description",
    "Diagnosis",
    "Difference",
    "EnvironmentFailure",
    "Evaluation",
    "Finding",
    "InputError",
    "Logits",
    "Merge",
    "NormalizeError",
    "Outcome",
    "Problem",
    "Report",
    "Rounding",
    "Score",
    "Served",
    "UsageError",
    "Verification",
    "__version__",
    "batch",
    "check",
    "convert",
    "diff",
    "evaluate",
    "inspect",
    "verify",
]

_Path = str | PathLike[str]


@typed
def convert(
    src: _Path,
    dst: _Path,
    *,
    target: str = "vllm",
    engine_version: str | None = None,
    engine_python: _Path | None = None,
    gpu_arch: str | None = None,
    tp: int = 1,
    pp: int = 1,
    ep: bool = False,
    layout: str | None = None,
    base: _Path | None = None,
    source_engine: str | None = None,
    lora: _Path | Sequence[_Path | tuple[_Path, float]] | Mapping[_Path, float] = (),
    no_merge: bool = False,
    already_merged: bool = False,
    residual_base: bool = False,
    qlora: bool = False,
    dtype: str = "auto",
    dequantize: bool = False,
    quantize: str | None = None,
    keep_precision: str | Sequence[str] = (),
    text_only: bool = False,
    drop: str | Sequence[str] = (),
    rename: str | Sequence[str | tuple[str, str]] | Mapping[str, str] = (),
    set: str | Sequence[str | tuple[str, object]] | Mapping[str, object] = (),
    chat_template: _Path | None = None,
    copy: str | Sequence[str] = (),
    allow: str | Sequence[str] = (),
    pad_vocab: int | None = None,
    pad_for_tp: bool = False,
    device: str = "auto",
    threads: int | None = None,
    max_memory: float | str | None = None,
    max_shard_size: float | str | None = None,
    link: bool = False,
    ray: str | None = None,
    verify_source: bool = False,
    no_verify_source: bool = False,
    eval: bool = False,
    text: _Path | None = None,
    max_bits_per_byte: float | None = None,
    max_kl: float | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Report:
    """Convert the checkpoint `src` into the folder `dst`. The keywords are the command's flags.

    `progress` is called from this thread with the bytes done and the bytes in all.
    Raises a `NormalizeError`, and then leaves `dst` as it was, or in a bucket without a config.
    """
    given = dict(locals())
    from normalize_ckpt.commands.arguments import check_options
    from normalize_ckpt.commands.convert import run_job
    from normalize_ckpt.converters.locate import path_text, visiting_hub

    source, folder = path_text("source", src), path_text("destination", dst)
    with visiting_hub() as hub, os_failures(folder):
        return hub.named(run_job(source, folder, check_options(given), progress))


@typed
def batch(
    jobs: _Path,
    *,
    ray: str | None = None,
    dry_run: bool = False,
    force: bool = False,
    progress: Progress | None = None,
) -> Batch:
    """Run the conversions that the TOML file `jobs` lists. `dry_run` and `force` apply to all.

    A job's failure is in the result; only a faulty file, or a cluster out of reach, raises.
    """
    from normalize_ckpt.commands.arguments import check_address
    from normalize_ckpt.commands.batch import run_batch
    from normalize_ckpt.commands.jobs_file import read_jobs
    from normalize_ckpt.converters.locate import path_text, visiting_hub

    given = {"ray": check_address(ray), "dry_run": dry_run, "force": force}
    overrides = {keyword: value for keyword, value in given.items() if value}
    with visiting_hub() as hub, os_failures(path := expanded(path_text("jobs file", jobs))):
        entries = read_jobs(path, convert, overrides)
        return hub.named(run_batch(entries, ray, progress))


@typed
def check(
    src: _Path,
    *,
    target: str = "vllm",
    engine_version: str | None = None,
    engine_python: _Path | None = None,
    gpu_arch: str | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: bool | None = None,
    base: _Path | None = None,
    source_engine: str | None = None,
    deep: bool = False,
    allow: str | Sequence[str] = (),
    allow_unjudged: bool = False,
    progress: Progress | None = None,
) -> Diagnosis:
    """Say whether `src` would serve as it is. An adapter with a `base` is judged as a served LoRA.

    What is wrong with the checkpoint is in the result; only a path that does not exist raises.
    """
    from normalize_ckpt.commands.arguments import check_options
    from normalize_ckpt.commands.check import check_source
    from normalize_ckpt.converters.locate import path_text, visiting_hub

    given = {"target": target, "engine_version": engine_version, "base": base, "allow": allow}
    given |= {"engine_python": engine_python, "gpu_arch": gpu_arch, "source_engine": source_engine}
    sizes = {name: n for name, n in {"tp": tp, "pp": pp, "ep": ep}.items() if n is not None}
    options = check_options((convert.__kwdefaults__ or {}) | given | sizes)
    with visiting_hub(whole=deep) as hub, os_failures(source := path_text("source", src)):
        result = hub.named(check_source(source, options, sizes, deep, progress))
    return replace(result, allow_unjudged=bool(allow_unjudged))


@typed
def evaluate(
    src: _Path,
    *,
    text: _Path | None = None,
    max_bits_per_byte: float | None = None,
    server: str | None = None,
    atol: float | None = None,
    base: _Path | None = None,
    lora: _Path | Sequence[_Path | tuple[_Path, float]] = (),
    already_merged: bool = False,
    residual_base: bool = False,
    source_engine: str | None = None,
    device: str = "auto",
    max_memory: float | str | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Run `src` on a short text, or on the file `text`, and say how well it predicts it.

    With `server`, also compare it with what is served at that URL.
    """
    given = (convert.__kwdefaults__ or {}) | locals() | {"eval": True}
    from normalize_ckpt.commands.arguments import check_options
    from normalize_ckpt.converters.locate import path_text, visiting_hub
    from normalize_ckpt.extras import require_extra

    source, options = path_text("source", src), check_options(given)
    require_extra("eval", "eval")
    from normalize_ckpt.commands.evaluate import evaluate_source

    with visiting_hub(whole=True) as hub, os_failures(source):
        return hub.named(evaluate_source(source, options, progress))


@typed
def inspect(src: _Path, *, tensors: bool = False) -> Description:
    """Say what `src` is: its format, architecture, dtypes and sizes. `tensors` lists each too."""
    from normalize_ckpt.commands.inspect import describe
    from normalize_ckpt.converters.locate import path_text, visiting_hub

    with visiting_hub() as hub, os_failures(source := path_text("source", src)):
        return hub.named(describe(source, tensors))


@typed
def verify(folder: _Path, *, progress: Progress | None = None) -> Verification:
    """Hash every file of `folder` against its SHA256SUMS, or a cached snapshot's blob names."""
    from normalize_ckpt.commands.verify import verify_folder
    from normalize_ckpt.converters.locate import locate, path_text

    with snapshot(), os_failures(text := path_text("folder", folder)):
        return verify_folder(locate(text), None, progress)


@typed
def diff(
    a: _Path,
    b: _Path,
    *,
    atol: float = 0.0,
    base: _Path | None = None,
    source_engine: str | None = None,
    logits: bool = False,
    max_kl: float | None = None,
    device: str = "auto",
    max_memory: float | str | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Compare two checkpoints weight by weight, or by their `logits` in transformers."""
    from normalize_ckpt.commands import arguments
    from normalize_ckpt.commands.diff import compare_weights, load_side
    from normalize_ckpt.converters.locate import path_text, visiting_hub
    from normalize_ckpt.extras import require_extra

    atol, limit = arguments.check_tolerance(atol), arguments.check_size("max-memory", max_memory)
    max_kl = arguments.check_limit("max-kl", max_kl, "--logits", logits)
    device = arguments.check_device(device)
    base_text = None if base is None else path_text("base", base)
    saved_by = arguments.check_source_engine(source_engine)
    with visiting_hub(whole=True) as hub, os_failures(a):
        first, second = (load_side(path_text("checkpoint", s), base_text, saved_by) for s in (a, b))
        if not logits:
            return hub.named(compare_weights(first.model, second.model, atol, progress))
        require_extra("eval", "--logits")
        from normalize_ckpt.commands.logits import compare_logits
        from normalize_ckpt.evaluation.network import Machine

        machine = Machine(device, limit, progress)
        return hub.named(compare_logits(first, second, atol, max_kl, machine))
