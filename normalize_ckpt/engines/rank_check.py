"""`check` of rank files: are they sound, and are they for this engine, these sizes and this GPU?"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.converters import ranks
from normalize_ckpt.converters.hf.metadata import reencode_side_files
from normalize_ckpt.converters.quantized import settle_quantization
from normalize_ckpt.converters.ranks.files import MisfitError, RankFiles
from normalize_ckpt.converters.ranks.inverse import Inverse
from normalize_ckpt.converters.ranks.matching import Matcher, UnknownLayoutError
from normalize_ckpt.converters.ranks.origin import Origin, find_origin
from normalize_ckpt.converters.repairs.tokenizer import conform_side_files
from normalize_ckpt.engines.vllm.rules import engine_class
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.release import Release, parse_version
from normalize_ckpt.mappings.targets import VLLM
from normalize_ckpt.mappings.vllm.classes import GPUS, class_of, uses_transformers_backend
from normalize_ckpt.mappings.vllm.files import RANK_RECORD
from normalize_ckpt.mappings.vllm.limits import Quantized
from normalize_ckpt.mappings.vllm.remote import CODE
from normalize_ckpt.mappings.vllm.splits import indivisible
from normalize_ckpt.mappings.vllm.tables import Deployment, NoRanksError, first_series, label
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.pipeline.examine import examine
from normalize_ckpt.rank_record import Record
from normalize_ckpt.trace import Header, Trace

UNJUDGED, ASK = "ranks-unjudged", "pass --engine-python to find out whether they fit"


class Judged(NamedTuple):
    """The weights of the `model` are the ranks' tensors. `origin` is known if they are sound."""

    model: Model
    files: RankFiles | None
    origin: Origin | None

    @property
    def parallel(self) -> Parallel:
        holder = self.origin.trace if self.origin else self.files
        return holder.parallel if holder else Parallel()


def judge_ranks(path: Path, options: Options, sizes: Mapping[str, Any], release: Release) -> Judged:
    model, files = ranks.open_ranks(path, "source", None)
    origin = None
    if files and not model.log.refusals:
        model.weights = files.tensors()
        with model.log.refusals.kept():
            origin = _sound_origin(model, files, options, release)
    judged = Judged(model, files, origin)
    if options.target == "hf":
        model.log.repairable("format-unsupported", "transformers does not load rank files")
    elif files:
        _compare_sizes(judged, sizes)
    if files and origin and options.target != "hf":
        _compare_with_engine(model, files, origin, release, options)
    if model.config:
        with model.log.refusals.kept():
            reencode_side_files(model)
            conform_side_files(model)
    return judged


def _sound_origin(
    model: Model, files: RankFiles, options: Options, release: Release
) -> Origin | None:
    if release.target.release and not (files.folder / RANK_RECORD).exists():
        message = f"without {RANK_RECORD}, whether rank files fit {release} is not known"
        model.log.skipped(UNJUDGED, message)
        return None
    # Files that no table matches may yet be right for a release beyond the tables.
    beyond = not release.is_known and not (files.folder / RANK_RECORD).exists()
    unjudged = (UnknownLayoutError, MisfitError) if beyond else (UnknownLayoutError,)
    try:
        origin = find_origin(model, files, options.request.source_engine)
    except unjudged as error:
        model.log.skipped(UNJUDGED, error.message)
        return None
    Inverse(files, origin).require_consistent()
    return origin


def _compare_sizes(judged: Judged, sizes: Mapping[str, Any]) -> None:
    own = judged.parallel
    for key, given in sizes.items():
        if given != getattr(own, key) and (key != "ep" or (judged.origin and own.tp > 1)):
            asked = own._replace(**{key: given})
            wrong = f"the rank files are for {own}, not {asked}; an engine may only warn of that"
            _mismatch(judged.model, f"{key}-mismatch", wrong)


def _mismatch(model: Model, code: str, wrong: str, subjects: list[str] | None = None) -> None:
    model.log.repairable(code, wrong, subjects or [model.path.name])


