"""Would a source serve as it is, and if not, what is the way out?"""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from normalize_ckpt.converters import adapters, ranks
from normalize_ckpt.converters.load import whole
from normalize_ckpt.converters.locate import locate
from normalize_ckpt.converters.tokenizer import needs_remote_code
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import Problem
from normalize_ckpt.mappings.engine import OVERLOOKED_BY_TRANSFORMERS, Engine
from normalize_ckpt.model import Model
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.pipeline import target, unmerged
from normalize_ckpt.pipeline.examine import engine_of, examine
from normalize_ckpt.pipeline.fitting import FLAG as PAD
from normalize_ckpt.pipeline.options import Options
from normalize_ckpt.report import Diagnosis, Progress


def check_source(
    source: str, options: Options, sizes: Mapping[str, Any], deep: bool, progress: Progress | None
) -> Diagnosis:
    """`sizes` has tp, pp and ep, if they were given. Rank files have their own for the rest."""
    path, engine, for_vllm = locate(source), engine_of(options), options.target == "vllm"
    if whole(path) != path:
        source = str(path := whole(path))
    own: dict[str, tuple[str, ...]] = {}  # flags for the problems that need other than the usual
    if ranks.count_ranks(path):
        model = ranks.examine_ranks(
            path, sizes.get("tp"), engine if for_vllm else None, options.gpu_arch
        )
        options = replace(options, parallel=Parallel(ranks.count_ranks(path))._replace(**sizes))
        command = target.serve_command(path, target.serve_flags(model, "ranks", options), False)
    elif for_vllm and options.request.base and adapters.is_adapter(path, prefer=True):
        model, flags = unmerged.judge_adapter(source, options, engine)
        own = dict.fromkeys(unmerged.CLEANED, ("--no-merge",))
        command = unmerged.serve_command(model, path, flags)
    else:
        model = examine(source, options, engine).model
        remote = not model.refusals and needs_remote_code(model)
        command = target.serve_command(path, target.serve_flags(model, "hf", options), remote)
    if options.engine_python and model.weights:
        from normalize_ckpt.pipeline.verdict import ask_engine

        ask_engine(model, path, options)
    if deep and model.weights:
        from normalize_ckpt.pipeline.scan import scan_values

        scan_values(model, progress)
    if model.refusals and not model.weights:
        model.doubt("tensors-unjudged", "the tensors can be judged once the files can be read")
    overlooks = engine.overlooks if for_vllm else OVERLOOKED_BY_TRANSFORMERS.__contains__
    problems = [_as_problem(error, path) for error in model.refusals]
    problems += [problem for problem in model.problems if not overlooks(problem.code)]
    flags_for_all = dict.fromkeys(error.flags for error in model.refusals)
    valid, nbytes = _fit(model, options.parallel, engine) if for_vllm else ((), None)
    tp = options.tp if not valid or options.tp in valid or (PAD,) in flags_for_all else 1
    usable = replace(options, parallel=options.parallel._replace(tp=tp))
    words = [*_convert(source, path, usable, engine), *(w for f in flags_for_all for w in f)]
    findings = tuple(
        replace(p, command=shlex.join([*words, *own.get(p.code, ())])) if p.repairable else p
        for p in problems
    )
    told = {problem.code for problem in problems}
    return Diagnosis(
        source=path,
        architecture=model.architecture,
        engine_version=engine.label if for_vllm else None,
        tp=options.tp,
        pp=options.parallel.pp,
        ep=options.parallel.ep,
        findings=findings,
        notes=tuple(f for f in model.findings if f.warning and f.code not in told),
        skipped=tuple(model.doubts),
        tp_sizes=valid,
        bytes_per_gpu=nbytes,
        command=command if for_vllm and not findings else None,
    )


def _as_problem(error: InputError, path: Path) -> Problem:
    subjects = error.subjects or (path.name,)
    return Problem(error.code, error.message, subjects, error.fix, repairable=bool(error.flags))


def _convert(source: str, path: Path, options: Options, engine: Engine) -> list[str]:
    typed = Path(source)
    if not typed.exists():  # a Hub id
        typed = Path(typed.name)
    elif typed.name in ("", ".."):
        typed = typed.resolve()
    name = typed.stem if path.is_file() else typed.name
    words = ["normalize-ckpt", source, str(typed.with_name(f"{name}-normalized"))]
    flags = {
        "--target": options.target if options.target != "vllm" else None,
        "--engine-version": engine.label if options.engine_version else None,
        "--engine-python": options.engine_python,
        "--gpu-arch": options.gpu_arch,
        "--base": options.request.base,
    }
    words += [word for flag, value in flags.items() if value for word in (flag, str(value))]
    return words + options.parallel.as_flags()


def _fit(model: Model, parallel: Parallel, engine: Engine) -> tuple[tuple[int, ...], int | None]:
    if model.format == ranks.FORMAT:
        written = ranks.count_ranks(model.path)
        return (written,), sum(w.nbytes for w in model.weights.values()) // written or None
    try:
        sizes = target.valid_sizes(model, parallel, engine) if model.config else ()
        fits = model.weights and (parallel.tp in sizes or not sizes)
        return sizes, target.bytes_per_gpu(model, parallel) if fits else None
    except InputError:  # it is among the findings
        return (), None
