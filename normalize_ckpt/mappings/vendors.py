"""How vendors name the weights of the families that transformers renames in memory."""

import re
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
            mistral3 paligemma vipllava""",
        PLAIN: "qwen2_vl qwen2_5_vl",
        Prefixes(NESTED_TEXT, "model.", ""): """
            cohere2_vision glm4v glm4v_moe qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe""",
        Prefixes("thinker.model.", "thinker.", "thinker."): "qwen2_5_omni qwen3_omni_moe",
    }.items()
    for model_type in model_types.split()
}
_CONTAINERS = r"(?:thinker\.|model\.|language_model\.)*"
TEXT_EMBEDDING = re.compile(rf"({_CONTAINERS})embed_tokens\.weight")
DECODER = ("embed_tokens.", "layers.", "norm.")
HEAD = re.compile(rf"{_CONTAINERS}(?=lm_head\.)")
TOWER = re.compile(
    rf"{_CONTAINERS}(?=(visual|vision_tower|audio_tower|multi_modal_projector|image_newline)\b)"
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


EXPERTS = {
    model_type: experts
    for experts, model_types in {
        Experts("block_sparse_moe", "w1", "w3", "w2"): "mixtral",
        Experts("mlp", "gate_proj", "up_proj", "down_proj"): """
            afmoe cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 flex_olmo glm4_moe
            glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe olmoe qwen2_moe qwen3_moe qwen3_next
            qwen3_omni_moe solar_open""",
    }.items()
    for model_type in model_types.split()
}
FUSED_EXPERTS = (".experts.gate_up_proj", ".experts.down_proj")
# Published fused as [experts, in, out]; transformers 5 saves [experts, out, in] under those names.
INPUTS_FIRST = ("qwen3_vl_moe",)
