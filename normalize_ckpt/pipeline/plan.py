"""Everything that a job will write, decided before it writes anything."""

import re
from dataclasses import dataclass
from pathlib import Path

from normalize_ckpt.converters.conform import TIED
from normalize_ckpt.converters.load import load_model
from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count
from normalize_ckpt.formats.jsonfile import json_bytes
from normalize_ckpt.layout import Slot, whole
from normalize_ckpt.mappings import vllm
from normalize_ckpt.mappings.architectures import FAMILIES, architecture_of
from normalize_ckpt.mappings.names import KEEP_FLOAT32
from normalize_ckpt.model import Model
from normalize_ckpt.pipeline import target
from normalize_ckpt.pipeline.compare import same_values
from normalize_ckpt.pipeline.evaluate import blaming
from normalize_ckpt.pipeline.measure import measure_merge
from normalize_ckpt.pipeline.options import Options
from normalize_ckpt.pipeline.parts import Job, hf_jobs, rank_jobs
from normalize_ckpt.report import Merge
from normalize_ckpt.tensors import cast

CONFIG = "config.json"


@dataclass(frozen=True)
class Plan:
    model: Model
    options: Options
    layout: str
    engine_version: str | None
    flags: target.Flags
    merge: Merge | None
    jobs: list[Job]
    files: dict[str, Path | bytes]  # all but the weights, the manifest and the checksums

    @property
    def nbytes(self) -> int:
        """Of the weights."""
        return sum(job.nbytes for job in self.jobs)


def make_plan(source: str, options: Options) -> Plan:
    model, version = load_model(source, options.request), target.engine_version(options)
    target.require_divisible(model, options.tp)
    layout = target.choose_layout(model, options, version)
    if dtype := options.dtype or (layout == "ranks" and _rank_dtype(model)):
        _cast_all(model, dtype)
    tied = _settle_tie(model)
    merge = measure_merge(model)
    files = dict(model.files)
    if layout == "ranks":
        jobs = _rank_jobs(model, options, tied)
    else:
        names = sorted(model.weights.keys() - {tied and model.tie and model.tie.head}, key=_natural)
        weights = ((name, model.weights[name]) for name in names)
        slots = {n: Slot(w.dtype, w.shape, ((n, whole(w.shape)),)) for n, w in weights}
        jobs, index = hf_jobs(slots, options.max_shard_size)
        files.update(index)
    files[CONFIG] = json_bytes(model.config)
    if options.target == "hf":
        return Plan(model, options, layout, None, {}, merge, jobs, files)
    flags = target.serve_flags(model, layout, options)
    files[target.SERVE_FILE] = target.serve_file(flags)
    return Plan(model, options, layout, target.show_version(version), flags, merge, jobs, files)


def _natural(name: str) -> list[str]:
    """Puts layer 2 before layer 10."""
    return [word.zfill(9) if word.isdigit() else word for word in re.split(r"(\d+)", name)]


def _rank_dtype(model: Model) -> DType:
    """Float32 under a 16-bit config is a trainer's master copy."""
    stored = model.stored_dtype or DType.F32
    return (model.declared_dtype or stored) if stored is DType.F32 else stored


def _cast_all(model: Model, dtype: DType) -> None:
    changed = [
        name
        for name, weight in model.weights.items()
        if weight.dtype in FLOATS
        and weight.dtype is not dtype
        and name not in model.packed
        and not (weight.dtype is DType.F32 and KEEP_FLOAT32.search(name))
    ]
    model.weights |= {name: cast(model.weights[name], dtype) for name in changed}
    model.declare_dtype(dtype)
    if changed:
        model.note("cast", f"cast {count(len(changed), 'tensor')} to {dtype.label}", changed)


def _settle_tie(model: Model) -> bool:
    """Whether one tensor can stand for both the embedding and the head."""
    if not (tie := model.tie):
        return False
    embedding, head = model.weights[tie.embedding], model.weights[tie.head]
    with blaming(model, tie.head):
        if same_values(embedding, cast(head, embedding.dtype)):
            return tie.certain
    # Their tying does more than share a matrix, or the head has a name that we do not know.
    if tie.certain and (
        model.config.get("is_encoder_decoder") or "MaskedLM" in str(model.architecture)
    ):
        raise InputError(
            f"{model.path}: {tie.embedding} no longer equals the head, "
            f"and {model.architecture} cannot be untied",
            "serve the adapter unmerged, or train it with ensure_weight_tying",
        )
    if not model.config.get("is_encoder_decoder"):
        for config in (model.config, model.text_config):
            config[TIED] = False
    message = f"set {TIED} to false, because {tie.head} differs from the embedding"
    if tie.certain and model.architecture in FAMILIES:
        model.note("untied", message, tie[:2])
    elif tie.certain:
        model.warn(
            "untied", f"{message}; an engine that always ties this family ignores it", tie[:2]
        )
    return False


def _rank_jobs(model: Model, options: Options, tied: bool) -> list[Job]:
    architecture, dtype, tp = architecture_of(model), model.declared_dtype, options.tp
    assert architecture
    assert dtype
    layouts = [vllm.rank_layout(architecture, rank, tp, dtype, tied) for rank in range(tp)]
    model.note("split", f"fused the projections, and split the model for {count(tp, 'rank')}")
    vocabulary = architecture.axes["vocab"]
    if (share := vllm.padded(vocabulary, 0, tp)) and share.size * tp != vocabulary.size:
        message = f"padded the vocabulary from {vocabulary.size} to {share.size * tp} rows"
        model.note("vocabulary-padded", f"{message}, {share.size} a rank")
    return rank_jobs(layouts, options.max_shard_size)
