"""Rank files whose layout comes from our tables."""

from collections.abc import Iterator

from normalize_ckpt.engines.rank_layout import RankLayout, headers_of
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.packings import method_of, packing_of
from normalize_ckpt.mappings.release import Release, label
from normalize_ckpt.mappings.vllm.classes import class_of, classes_of, uses_transformers_backend
from normalize_ckpt.mappings.vllm.layouts import steps_of
from normalize_ckpt.mappings.vllm.limits import Quantized
from normalize_ckpt.mappings.vllm.model_class import GPUS, NEWEST_LAYOUT
from normalize_ckpt.mappings.vllm.splits import padded
from normalize_ckpt.mappings.vllm.tables import ASK, DECODE_OR_ASK, Deployment, NoRanksError
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.trace import Trace


def layout_from_tables(model: Model, options: Options, release: Release) -> RankLayout:
    architecture, dtype = architecture_of(model), model.declared_dtype
    if not architecture or not classes_of(architecture):
        what = model.architecture or "a config without architectures"
        raise NoRanksError(f"no rank layout is known for {what} without --engine-python", ASK)
    quantized = Quantized.of(architecture)
    if model.packed and not quantized:
        why = f"no rank layout is known for this form of {method_of(model)}"
        raise NoRanksError(why, DECODE_OR_ASK)
    assert dtype
    deployment = Deployment(architecture, options.parallel, dtype, bool(model.tie), quantized)
    layouts, gpus = deployment.layouts(release, options.gpu_arch)
    if options.gpu_arch in (None, *GPUS):  # a job's record stays the same as more GPUs are known
        gpus = tuple(gpu for gpu in gpus if gpu in GPUS)
    trace = Trace(headers_of(model), options.parallel, layouts, steps_of(layouts))
    if quantized and (lost := quantized.lost(trace.ignored())):
        raise NoRanksError(f"no place is known in the rank files for {some(lost)}", DECODE_OR_ASK)
    findings = list(_findings(architecture, trace, release))
    transformers_backend = uses_transformers_backend(architecture, release.series)
    return RankLayout(trace, {"vllm": release.label}, gpus, findings, transformers_backend)


def _findings(architecture: Architecture, trace: Trace, release: Release) -> Iterator[Finding]:
    if release.series > NEWEST_LAYOUT:
        message = f"{release} is newer than this tool knows; the rank files are for"
        yield Finding("engine-newer", f"{message} {label(NEWEST_LAYOUT)}", warning=True)
    yield Finding("split", f"sharded the model for {trace.parallel}, with fused projections")
    vocabulary, tp = architecture.axes["vocab"], trace.parallel.tp
    if (share := padded(vocabulary, 0, tp)) and share.room * tp != vocabulary.size:
        message = f"padded the vocabulary from {vocabulary.size} to {share.room * tp} rows"
        yield Finding("vocabulary-padded", f"{message} ({share.room} on each rank)")
    model = architecture.model
    if unused := [n for n in trace.ignored() if n not in model.packed or architecture.is_spare(n)]:
        message = f"left out {some(unused)}, which vLLM does not use"
        yield Finding("unused-left-out", message, tuple(unused))


def has_table(model: Model, release: Release) -> bool:
    architecture, series = architecture_of(model), release.series
    known = architecture and series <= NEWEST_LAYOUT and class_of(architecture, series)
    return bool(known and (not model.packed or packing_of(model)))
