"""Would SGLang serve this model, and from which rank files?"""

from collections.abc import Sequence

from normalize_ckpt.engines.base import Engine, Flags, Rule
from normalize_ckpt.engines.rank_layout import RankLayout, headers_of
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.names import is_pooled
from normalize_ckpt.mappings.sglang import (
    CLASSES,
    FREE_HEADS,
    NAME,
    RELEASE,
    SglangClass,
    stage_layers,
)
from normalize_ckpt.mappings.vllm.layouts import Serving, rank_layouts
from normalize_ckpt.mappings.vllm.model_class import GPUS
from normalize_ckpt.mappings.vllm.tables import NoRanksError
from normalize_ckpt.model import TIED, Model
from normalize_ckpt.options import Options
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.trace import Trace


class Sglang(Engine):
    name, title, newest = NAME, "SGLang", RELEASE
    launch, needs_record = ("sglang", "serve", "--model-path"), True
    overlooked = frozenset({
        "config-respelled", "tokenizer-respelled", "template-copied", "consolidated-differs",
        "desc-act-cleared",
    })  # fmt: skip

    def rules(self) -> Sequence[Rule]:
        own = self._unjudged, _config, _tied_head, _class_fits, _parallel
        return *own, self.rename_scales, self.exempt_plain_projections, *super().rules()

    def require_paddable_heads(self, architecture: Architecture) -> str | None:
        free = architecture.model.architecture in FREE_HEADS
        return None if free else super().require_paddable_heads(architecture)

    def rank_layout(self, model: Model, options: Options) -> RankLayout:
        own, architecture, dtype = _class_of(model), architecture_of(model), model.declared_dtype
        if self.version < RELEASE:
            raise NoRanksError(f"no rank layout is known for releases before {KNOWN}")
        if model.packed:
            why = f"it is quantized, and {KNOWN} would need it in a GPU kernel's format"
            raise NoRanksError(why)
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
        parallel = options.parallel
        serving = Serving(own.model_class, parallel, dtype, bool(model.tie), divide=stage_layers)
        trace = Trace(headers_of(model), parallel, rank_layouts(architecture, serving), {})
        findings = [Finding("split", f"sharded the model for {parallel}, with fused projections")]
        if not self.is_known:
            message = f"{self} is newer than this tool knows; the rank files are for {KNOWN.label}"
            findings.append(Finding("engine-newer", message, warning=True))
        return RankLayout(trace, {self.name: self.label}, GPUS, findings)

    def rank_file(self, parallel: Parallel, gpu: int, part: int) -> str:
        """Its files are numbered by global rank, across pipeline stages."""
        return super().rank_file(Parallel(parallel.size), gpu, part)

    def parallel_flags(self, parallel: Parallel) -> Flags:
        flags: Flags = {"tp-size": parallel.tp}
        flags |= {"pp-size": parallel.pp} if parallel.pp > 1 else {}
        return flags | ({"ep-size": parallel.tp} if parallel.ep else {})

    def rank_flags(self, model: Model, parallel: Parallel) -> Flags:
        own = _class_of(model)
        return {**super().rank_flags(model, parallel), **(own.flags if own else {})}

    def _unjudged(self, model: Model, options: Options) -> None:
        if not self.is_known:
            model.log.skipped(
                "engine-unjudged", f"this tool does not know {self}, and judges it as {KNOWN}"
            )
        if (name := model.architecture) and not _class_of(model):
            message = f"whether {self} loads {name} is not known"
            model.log.skipped("architecture-unjudged", message, [name])
        if model.packed:
            message = f"which quantizations {self} loads is not known"
            model.log.skipped("quantization-unjudged", message)
        if model.format == "gguf":
            message = f"{self} loads only some GGUF files, and this one was not checked"
            model.log.skipped("gguf-unjudged", message)


KNOWN = Sglang(RELEASE)


def _class_of(model: Model) -> SglangClass | None:
    return CLASSES.get(model.architecture or "")


def _config(model: Model, options: Options) -> None:
    needs = own.needs if (own := _class_of(model)) else {}
    if keys := [key for key in needs if key not in model.config]:
        model.config |= {key: needs[key] for key in keys}
        wrong = f"the config lacks {some(keys)}, which {KNOWN} needs and has no default for"
        model.log.repair("config-completed", wrong, f"added {some(keys)} to the config", keys)


def _misfit(model: Model) -> str | None:
    own, architecture = _class_of(model), architecture_of(model)
    why = own and architecture and own.misfit(architecture, bool(model.tie))
    return f"{model.architecture} of {KNOWN} {why}" if why else None


def _class_fits(model: Model, options: Options) -> None:
    if wrong := _misfit(model):
        fix = "serve it with another engine"
        model.log.unrepairable("engine-differs", wrong, fix, [str(model.architecture)])


def _tied_head(model: Model, options: Options) -> None:
    if not (tie := model.tie) or not (own := _class_of(model)):
        return
    split_by_pp = options.parallel.pp > 1 and own.staged and not own.across
    if own.model_class.ties == "cannot" or split_by_pp:
        model.tie, model.config[TIED] = None, False
        wrong = f"{KNOWN} does not tie lm_head to the embedding at {options.parallel}"
        model.log.repair(
            "head-written", wrong, f"wrote {tie.head} as a copy of the tied embedding", [tie.head]
        )


def _parallel(model: Model, options: Options) -> None:
    tp, pp, ep = options.parallel
    if pp > 1 and (own := _class_of(model)) and not own.staged:
        message = f"{model.path}: {model.architecture} of {KNOWN} has no pipeline stages"
        raise InputError(message, "leave out --pp", "pp-unsupported", ["architectures"])
    architecture = architecture_of(model)
    if ep and architecture and (experts := architecture.axes.get("experts")) and experts.units % tp:
        message = f"{model.path}: TP {tp} does not divide its {experts.units} experts"
        fix = "leave out --ep, or use a --tp that divides them"
        raise InputError(message, fix, "tp-indivisible", [experts.noun])
