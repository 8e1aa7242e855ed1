"""Would this release of vLLM serve this model? Each rule is a function in `RULES`."""

import re
from collections.abc import Iterable

from normalize_ckpt.converters.quantized.listing import IN_BLOCK, exempted, list_modules, unexempted
from normalize_ckpt.converters.quantized.settings import read_settings
from normalize_ckpt.engines.vllm import quant_settings
from normalize_ckpt.engines.vllm.plain_modules import plain_modules
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.config_classes import language_sections, top_section
from normalize_ckpt.mappings.config_values import ACTIVATIONS
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.packings import KEY, method_of
from normalize_ckpt.mappings.release import KNOWN_RELEASES, Release, label, releases_with
from normalize_ckpt.mappings.vllm.classes import (
    KV_SHARED_SKIPPED_SINCE,
    class_of,
    uses_transformers_backend,
)
from normalize_ckpt.mappings.vllm.kernels import KERNELS, missing_kernel
from normalize_ckpt.mappings.vllm.limits import DOUBTED, Quantized
from normalize_ckpt.mappings.vllm.model_class import ModelClass
from normalize_ckpt.mappings.vllm.releases import ARCHITECTURES, QUANTIZATIONS, TRAITS
from normalize_ckpt.mappings.vllm.tables import FEWER_STAGES
from normalize_ckpt.model import TIED, Config, Model
from normalize_ckpt.options import Options
from normalize_ckpt.tensors import Gathered

CLASSIFIER = re.compile(r"ForSequenceClassification$")
# Names that configs give to methods which vLLM lists under another.
METHOD_ALIASES = {"auto-round": "inc", "compressed_tensors": "compressed-tensors"}
GLM_TEXT, GLM_VISION = "ChatGLMModel", "GLM4VForCausalLM"
CHAMELEON = "ChameleonForConditionalGeneration"
CHAMELEON_SPLITS_SINCE = (0, 6, 6)  # seen with both of its fixes; the wheels do not show the second


def served_architecture(model: Model, release: Release) -> str | None:
    """The name under which the engine has a class of its own for this model."""
    name = model.architecture or ""
    generator = CLASSIFIER.sub("ForCausalLM", name) if release.does("converts classifiers") else ""
    return next((n for n in (name, generator) if release.has(ARCHITECTURES, n)), None)


def _architecture(model: Model, options: Options, release: Release) -> None:
    if not release.is_known:
        known = f"{label(KNOWN_RELEASES[0])} to {label(KNOWN_RELEASES[-1])}"
        model.log.skipped(
            "engine-unjudged", f"{release} is outside the releases that this tool knows, {known}"
        )
    if (name := model.architecture) and not served_architecture(model, release):
        others = releases_with(ARCHITECTURES, name)
        wrong = f"{release} has no {name}"
        fix = f"use vLLM {others}" if others else "use transformers"
        split_chameleon = name == CHAMELEON and options.tp > 1
        if release.does("falls back to transformers") and not split_chameleon:
            message = f"{wrong}, and whether its Transformers backend can serve it is not known"
            model.log.skipped("architecture-unjudged", f"{message}; if not, {fix}", [name])
        else:
            model.log.unrepairable("architecture-unsupported", wrong, fix, [name])


def _chameleon(model: Model, options: Options, release: Release) -> None:
    fixed = release.version >= CHAMELEON_SPLITS_SINCE
    if model.model_type == "chameleon" and options.tp > 1 and not fixed:
        last = releases_with(ARCHITECTURES, CHAMELEON).partition(" to ")[2]
        model.log.unrepairable(
            "engine-bug",
            f"{release} cannot split Chameleon's per-head q_norm and k_norm of any checkpoint",
            f"use --tp 1, or vLLM {label(CHAMELEON_SPLITS_SINCE)} to {last}",
            [name for name in model.weights if "layers.0." in name and "_norm." in name],
        )


