"""Whether rank files fit one release of vLLM, and which GPUs."""

from contextlib import suppress

from normalize_ckpt.converters import ranks
from normalize_ckpt.converters.quantized.settle import settle_quantization
from normalize_ckpt.converters.ranks.files import RankFiles
from normalize_ckpt.converters.ranks.matching import Matcher
from normalize_ckpt.converters.ranks.origin import Origin
from normalize_ckpt.engines.vllm.rules import engine_class
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.gpus import ARCHS
from normalize_ckpt.mappings.release import Release, label, parse_version
from normalize_ckpt.mappings.vllm.classes import class_of, uses_transformers_backend
from normalize_ckpt.mappings.vllm.layouts import steps_of
from normalize_ckpt.mappings.vllm.limits import Quantized
from normalize_ckpt.mappings.vllm.model_class import GPUS
from normalize_ckpt.mappings.vllm.remote import CODE
from normalize_ckpt.mappings.vllm.splits import indivisible
from normalize_ckpt.mappings.vllm.tables import (
    Deployment,
    NoRanksError,
    first_series,
    is_gpu_specific,
)
from normalize_ckpt.model import Model
from normalize_ckpt.rank_record import Record
from normalize_ckpt.trace import Trace

ASK = "pass --engine-python to find out whether they fit"


def compare_with_release(
    model: Model, files: RankFiles, origin: Origin, release: Release, gpu: str | None
) -> None:
    trace, record = origin.trace, origin.record
    made_for = record and record.versions["vllm"]
    if origin.rearranged:
        names = sorted({name for name, _ in origin.rearranged})
        wrong = f"{some(names)} is in its MoE backend's order, and vLLM would rearrange it again"
        return model.log.repairable("ranks-wrong", wrong, names)
    if not record and (names := _surplus_head(model, files, trace, release)):
        wrong = f"vLLM saved {some(names)}, but does not expect it when it loads this config"
        return model.log.repairable("ranks-wrong", wrong, names)
    if record and not record.is_for(model.config):
        model.log.skipped("ranks-unjudged", f"the config has changed since the conversion; {ASK}")
    proved = release.is_known or (record and "torch" in record.versions)  # which a trace names
    if record and proved and parse_version(made_for or "") == release.version:
        return _compare_with_record(model, record, gpu)
    if trace.parallel.pp > 1 and release.series < (first := first_series(trace.parallel)):
        wrong = f"vLLM before {label(first)} has no rank files for pipeline stages"
        return model.log.repairable("ranks-wrong", wrong, [model.path.name])
    if why := _misfit(model, trace, release):
        wrong, name = f"{model.architecture} of {release} {why}", str(model.architecture)
        fix = "serve them with the release that they were written for"
        return model.log.unrepairable("engine-differs", wrong, fix, [name])
    wanted = _from_tables(model, trace, release)
    if not wanted or (record and not _gpus_by_tables(model, record)):
        made = f"the files are for release {made_for}, and " if record else ""
        message = f"{made}their layout on {release} is not known; {ASK}"
        return model.log.skipped("ranks-unjudged", message)
    if origin.unsure:
        model.log.skipped("ranks-unjudged", f"{origin.unsure.message}; {origin.unsure.fix}")
    wrong_on = {
        gpus: files.misfits(own.ranks) or ([] if origin.unsure else trace.differences(own))
        for gpus, own in wanted.items()
    }
    if fitting := [each for gpus, names in wrong_on.items() if not names for each in gpus]:
        return _compare_gpus(model, tuple(fitting), gpu)
    names = next(names for gpus, names in wrong_on.items() if (gpu or GPUS[0]) in gpus)
    wrong = f"{release} expects other tensors or values than the files have: {some(names)}"
    return model.log.repairable("ranks-wrong", wrong, names)


def _surplus_head(model: Model, files: RankFiles, trace: Trace, release: Release) -> list[str]:
    """Its default loader unties a head that differs, and its sharded loader does not."""
    matcher = Matcher(model, files)
    model_class, head = class_of(matcher.architecture, release.series), matcher.architecture.head
    shares = matcher.tied and trace.parallel.pp == 1 and model_class and model_class.ties == "can"
    return [head] * bool(shares and head in trace.weights)


def _misfit(model: Model, trace: Trace, release: Release) -> str | None:
    with suppress(InputError):
        if known := engine_class(ranks.outline(model, trace), release):
            architecture, model_class = known
            return model_class.misfit(architecture, architecture.head not in trace.weights)
    return None


def _compare_with_record(model: Model, record: Record, gpu: str | None) -> None:
    """For the release that made the files. The record need not list every GPU that they fit."""
    if not gpu or gpu in record.gpus:
        return _compare_gpus(model, record.gpus, gpu)
    if fitting := _gpus_by_tables(model, record):
        return _compare_gpus(model, fitting, gpu)
    if {gpu, *record.gpus} <= set(GPUS):  # a job without --gpu-arch tries all of these
        return _compare_gpus(model, record.gpus, gpu)
    message = f"the files are for {', '.join(record.gpus)}, and their layout on {gpu} is not known"
    return model.log.skipped("ranks-unjudged", f"{message}; {ASK}")


def _gpus_by_tables(model: Model, record: Record) -> tuple[str, ...]:
    """Those that the files fit, on the release that made them.

    Empty if the tables do not describe the files. Then they cannot speak for another release.
    """
    version = parse_version(record.versions["vllm"])
    own = _from_tables(model, record.trace, Release(version)) if version else {}
    listed = (gpus for gpus in own if set(record.gpus) <= set(gpus))
    return next((gpus for gpus in listed if not record.trace.differences(own[gpus])), ())


def _from_tables(model: Model, trace: Trace, release: Release) -> dict[tuple[str, ...], Trace]:
    """The files that this release takes, by the GPUs that they fit. Empty if not known."""
    blank = ranks.outline(model, trace)
    known = release.is_known and release.series >= first_series(trace.parallel)
    with suppress(NoRanksError, InputError):
        settle_quantization(blank, dequantize=False)
        architecture, dtype = architecture_of(blank), model.declared_dtype
        remote = CODE in model.config
        if architecture and remote and uses_transformers_backend(architecture, release.series):
            return {}
        if known and architecture and dtype and not indivisible(architecture.axes, trace.parallel):
            tied, quantized = architecture.head not in trace.weights, Quantized.of(architecture)
            deployment = Deployment(architecture, trace.parallel, dtype, tied, quantized)
            wanted: dict[tuple[str, ...], Trace] = {}
            for gpu in ARCHS:
                if not any(gpu in gpus for gpus in wanted):
                    layouts, gpus = deployment.layouts(release._replace(guessed=False), gpu)
                    wanted[gpus] = trace._replace(ranks=layouts, steps=steps_of(layouts))
            return wanted
    return {}


def _compare_gpus(model: Model, fitting: tuple[str, ...], gpu: str | None) -> None:
    fits = ", ".join(fitting)
    if gpu and gpu not in fitting:
        wrong = f"the rank files are for {fits}, not {gpu}; vLLM may only warn"
        model.log.repairable("gpu-mismatch", wrong, [model.path.name])
    elif not gpu and is_gpu_specific(fitting):
        model.log.warn("gpu-specific", f"the rank files fit only {fits} GPUs")
