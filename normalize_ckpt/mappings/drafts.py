"""Draft (MTP) layers: the config keys that declare them, and the names of their tensors.

Only speculative decoding runs them. Each is a decoder layer like the model's own, with a few more
modules that join the next token's embedding to the hidden state. This needs no family's table.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

from normalize_ckpt.model import Model

MOST_DRAFTS = 64  # a damaged config must not make an endless list
NEXTN = "num_nextn_predict_layers"
ROOTS = ("model.", "language_model.model.", "model.language_model.")
APART = "mtp."
# Shapes, in multiples of the hidden size.
NORM, SQUARE, JOINING = (1,), (1, 1), (1, 2)
JOINERS = {"enorm.weight": NORM, "hnorm.weight": NORM, "eh_proj.weight": JOINING}


class Drafts(NamedTuple):
    """`key` has the number of draft layers, and a `switch` goes off when there are none.

    They are stored `apart`, under `mtp.`, or else are numbered on from the model's last layer.
    `own` has the tensors that no decoder layer has, with their shapes where those are simple.
    `optional` matches the modules that a layer of the model may have and a draft lack.
    """

    key: str
    own: Mapping[str, tuple[int, ...] | None]
    apart: bool = False
    optional: str = "$^"
    switch: str = ""


DEEPSEEK = Drafts(NEXTN, JOINERS | {"shared_head.norm.weight": NORM})
DEEPSEEK_V4 = Drafts(
    NEXTN,
    dict.fromkeys(("enorm.weight", "hnorm.weight", "norm.weight"), NORM)
    | dict.fromkeys(("e_proj.weight", "h_proj.weight"), SQUARE)
    | dict.fromkeys(("hc_head_fn", "hc_head_base", "hc_head_scale")),
    apart=True,
    optional="compressor|indexer|tid2eid",
)
QWEN3_NEXT = Drafts(
    NEXTN,
    dict.fromkeys(("pre_fc_norm_embedding.weight", "pre_fc_norm_hidden.weight"), NORM)
    | {"norm.weight": NORM, "fc.weight": JOINING},
    apart=True,
)
QWEN3_5 = QWEN3_NEXT._replace(key="mtp_num_hidden_layers")
# One draft layer is several blocks, such as attention and then experts.
NEMOTRON = Drafts(NEXTN, JOINERS | {"final_layernorm.weight": NORM}, apart=True)
# The published models declare drafts and have none. vLLM skips them, and has no class to run them.
MINIMAX = Drafts("num_mtp_modules", JOINERS, switch="use_mtp")

# By the language model's type, or by the class that several types share.
DRAFTS = {
    name: drafts
    for names, drafts in {
        "deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 glm4_moe glm4_moe_lite glm_moe_dsa": DEEPSEEK,
        "DeepseekV2ForCausalLM DeepseekV3ForCausalLM": DEEPSEEK,
        "deepseek_v4": DEEPSEEK_V4,
        "qwen3_next": QWEN3_NEXT,
        "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text": QWEN3_5,
        "nemotron_h": NEMOTRON,
        "minimax_m2": MINIMAX,
    }.items()
    for name in names.split()
}
# A draft may store the model's embedding and head again, under these names.
COPIES = ("embed_tokens.weight", "shared_head.head.weight")


def drafts_of(model: Model) -> Drafts | None:
    names = model.text_config.get("model_type"), model.model_type, model.architecture
    return next(filter(None, (DRAFTS.get(str(name)) for name in names)), None)


def declared_drafts(model: Model) -> int | None:
    """None if the config does not say. Qwen3-Next's does not, and vLLM then expects one."""
    drafts = drafts_of(model)
    number = model.text_config.get(drafts.key) if drafts else None
    return number if type(number) is int and 0 <= number <= MOST_DRAFTS else None


def draft_prefixes(model: Model, least: int = 0) -> tuple[str, ...]:
    """What the names of its draft tensors start with: those that the config declares, and any
    that their own tensors give away. `least` is for a model that is to get so many.
    """
    drafts, depth = drafts_of(model), model.text_config.get("num_hidden_layers")
    if drafts and drafts.apart:
        return (APART,)
    if not drafts or type(depth) is not int:
        return ()
    root = next((r for r in ROOTS if f"{r}embed_tokens.weight" in model.weights), ROOTS[0])
    layers = [f"{root}layers.{depth + i}." for i in range(MOST_DRAFTS)]
    found = takewhile(lambda layer: any(layer + end in model.weights for end in drafts.own), layers)
    return tuple(layers[: max(least, declared_drafts(model) or 0, len(list(found)))])


def draft_names(model: Model) -> list[str]:
    prefixes = draft_prefixes(model)
    return [name for name in model.weights if name.startswith(prefixes)] if prefixes else []
