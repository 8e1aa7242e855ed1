"""Would SGLang serve this model, and from which rank files? Each rule is a function in `RULES`."""

from normalize_ckpt.engines.rank_layout import RankLayout, headers_of
from normalize_ckpt.engines.rules import FOR_ANY_ENGINE
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.names import is_pooled
from normalize_ckpt.mappings.release import Release
from normalize_ckpt.mappings.sglang import CLASSES, RELEASE, SglangClass, stage_layers
from normalize_ckpt.mappings.targets import SGLANG
from normalize_ckpt.mappings.vllm.classes import GPUS
from normalize_ckpt.mappings.vllm.layouts import Serving, rank_layouts
from normalize_ckpt.mappings.vllm.tables import NoRanksError
from normalize_ckpt.model import TIED, Model
from normalize_ckpt.options import Options
from normalize_ckpt.trace import Trace

KNOWN = Release(RELEASE, name=SGLANG.name)


def _class_of(model: Model) -> SglangClass | None:
    return CLASSES.get(model.architecture or "")


def _unjudged(model: Model, options: Options, release: Release) -> None:
    if not release.is_known:
        model.log.skipped("engine-unjudged", f"{release} is not known, so it is taken for {KNOWN}")
    if (name := model.architecture) and not _class_of(model):
        model.log.skipped(
            "architecture-unjudged", f"whether {release} loads {name} is not known", [name]
        )
    if model.packed:
        model.log.skipped(
            "quantization-unjudged", f"which quantizations {release} loads is not known"
        )
    if model.format == "gguf":
        model.log.skipped(
            "gguf-unjudged", f"{release} reads only some GGUF files, and which is not known"
        )


def _config(model: Model, options: Options, release: Release) -> None:
    needs = own.needs if (own := _class_of(model)) else {}
    if keys := [key for key in needs if key not in model.config]:
        model.config |= {key: needs[key] for key in keys}
        wrong = f"the config lacks {some(keys)}, which transformers assumes and {KNOWN} does not"
        model.log.repair("config-completed", wrong, f"added {some(keys)} to the config", keys)


def _misfit(model: Model) -> str | None:
    own, architecture = _class_of(model), architecture_of(model)
    why = own and architecture and own.misfit(architecture, bool(model.tie))
    return f"{model.architecture} of {KNOWN} {why}" if why else None


def _class_fits(model: Model, options: Options, release: Release) -> None:
    if wrong := _misfit(model):
        fix = "serve it with another engine"
        model.log.unrepairable("engine-differs", wrong, fix, [str(model.architecture)])


def _tied_head(model: Model, options: Options, release: Release) -> None:
    if not (tie := model.tie) or not (own := _class_of(model)):
        return
    if own.model_class.ties == "cannot" or (
        options.parallel.pp > 1 and own.staged and not own.across
    ):
        model.tie, model.config[TIED] = None, False
        wrong = f"{KNOWN} would not take the head from the embedding at {options.parallel}"
        model.log.repair("head-written", wrong, f"wrote the tied {tie.head} out", [tie.head])


def _parallel(model: Model, options: Options, release: Release) -> None:
    tp, pp, ep = options.parallel
    if pp > 1 and (own := _class_of(model)) and not own.staged:
        message = f"{model.path}: {model.architecture} of {KNOWN} has no pipeline stages"
        raise InputError(message, "leave out --pp", "pp-unsupported", ["architectures"])
    architecture = architecture_of(model)
    if ep and architecture and (experts := architecture.axes.get("experts")) and experts.units % tp:
        message = f"{model.path}: TP {tp} does not divide its {experts.units} experts"
        fix = "leave out --ep, or use a --tp that divides them"
        raise InputError(message, fix, "tp-indivisible", [experts.noun])


RULES = (_unjudged, _config, _tied_head, _class_fits, _parallel, *FOR_ANY_ENGINE)


def arrange(model: Model, options: Options, release: Release) -> RankLayout:
    own, architecture, dtype = _class_of(model), architecture_of(model), model.declared_dtype
    if release.version < RELEASE:
        raise NoRanksError(f"no rank layout is known for releases before {KNOWN}")
    if model.packed:
        raise NoRanksError(f"it is quantized, and {KNOWN} would need it in a GPU kernel's format")
    if is_pooled(model):
        raise NoRanksError("it is an embedding model")
    if not own or not architecture:
        what = model.architecture or "a config without architectures"
        raise NoRanksError(f"no rank layout of {KNOWN} is known for {what}")
    if wrong := _misfit(model):
        raise NoRanksError(wrong)
    if own.unproved:
        raise NoRanksError(f"in {model.architecture} of {KNOWN}, {own.unproved}")
    assert dtype
    serving = Serving(
        own.model_class, options.parallel, dtype, bool(model.tie), divide=stage_layers
    )
    trace = Trace(headers_of(model), options.parallel, rank_layouts(architecture, serving), {})
    findings = [
        Finding("split", f"fused the projections, and split the model for {trace.parallel}")
    ]
    if not release.is_known:
        message = f"{release} is newer than any known; the rank files are for {KNOWN.label}"
        findings.append(Finding("engine-newer", message, warning=True))
    return RankLayout(trace, {release.name: release.label}, GPUS, findings)