def _glm_vision(model: Model, options: Options, release: Release) -> None:
    """GLM-4V-9B was published under the text model's architecture."""
    if model.model_type != "chatglm" or not model.config.get("vision_config"):
        return
    tower = [name for name in model.weights if name.startswith("transformer.vision.")]
    if model.weights and not tower:
        del model.config["vision_config"]
        model.config["architectures"] = [GLM_TEXT]
        wrong = "the config describes a vision tower that the weights lack"
        model.log.repair("architecture-renamed", wrong, "removed vision_config", ["vision_config"])
    elif not release.does("reads GLM-4V"):
        raise InputError(
            f"{model.path}: {release} takes it for a text model, and cannot load its vision tower",
            f"convert it for vLLM {releases_with(ARCHITECTURES, GLM_VISION)}; "
            "or, for text alone, pass --text-only",
            "vision-unsupported",
            tower,
            ["--text-only"],
        )
    elif model.architecture != GLM_VISION and release.has(ARCHITECTURES, GLM_VISION):
        wrong = f"{model.architecture} cannot load the vision tower"
        model.config["architectures"] = [GLM_VISION]
        done = f"set architectures to {GLM_VISION}"
        model.log.repair("architecture-renamed", wrong, done, ["architectures"])


def _quantization(model: Model, options: Options, release: Release) -> None:
    if model.packed and (why := _unserved(model, read_settings(model), options.tp, release)):
        raise _needs_dequantize(model, f"{release} {why}", ["quantization_config"])


def _needs_dequantize(model: Model, why: str, subjects: Iterable[str]) -> InputError:
    message, fix = f"{model.path}: {why}", "pass --dequantize to get 16-bit weights"
    return InputError(message, fix, "quantization-unsupported", subjects, ["--dequantize"])


def _unserved(model: Model, settings: Config, tp: int, release: Release) -> str | None:
    if not (method := str(settings.get("quant_method") or "").lower()):
        return None
    if not any(release.has(QUANTIZATIONS, n) for n in (method, METHOD_ALIASES.get(method, ""))):
        others = releases_with(QUANTIZATIONS, method)
        return f"has no {method} quantization" + f" ({others} have it)" * bool(others)
    if method == "bitsandbytes" and tp > 1 and release.does("refuses split bitsandbytes"):
        return "cannot shard weights that bitsandbytes has quantized"
    if release.does("refuses activation order"):
        if settings.get("desc_act") and settings.get("group_size") != -1:
            return "refuses GPTQ with activation order (desc_act)"
        if any(name.endswith("weight_g_idx") for name in model.packed):
            return "refuses groups in activation order (actorder)"
    usual = settings.get("bits") in (4, 8) and settings.get("sym") is not False
    if method == "gptq" and not usual and not release.does("GPTQ of any kind"):
        return "has GPTQ only with symmetric codes of 4 or 8 bits"
    sparsity = settings.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("targets") and release.does("refuses sparsity"):
        return "refuses a sparsity_config"
    trait, own_class = f"{method} experts", model.model_type == "mixtral"
    experts = any(".experts." in name for name in model.packed)
    if experts and not own_class and trait in TRAITS and not release.does(trait):
        return f"has no experts quantized with {method} ({releases_with(TRAITS, trait)} have them)"
    return None


def runs_on_gpu(model: Model, options: Options, release: Release) -> None:
    gpu = options.gpu_arch
    if gpu and (scheme := missing_kernel(read_settings(model), release.series, gpu)):
        wrong = f"on {gpu}, the kernel that {release} chooses cannot run {scheme}"
        fix = f"pass --dequantize, or serve it on {', '.join(KERNELS[scheme].gpus)}"
        model.log.unrepairable("gpu-unsupported", wrong, fix, ["quantization_config"])


def _gguf(model: Model, options: Options, release: Release) -> None:
    if model.format != "gguf":
        return
    rows = model.config.get("vocab_size", 0)
    if not release.has(QUANTIZATIONS, "gguf"):
        model.log.repairable("gguf-unsupported", f"{release} does not read GGUF", [model.path.name])
    elif options.tp > 1 and rows % 64 and not release.does("pads GGUF"):
        padded = rows + -rows % 64
        sizes = f"{rows // options.tp} rows on each rank, but needs {padded // options.tp}"
        wrong = f"{release} does not pad a GGUF file's vocabulary: it would get {sizes}"
        model.log.repairable("gguf-unpadded", wrong, ["token_embd.weight"])
    else:
        message = f"{release} loads only some GGUF files, and this one was not checked"
        model.log.skipped("gguf-unjudged", message)


def engine_class(model: Model, release: Release) -> tuple[Architecture, ModelClass] | None:
    architecture = architecture_of(model) if model.weights and not model.log.refusals else None
    model_class = architecture and class_of(architecture, release.series)
    return (architecture, model_class) if architecture and model_class else None