def _compare_with_engine(
    model: Model, files: RankFiles, origin: Origin, release: Release, options: Options
) -> None:
    trace, record, gpu = origin.trace, origin.record, options.gpu_arch
    if release.name not in (record.versions if record else [VLLM.name]):
        wrong = f"the rank files are for another engine than {release.target.title}"
        return _mismatch(model, "engine-mismatch", wrong)
    if record and release.target.release:
        return _compare_release(model, record, release)
    made_for = record and record.versions[VLLM.name]
    if origin.rearranged:
        names = sorted({name for name, _ in origin.rearranged})
        wrong = f"{some(names)} is in its MoE backend's order, and vLLM would rearrange it again"
        return _mismatch(model, "ranks-wrong", wrong, names)
    if not record and (names := _surplus_head(model, files, trace, release)):
        wrong = f"vLLM saved {some(names)}, and has no place for that when it loads this config"
        return _mismatch(model, "ranks-wrong", wrong, names)
    if record and not record.is_for(model.config):
        model.log.skipped(UNJUDGED, f"the config has changed since the files were made; {ASK}")
    proved = release.is_known or (record and "torch" in record.versions)  # which a trace names
    if record and proved and parse_version(made_for or "") == release.version:
        return _compare_gpus(model, record.gpus, gpu)
    if trace.parallel.pp > 1 and release.version[:2] < (first := first_series(trace.parallel)):
        wrong = f"vLLM before {label(first)} has no rank files for pipeline stages"
        return _mismatch(model, "ranks-wrong", wrong)
    if why := _misfit(model, trace, release):
        wrong, name = f"{model.architecture} of {release} {why}", str(model.architecture)
        return model.log.unrepairable(
            "engine-differs", wrong, "serve them with their own release", [name]
        )
    wanted = _from_tables(model, trace, release)
    if not wanted or (record and not _agrees_with_tables(model, record)):
        made = f"the files are for release {made_for}, and " if record else ""
        return model.log.skipped(UNJUDGED, f"{made}their layout on {release} is not known; {ASK}")
    if origin.unsure:
        model.log.skipped(UNJUDGED, f"{origin.unsure.message}; {origin.unsure.fix}")
    wrong_on = {
        each: files.misfits(own.ranks) or ([] if origin.unsure else trace.differences(own))
        for each, own in wanted.items()
    }
    if fitting := [each for each, names in wrong_on.items() if not names]:
        return _compare_gpus(model, tuple(fitting), gpu)
    names = wrong_on[gpu or GPUS[0]]
    wrong = f"{release} expects other tensors or values than the files have: {some(names)}"
    return _mismatch(model, "ranks-wrong", wrong, names)


def _compare_release(model: Model, record: Record, release: Release) -> None:
    """For an engine without tables by release."""
    if not release.is_known:
        model.log.skipped(UNJUDGED, f"their layout on {release} is not known")
    if not record.is_for(model.config):
        model.log.skipped(UNJUDGED, "the config has changed since the files were made")


def _surplus_head(model: Model, files: RankFiles, trace: Trace, release: Release) -> list[str]:
    """Its default loader unties a head that differs, and its sharded loader does not."""
    matcher = Matcher(model, files)
    model_class, head = (
        class_of(matcher.architecture, release.version[:2]),
        matcher.architecture.head,
    )
    shares = matcher.tied and trace.parallel.pp == 1 and model_class and model_class.ties == "can"
    return [head] * bool(shares and head in trace.weights)


def _misfit(model: Model, trace: Trace, release: Release) -> str | None:
    with suppress(InputError):
        if known := engine_class(ranks.outline(model, trace), release):
            architecture, model_class = known
            return model_class.misfit(architecture, architecture.head not in trace.weights)
    return None


def _agrees_with_tables(model: Model, record: Record) -> bool:
    """If they do not describe the release that made the files, they cannot speak for another."""
    version = parse_version(record.versions[VLLM.name])
    own = _from_tables(model, record.trace, Release(version)) if version else {}
    return any(not record.trace.differences(own[gpu]) for gpu in record.gpus if gpu in own)


def _from_tables(model: Model, trace: Trace, release: Release) -> dict[str, Trace]:
    """The files that this release takes for these weights, by GPU family. Empty if not known."""
    blank = ranks.outline(model, trace)
    known = release.is_known and release.version[:2] >= first_series(trace.parallel)
    with suppress(NoRanksError, InputError):
        settle_quantization(blank, dequantize=False)
        architecture, dtype = architecture_of(blank), model.declared_dtype
        if (
            architecture
            and uses_transformers_backend(architecture, release.version[:2])
            and CODE in model.config
        ):
            return {}
        if known and architecture and dtype and not indivisible(architecture.axes, trace.parallel):
            tied, quantized = architecture.head not in trace.weights, Quantized.of(architecture)
            deployment = Deployment(architecture, trace.parallel, dtype, tied, quantized)
            wanted: dict[str, Trace] = {}
            for gpu in GPUS:
                if gpu not in wanted:
                    layouts, gpus = deployment.layouts(release._replace(guessed=False), gpu)
                    wanted |= dict.fromkeys(gpus, trace._replace(ranks=layouts, steps={}))
            return wanted
    return {}


def _compare_gpus(model: Model, fitting: tuple[str, ...], gpu: str | None) -> None:
    fits = ", ".join(fitting)
    if gpu and gpu not in fitting:
        wrong = f"the rank files are for {fits}, not {gpu}; vLLM may only warn of that"
        _mismatch(model, "gpu-mismatch", wrong)
    elif not gpu and len(fitting) < len(GPUS):
        model.log.warn("gpu-specific", f"the rank files are for GPUs of the family {fits} only")


def source_weights(judged: Judged) -> Mapping[str, Header]:
    """The weights that the files were made from, as far as anything tells."""
    if judged.origin:
        return judged.origin.trace.weights
    with suppress(InputError):
        if judged.files:
            matcher = Matcher(judged.model, judged.files)
            return matcher.weights(matcher.tied)
    return {}


def settle_repairs(model: Model, source: str, options: Options, release: Release) -> None:
    """Converting repairs nothing unless the weights can be had back."""
    repairable = any(problem.repairable for problem in model.log.problems)
    if repairable and (refusals := examine(source, options, release).model.log.refusals):
        model.log.withdraw_repairs(refusals[0])
