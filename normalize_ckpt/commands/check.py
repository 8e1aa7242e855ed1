"""Would a source serve as it is, and if not, what is the way out?"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.converters import adapters
from normalize_ckpt.converters.hf.weight_files import whole
from normalize_ckpt.converters.locate import locate
from normalize_ckpt.converters.readers import RANKS
from normalize_ckpt.converters.repairs.tokenizer import needs_remote_code
from normalize_ckpt.engines import engine_for, sharding
from normalize_ckpt.engines.base import Engine
from normalize_ckpt.engines.globbing import judge_path
from normalize_ckpt.engines.streaming import no_rank_streaming, shell_command, streams_as_it_is
from normalize_ckpt.engines.vllm import lora
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import Problem
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.pipeline.examine import examine
from normalize_ckpt.pipeline.fit_tp import FLAG as PAD
from normalize_ckpt.report import Diagnosis, Progress

Fit = tuple[tuple[int, ...], int | None]  # the TP sizes that would do, and the bytes on a GPU


def check_source(
    source: str, options: Options, sizes: Mapping[str, Any], deep: bool, progress: Progress | None
) -> Diagnosis:
    """`sizes` has tp, pp and ep, if they were given. Rank files have their own for the rest."""
    path, engine = locate(source), engine_for(options)
    if whole(path) != path:
        source = str(path := whole(path))
    own: dict[str, tuple[str, ...]] = {}  # flags for the problems that need other than the usual
    fit = None
    if RANKS.detect(path):
        model, options, fit = _check_ranks(source, path, options, sizes, engine)
        command = _command(model, path, "ranks", options, engine)
    elif engine.lora and options.request.base and adapters.is_adapter(path, prefer=True):
        model, command = lora.judge_adapter(source, path, options, engine)
        own = {p.code: ("--no-merge",) for p in model.log.problems if p.code != lora.NEEDS_MERGE}
    else:
        model = examine(source, options, engine)
        command = _command(model, path, "hf", options, engine)
    if options.engine_python and model.weights and not fit:
        from normalize_ckpt.engines.vllm.verdict import ask_engine

        ask_engine(model, path, options)
    if deep and model.weights:
        from normalize_ckpt.commands.source_checks import check_now
        from normalize_ckpt.compute.scan import scan_values

        check_now(model, progress)
        scan_values(model, progress)
    model.log.allow(options.allow)
    if model.log.refusals and not model.weights:
        model.log.skipped("tensors-unjudged", "no tensor is judged while a file is unreadable")
    problems = [_as_problem(error, path) for error in model.log.refusals]
    problems += [problem for problem in model.log.problems if not engine.overlooks(problem.code)]
    flags_for_all = dict.fromkeys(error.flags for error in model.log.refusals)
    valid, nbytes = (fit or _fit(model, options.parallel, engine)) if engine.launch else ((), None)
    indivisible = any(error.code == "tp-indivisible" for error in model.log.refusals)
    tp = 1 if indivisible and (PAD,) not in flags_for_all else options.tp
    usable = replace(options, parallel=options.parallel._replace(tp=tp))
    words = [*_convert(source, path, usable, engine), *(w for f in flags_for_all for w in f)]
    findings = tuple(
        replace(p, command=shlex.join([*words, *own.get(p.code, ())])) if p.repairable else p
        for p in problems
    )
    streams = not findings and streams_as_it_is(model)
    if fit:
        streams = not no_rank_streaming(engine, path, len([*path.glob("*")]))
    told = {problem.code for problem in problems}
    return Diagnosis(
        source=path,
        architecture=model.architecture,
        target=options.target,
        engine_version=engine.label if engine.launch else None,
        tp=options.tp,
        pp=options.parallel.pp,
        ep=options.parallel.ep,
        findings=findings,
        notes=tuple(f for f in model.log.findings if f.warning and f.code not in told),
        skipped=tuple(model.log.skips),
        tp_sizes=valid,
        bytes_per_gpu=nbytes,
        command=None if findings else shell_command(engine, command, streams, {}),
        chat_flags=None if findings else engine.chat_flags(model),
    )


def _command(model: Model, path: Path, layout: str, options: Options, engine: Engine) -> list[str]:
    if engine.launch and path.is_dir():
        judge_path(path, model.log, layout)
    remote_code = not model.log.refusals and needs_remote_code(model)
    return engine.serve_command(path, engine.serve_flags(model, layout, options), remote_code)


def _check_ranks(
    source: str, path: Path, options: Options, sizes: Mapping[str, Any], engine: Engine
) -> tuple[Model, Options, Fit]:
    """The options come back with the files' own sizes, where none were given."""
    from normalize_ckpt.engines import rank_check
    from normalize_ckpt.engines.vllm import verdict

    judged = rank_check.judge_ranks(path, options, sizes, engine)
    model, own = judged.model, judged.parallel
    if engine.launch:
        options = replace(options, parallel=own._replace(**sizes))
    if options.engine_python and options.parallel == own and not model.log.refusals:
        verdict.ask_about_ranks(judged, options)
    # Converting repairs nothing unless the weights can be read back.
    repairable = any(problem.repairable for problem in model.log.problems)
    if repairable and (refusals := examine(source, options, engine).log.refusals):
        model.log.withdraw_repairs(refusals[0])
    return model, options, ((own.tp,), judged.files.most_bytes() if judged.files else None)


def _as_problem(error: InputError, path: Path) -> Problem:
    subjects = error.subjects or (path.name,)
    return Problem(error.code, error.message, subjects, error.fix, repairable=bool(error.flags))


def _convert(source: str, path: Path, options: Options, engine: Engine) -> list[str]:
    typed = path if isinstance(path, BucketPath) else Path(source)
    if not typed.exists():  # a Hub id
        typed = Path(typed.name)
    elif typed.name in ("", ".."):
        typed = typed.resolve()
    if isinstance(typed, BucketPath) and not typed.key.name:  # no place lies beside it
        typed = Path(typed.name)
    name = re.sub(r"[][*?]", "_", typed.stem if path.is_file() else typed.name)  # no wildcards
    words = ["normalize-ckpt", source, str(typed.with_name(f"{name}-normalized"))]
    flags = {
        "--target": options.target if options.target != Options.target else None,
        "--engine-version": engine.label if options.engine_version else None,
        "--engine-python": options.engine_python,
        "--gpu-arch": options.gpu_arch,
        "--base": options.request.base,
        "--source-engine": options.request.source_engine,
    }
    words += [word for flag, value in flags.items() if value for word in (flag, str(value))]
    words += [word for code in options.allow for word in ("--allow", code)]
    return words + options.parallel.as_flags()


def _fit(model: Model, parallel: Parallel, engine: Engine) -> Fit:
    try:
        sizes = sharding.valid_sizes(model, parallel, engine.vllm_series) if model.config else ()
        fits = model.weights and not sharding.tp_refusal(model, parallel, engine.vllm_series)
        return sizes, sharding.bytes_per_gpu(model, parallel) if fits else None
    except InputError:  # it is among the findings
        return (), None
