"""Everything that a job will write, decided before it writes anything."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from normalize_ckpt.compute.measure import measure_merge
from normalize_ckpt.converters.adapters.plain import plain_lora
from normalize_ckpt.converters.adapters.sources import WEIGHT_NAMES
from normalize_ckpt.converters.quantized.listing import list_modules
from normalize_ckpt.converters.repairs.overrides import require_settings_held
from normalize_ckpt.converters.repairs.tokenizer import needs_remote_code
from normalize_ckpt.converters.transforms.pad_vocab import pad_vocabulary
from normalize_ckpt.diagnostics import Diagnostics
from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.engines import engine_for
from normalize_ckpt.engines.base import Engine, Flags
from normalize_ckpt.engines.globbing import judge_path
from normalize_ckpt.engines.rank_layout import RankLayout
from normalize_ckpt.engines.vllm import lora, lora_files
from normalize_ckpt.errors import InputError, UsageError
from normalize_ckpt.findings import Finding, count
from normalize_ckpt.formats.jsonfile import json_bytes
from normalize_ckpt.layout import Layout, Slot, whole
from normalize_ckpt.mappings.files import ADAPTER_CONFIG, CONFIG
from normalize_ckpt.mappings.names import KEEP_FLOAT32, natural
from normalize_ckpt.mappings.vllm.releases import WITHOUT_FLOAT16
from normalize_ckpt.mappings.vllm.remote import disable_remote_code
from normalize_ckpt.mappings.vllm.tables import NoRanksError
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options
from normalize_ckpt.pipeline.examine import examine
from normalize_ckpt.pipeline.originals import unchanged_files
from normalize_ckpt.pipeline.parts import Division, PartTask, hf_tasks, rank_tasks
from normalize_ckpt.report import Merge
from normalize_ckpt.tensors import cast


@dataclass(frozen=True)
class Plan:
    model: Model
    options: Options
    engine: Engine
    layout: str
    flags: Flags
    merge: Merge | None
    tasks: list[PartTask]
    files: dict[str, Path | bytes]  # all but the weights, the manifest and the checksums

    @property
    def nbytes(self) -> int:
        """Of the weights."""
        return sum(task.nbytes for task in self.tasks)

    def judge_destination(self, folder: Path) -> list[Finding]:
        """These are no part of the manifest, since the folder may be moved."""
        log = Diagnostics()
        if self.engine.launch and self.layout != "adapter":
            judge_path(folder, log, self.layout)
        log.allow(self.options.allow)
        log.refusals.raise_any()
        return log.findings

    def serve_command(self, folder: Path) -> list[str]:
        if self.options.no_merge:
            return lora.serve_command(self.engine, self.model, folder, self.flags, self.files)
        remote_code = bool(self.engine.launch) and needs_remote_code(self.model)
        return self.engine.serve_command(folder, self.flags, remote_code)


def make_plan(source: str, options: Options) -> Plan:
    engine = engine_for(options)
    if options.no_merge:
        return _plan_adapter(source, options, engine)
    model = examine(source, options, engine)
    _stop_at_refusals(model, options)
    ranks = _rank_layout(model, options, engine)
    layout = "ranks" if ranks else "hf"
    if dtype := options.dtype or ((ranks or options.scheme) and _rank_dtype(model)):
        _cast_all(model, dtype, ranks.kept_as_stored(dtype) if ranks else None)
        require_settings_held(model)
    merge = model.merge or measure_merge(model)
    if options.pad_vocab:
        pad_vocabulary(model, options.pad_vocab)
    files, division = dict(model.files), Division(options.max_shard_size, bool(options.scheme))
    if ranks:
        if model.packed:
            list_modules(model)
        if ranks.transformers_backend:
            disable_remote_code(model)
        layouts, more = ranks.apply(model)
        tasks = rank_tasks(layouts, options.parallel, engine.rank_file, division)
    else:
        names = sorted(model.distinct_weights, key=natural)
        kept = unchanged_files(model.distinct_weights, options.largest_link) if options.link else ()
        tasks, more = hf_tasks(_slots(model, names), division, dict(kept))
    flags = engine.serve_flags(model, layout, options)
    files |= more | {CONFIG: json_bytes(model.config)} | engine.serve_file(flags)
    _stop_at_refusals(model, options)
    return Plan(model, options, engine, layout, flags, merge, tasks, files)


def _stop_at_refusals(model: Model, options: Options) -> None:
    model.log.allow(options.allow)
    model.log.refusals.raise_any()


def _rank_layout(model: Model, options: Options, engine: Engine) -> RankLayout | None:
    """None stands for the hf layout."""
    if options.layout == "hf" or (not options.layout and options.parallel.size == 1):
        return None
    trial = model.draft()  # the model must stay as it is if the hf layout is chosen after all
    trial.declare_dtype(options.dtype or _rank_dtype(model))
    if options.pad_vocab:
        pad_vocabulary(trial, options.pad_vocab, shapes_only=True)
    try:
        return engine.rank_layout(trial, options)
    except NoRanksError as error:
        if options.layout:
            message = f"{model.path} cannot become rank files: {error.why}"
            raise InputError(message, error.fix, "ranks-unsupported") from None
        done = f"used the hf layout, which {engine.title} shards as it loads"
        model.log.warn("layout-fallback", f"{done}: {error.why}")
        return None


def _plan_adapter(source: str, options: Options, engine: Engine) -> Plan:
    loaded, flags = lora.load_unmerged(source, options, engine)
    model, adapters = loaded
    _stop_at_refusals(model, options)
    if not adapters:
        raise UsageError("--no-merge needs an adapter", "give one as the source, or to --lora")
    if model.log.problems:
        message = f"{adapters[0].path} cannot be served unmerged: {model.log.problems[0].message}"
        raise InputError(message, "leave out --no-merge", lora.NEEDS_MERGE)
    config, model.weights = plain_lora(model)
    model.log.findings += model.log.skips
    message = f"wrote {count(len(model.unmerged), 'module')} as a plain LoRA of rank {config['r']}"
    model.log.note("adapter-cleaned", message, model.unmerged)
    if options.dtype:
        _cast_all(model, options.dtype)
    tasks = [PartTask({WEIGHT_NAMES[0]: _slots(model, model.weights)})]
    files = lora_files.files_to_write(loaded, options.request)
    files |= {ADAPTER_CONFIG: json_bytes(config)} | engine.serve_file(flags)
    return Plan(model, options, engine, "adapter", flags, None, tasks, files)


def _slots(model: Model, names: Iterable[str]) -> Layout:
    weights = ((name, model.weights[name]) for name in names)
    return {name: Slot(w.dtype, w.shape, ((name, whole(w.shape)),)) for name, w in weights}


def _rank_dtype(model: Model) -> DType:
    """The config decides for a trainer's master copy, and where few values are plain."""
    dtype, declared = model.stored_dtype or DType.F32, model.declared_dtype
    if declared and (dtype is DType.F32 or (model.packed and declared is not DType.F32)):
        dtype = declared
    return DType.BF16 if dtype is DType.F16 and model.model_type in WITHOUT_FLOAT16 else dtype


def _cast_all(model: Model, dtype: DType, kept: set[str] | None = None) -> None:
    """Unless the engine has said which weights are `kept` as they are, their names tell."""
    if kept is None:
        wide = (name for name, weight in model.weights.items() if weight.dtype is DType.F32)
        kept = set(filter(KEEP_FLOAT32.search, wide))
    floats = (n for n, w in model.weights.items() if w.dtype in FLOATS and w.dtype is not dtype)
    changed = [name for name in floats if name not in model.packed and name not in kept]
    model.weights |= {name: cast(model.weights[name], dtype) for name in changed}
    model.declare_dtype(dtype)
    if dtype is not DType.F16:
        model.log.withdraw("float16-unstable")
    if changed:
        model.log.note("cast", f"cast {count(len(changed), 'tensor')} to {dtype.label}", changed)
