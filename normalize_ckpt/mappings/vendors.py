"""How vendors name the weights of the families that transformers renames in memory."""

import re
from functools import cache
from typing import NamedTuple


class Prefixes(NamedTuple):
    """Before the decoder's names, before a tower's or projector's, and before `lm_head`."""

    text: str
    towers: str
    head: str


NESTED_TEXT = "model.language_model."  # as transformers has held it in memory since 4.52
PLAIN = Prefixes("model.", "", "")
PREFIXES = {
    model_type: prefixes
    for prefixes, model_types in {
        Prefixes("language_model.model.", "", "language_model."): """
            aya_vision gemma3 got_ocr2 internvl llava llava_next llava_next_video llava_onevision
            kimi_k25 llama4 mistral3 paligemma vipllava""",
        PLAIN: "qwen2_vl qwen2_5_vl",
        Prefixes(NESTED_TEXT, "model.", ""): """
            cohere2_vision gemma4 glm4v glm4v_moe qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe""",
        Prefixes("thinker.model.", "thinker.", "thinker."): "qwen2_5_omni qwen3_omni_moe",
    }.items()
    for model_type in model_types.split()
}
_CONTAINERS = r"(?:thinker\.|model\.|language_model\.)*"
TEXT_EMBEDDING = re.compile(rf"({_CONTAINERS})embed_tokens\.weight")
DECODER = ("embed_tokens.", "layers.", "norm.", "embed_tokens_per_layer.", "per_layer_")
HEAD = re.compile(rf"{_CONTAINERS}(?=lm_head\.)")
TOWER = re.compile(
    rf"{_CONTAINERS}(?=(visual|vision_tower|audio_tower|multi_modal_projector|image_newline"
    r"|vision_model|mm_projector|embed_vision|embed_audio)\b)"
)
# transformers 5 saves a new tower of these types without its `vision_model` level.
TOWERS_WITH_A_LEVEL = ("clip_vision_model", "siglip_vision_model")
WITHOUT_LEVEL = re.compile(r"(?:model\.)?vision_tower\.(?!vision_model\.)")


class Experts(NamedTuple):
    """The block's name, and those of an expert's gate, up and down projections."""

    block: str
    gate: str
    up: str
    down: str

    def within(self, stack: str) -> tuple[str, ...]:
        """The projections whose rows make up one of transformers' stacks."""
        return tuple(getattr(self, part) for part in stack.split(".")[-1].split("_")[:-1])


EXPERTS = {
    model_type: experts
    for experts, model_types in {
        Experts("block_sparse_moe", "w1", "w3", "w2"): "mixtral minimax_m2",
        Experts("ffn", "w1", "w3", "w2"): "deepseek_v4",
        Experts("mixer", "", "up_proj", "down_proj"): "nemotron_h",
        Experts("mlp", "gate_proj", "up_proj", "down_proj"): """
            afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 flex_olmo glm4_moe
            glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe kimi_k25 olmoe qwen2_moe qwen3_moe
            qwen3_next qwen3_omni_moe solar_open""",
    }.items()
    for model_type in model_types.split()
}
# vLLM's loaders for these take the experts only one by one.
NEVER_FUSED = (
    "deepseek_v2", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe_lite", "glm_moe_dsa",
    "kimi_k25",
)  # fmt: skip
FUSED_EXPERTS = (".experts.gate_up_proj", ".experts.up_proj", ".experts.down_proj")
# Published fused as [experts, in, out]; transformers 5 saves [experts, out, in] under those names.
INPUTS_FIRST = ("qwen3_vl_moe",)

# transformers' classes that engines know under the vendor's name.
CLASSES = {"Kimi_K25ForConditionalGeneration": "KimiK25ForConditionalGeneration"}
# From transformers' names to the vendor's, in order. No rule changes a name of the vendor's.
# save_pretrained undoes only some of its renaming, so the rules take any mixture.
DEEPSEEK_V4 = {
    r"^model\.": "",
    r"^embed_tokens\b": "embed",
    r"^lm_head\b": "head",
    r"^hc_head\.hc_": "hc_head_",
    r"\.(attn|ffn)_hc\.": r".hc_\1_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attn",
    r"\.mlp\.": ".ffn.",
    r"\.sinks": ".attn_sink",
    r"attn\.norm\b": "attn.kv_norm",
    "q_a_norm": "q_norm",
    r"compressor\.indexer\.(?:scorer\.)?(?=weights_proj|q_b_proj)": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    r"compressor\.gate_proj": "compressor.wgate",
    "position_bias": "ape",
    r"\.(q_a|q_b|kv|o_a|o_b)_proj": r".w\1",
    "e_score_correction_bias": "bias",
    r"\.gate_proj\.": ".w1.",
    r"\.down_proj\.": ".w2.",
    r"\.up_proj\.": ".w3.",
}
GRANITE_MOE = {
    r"experts\.gate_up_proj$": "input_linear.weight",
    r"experts\.down_proj$": "output_linear.weight",
    r"router\.weight": "router.layer.weight",
}
_TOWER_LAYER = r"(vision_tower\.layers\.\d+\."
KIMI_K25 = {
    r"model\.blocks\.": "model.layers.",
    r"^model\.(?=vision_tower|mm_projector)": "",
    rf"{_TOWER_LAYER}(?:norm|mlp\.fc))1": r"\g<1>0",
    rf"{_TOWER_LAYER}(?:norm|mlp\.fc))2": r"\g<1>1",
    rf"{_TOWER_LAYER})attn\.proj": r"\1wo",
    rf"{_TOWER_LAYER})attn\.": r"\1",
    r"vision_tower\.layers": "vision_tower.encoder.blocks",
    r"vision_tower\.final_": "vision_tower.encoder.final_",
    r"encoder\.patch_embed": "patch_embed",
    r"pos_emb\.position_embeddings": "pos_emb.weight",
    r"mm_projector\.in_proj": "mm_projector.proj.0",
    r"mm_projector\.out_proj": "mm_projector.proj.2",
}
RENAMES = {
    model_type: rules
    for model_types, rules in {
        "deepseek_v4": DEEPSEEK_V4,
        "granitemoe granitemoehybrid granitemoeshared": GRANITE_MOE,
        "kimi_k25": KIMI_K25,
        "nemotron_h": {r"^model\.": "backbone.", r"\.embedding\.": ".embeddings."},
    }.items()
    for model_type in model_types.split()
}
# Engines take names with these starts, which are transformers', as well as the vendor's.
ALSO_READ = {"nemotron_h": "model."}
# transformers splits this projection of the tower, and reorders the rows of Q and K for its RoPE.
TOWER_QKV = {"kimi_k25": "wqkv"}


@cache
def _compiled(model_type: str) -> list[tuple[re.Pattern[str], str]]:
    return [(re.compile(old), new) for old, new in RENAMES.get(model_type, {}).items()]


def vendor_name(name: str, model_type: str) -> str:
    for old, new in _compiled(model_type):
        name = old.sub(new, name) if old.search(name) else name
    return name
