"""Modules that vLLM builds unquantized whatever the settings say, and routers that it does not."""

import re
from dataclasses import replace

from normalize_ckpt.converters.quantized.layers import UndecodableError, find_layers
from normalize_ckpt.converters.quantized.listing import exempt, is_exempt, is_passed_over
from normalize_ckpt.converters.quantized.settings import read_settings
from normalize_ckpt.converters.quantized.settle import dequantize_modules
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.families import architecture_of, family_of
from normalize_ckpt.mappings.packings import FP8, method_of, settings_of
from normalize_ckpt.mappings.release import Release
from normalize_ckpt.mappings.vllm.limits import is_built_plain
from normalize_ckpt.model import Model
from normalize_ckpt.options import Options

ROUTER = re.compile(r"(.*)\.(gate|router|shared_expert_gate)\.weight")
# By the language model's type: the first release whose class builds its router as the settings say.
QUANTIZES_ROUTER_SINCE = {
    **dict.fromkeys(("arctic", "k2_horizon", "lfm2_moe"), (0, 0, 0)),
    **dict.fromkeys(("qwen3_moe", "qwen3_vl_moe_text", "qwen3_omni_moe"), (0, 10, 1)),
}
# These do so only for auto-round.
QUANTIZES_AUTO_ROUND_SINCE = dict.fromkeys(
    ("qwen3_next", "qwen3_5_moe_text", "qwen4_exp_text"), (0, 35, 0)
)
PLAIN_FOR_GPTQ = (0, 10, 2)  # this one release makes an exception of GPTQ, unless by auto-round
GUESSES_SINCE = (0, 11, 1)  # which modules GPTQ and AWQ have quantized, from the files' headers
COMPRESSED_EMBEDDINGS_SINCE = (0, 23, 0)


def plain_modules(model: Model, options: Options, release: Release) -> None:
    if not model.packed or model.log.refusals:
        return
    outside = {name: w for name, w in model.weights.items() if ".experts." not in name}
    routers, layers = _routers(model), find_layers(replace(model, weights=outside), True)
    quantizable = [name for name in routers if _follows_settings(model, name, release)]
    exempted = is_exempt(model)
    plain = [name for name in routers if name not in quantizable or exempted(_module(name))]
    fp8 = {name for name, weight in outside.items() if weight.dtype in FP8}
    known = layers if family_of(model) else ()
    plain += (name for name in known if is_built_plain(name, name in fp8))
    if wrong := [name for name in (*plain, *_plain_ends(model, release)) if name in layers]:
        modules = list(map(_module, wrong))
        what = "the router" if wrong[0] in routers else "the module"
        why = f"{release} builds {what} {some(modules)} unquantized, but it is stored quantized"
        try:
            dequantize_modules(model, {name: layers[name] for name in wrong})
        except UndecodableError:
            fix = "quantize the model again without those modules"
            model.log.refuse_unless_allowed(
                "module-quantized", f"{model.path}: {why}", fix, modules
            )
            return
        if method_of(model) != "gptq":  # whose rules only vLLM reads, and it needs none here
            exempt(model, modules)
        done = f"dequantized {some(modules)}, which {release} builds unquantized"
        model.log.repair("module-quantized", why, done, modules)
    passed_over = is_passed_over(model, guesses=release.version >= GUESSES_SINCE)
    stored_plain = (_module(name) for name in quantizable if name not in layers)
    if modules := [m for m in stored_plain if not exempted(m) and not passed_over(m)]:
        exempt(model, modules)
        why = f"{release} would load the unquantized router {some(modules)} as quantized"
        done = f"added {some(modules)} to the modules that the config exempts"
        model.log.repair("modules-listed", f"{why}: the config does not exempt it", done, modules)


def _module(weight: str) -> str:
    return weight.removesuffix(".weight")


def _routers(model: Model) -> list[str]:
    """By the name of the plain weight. A gate with no experts beside it is something else."""
    blocks = {name.partition(".experts.")[0] for name in model.weights if ".experts." in name}
    modules = dict.fromkeys(n.rpartition(".")[0] for n in model.weights if ".experts." not in n)
    found = (ROUTER.fullmatch(f"{module}.weight") for module in modules)
    return [match[0] for match in found if match and match[1] in blocks]


def _follows_settings(model: Model, router: str, release: Release) -> bool:
    method, kind = method_of(model), str(model.text_config.get("model_type"))
    since = QUANTIZES_ROUTER_SINCE.get(kind)
    if method == "auto-round":
        since = since or QUANTIZES_AUTO_ROUND_SINCE.get(kind)
    elif method == "gptq" and release.version == PLAIN_FOR_GPTQ:
        since = since if settings_of(model).get("autoround_version") else None
    return bool(since and release.version >= since and "shared_expert_gate" not in router)


def _plain_ends(model: Model, release: Release) -> list[str]:
    """The embedding and the head, where the method has no quantized form of them."""
    if not (architecture := architecture_of(model)):
        return []
    settings = read_settings(model)
    method = settings.get("quant_method", "")
    head = method == "fp8" or (method in ("gptq", "awq") and not settings.get("lm_head"))
    early = method == "compressed-tensors" and release.version < COMPRESSED_EMBEDDINGS_SINCE
    embedding = method == "fp8" or early
    return [] if model.tie else [architecture.head] * head + [architecture.embedding] * embedding