def _tied_head(model: Model, options: Options, release: Release) -> None:
    if not (tie := model.tie):
        return
    if (known := engine_class(model, release)) and known[1].ties == "cannot":
        model.config[TIED] = False
    elif model.model_type not in ("llama", "mistral") or release.does("ties Llama's head"):
        return
    model.tie = None
    if model.weights[tie.head] is model.weights[tie.embedding]:  # it is stored only once
        wrong = f"{release} does not tie lm_head to the embedding"
        model.log.repair(
            "head-written", wrong, f"wrote {tie.head} as a copy of the tied embedding", [tie.head]
        )


def _class_fits(model: Model, options: Options, release: Release) -> None:
    known = engine_class(model, release)
    if known and (why := known[1].misfit(known[0], bool(model.tie))):
        wrong = f"{model.architecture} of {release} {why}"
        fix = "serve it with --model-impl transformers"
        model.log.unrepairable("engine-differs", wrong, fix, [str(model.architecture)])


def _stages_fit(model: Model, options: Options, release: Release) -> None:
    known, pp = engine_class(model, release), options.parallel.pp
    if known and pp <= known[0].layers and not known[1].takes_stages(known[0], pp):
        wrong = f"{model.architecture} of {release} cannot load this model in {pp} stages"
        model.log.unrepairable("engine-bug", wrong, FEWER_STAGES, [str(model.architecture)])


def _unread_weights(model: Model, options: Options, release: Release) -> None:
    old = release.series < KV_SHARED_SKIPPED_SINCE and model.model_type.startswith("gemma4")
    if not old or model.log.refusals or not model.weights or not (own := architecture_of(model)):
        return
    # The loader overlooks missing projections, which need not be made up in a quantized form.
    rows = [row for row in own.omitted() if not model.packed or len(row.shape) == 1]
    if names := [row.name for row in rows]:
        dtype = model.weights[own.embedding].dtype
        model.weights |= {row.name: Gathered(dtype, row.shape) for row in rows}
        wrong = f"{release} requires {some(names)}, though the model never reads it"
        model.log.repair("unread-added", wrong, f"wrote zeros for {some(names)}", names)


def _activation(model: Model, options: Options, release: Release) -> None:
    text, known = language_sections(top_section(model.config))[-1], engine_class(model, release)
    chosen = text.get("hidden_act") if "activation:hidden_act" in text.declared.traits else None
    other = chosen != "silu" and chosen in ACTIVATIONS
    if known and other and not uses_transformers_backend(known[0], release.series):
        wrong = f"{model.architecture} of {release} has only silu for hidden_act, not {chosen}"
        fix = "serve it with --model-impl transformers"
        model.log.unrepairable("engine-differs", wrong, fix, ["hidden_act"])


def _partly_quantized(model: Model, options: Options, release: Release) -> None:
    if not (known := engine_class(model, release)) or not (quantized := Quantized.of(known[0])):
        return
    if quantized.is_among(DOUBTED):
        message = f"{release} may not load {model.architecture} in this form of {method_of(model)}"
        model.log.skipped("tensors-unjudged", f"{message}; pass --engine-python to ask it")
    if pair := quantized.mixed(known[1]):
        why = f"{release} fuses {pair[0]} with {pair[1]}, and only one is quantized"
        raise _needs_dequantize(model, why, pair)
    if modules := exempted(model):
        wrong = f"quantization_config exempts {some(modules)}, whose weights are quantized"
        fix = "correct it, or pass --dequantize"
        model.log.unrepairable("quantization-exempted", wrong, fix, modules)
    elif modules := unexempted(model, [*quantized.expected(), *quantized.towers(surely=True)]):
        wrong = f"{release} would load the unquantized {some(modules)} as quantized"
        model.log.repairable("modules-listed", f"{wrong}: the config does not exempt it", modules)
        list_modules(model)
    elif quantized.is_misguessed(release.series):
        wrong = f"{release} would load quantized modules as unquantized: the config lists none"
        model.log.repairable(
            "modules-listed", wrong, [IN_BLOCK if method_of(model) == "gptq" else KEY]
        )
        list_modules(model)
    elif modules := unexempted(model, quantized.towers(surely=False)):
        message = f"{release} may load the unquantized {some(modules)} as quantized"
        model.log.skipped("tensors-unjudged", f"{message}: the config does not exempt it", modules)


RULES = (
    _glm_vision,
    _architecture,
    _chameleon,
    _quantization,
    quant_settings.newer_settings,
    quant_settings.ignored_transforms,
    quant_settings.misread_zero_points,
    plain_modules,
    runs_on_gpu,
    _gguf,
    _tied_head,
    _class_fits,
    _stages_fit,
    _unread_weights,
    _activation,
    _partly_quantized,
)
