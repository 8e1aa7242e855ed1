"""The language model inside each multimodal model. Every entry is proved by logits."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from normalize_ckpt.mappings.families.vision import TEXT_DEFAULTS


class Decoder(NamedTuple):
    """The class that runs it alone.

    `assumed` is what the nested config takes for granted and that class would not; None stands for
    the hidden size over the heads. `fixed` is what the wrapper does whatever the config says.
    """

    model_type: str
    architecture: str
    assumed: Mapping[str, Any] = {}
    fixed: Mapping[str, Any] = {}


def _itself(model_type: str, architecture: str) -> dict[str, Decoder]:
    return {model_type: Decoder(model_type, architecture, TEXT_DEFAULTS.get(model_type, {}))}


QWEN2_VL = Decoder(
    "qwen2",
    "Qwen2ForCausalLM",
    {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80},
)
QWEN3_VL = {"rope_theta": 5e5, "max_position_embeddings": 128000}
GLM_VL = {"head_dim": None, "rms_norm_eps": 1e-5}
# By the model type of the nested config. Granite and Cohere are absent because their wrappers in
# transformers leave out the factor on the logits, and those in vLLM do not.
DECODERS = {
    **_itself("llama", "LlamaForCausalLM"),
    **_itself("mistral", "MistralForCausalLM"),
    **_itself("ministral3", "Ministral3ForCausalLM"),
    **_itself("qwen2", "Qwen2ForCausalLM"),
    **_itself("qwen3", "Qwen3ForCausalLM"),
    **_itself("gemma3_text", "Gemma3ForCausalLM"),
    **_itself("qwen3_5_text", "Qwen3_5ForCausalLM"),
    **_itself("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"),
    **_itself("gemma4_text", "Gemma4ForCausalLM"),
    **_itself("llama4_text", "Llama4ForCausalLM"),
    **_itself("deepseek_v3", "DeepseekV3ForCausalLM"),
    **_itself("chatglm", "ChatGLMModel"),
    "qwen2_vl_text": QWEN2_VL,
    "qwen2_5_vl_text": QWEN2_VL,
    "qwen3_vl_text": Decoder("qwen3", "Qwen3ForCausalLM", QWEN3_VL),
    "qwen3_vl_moe_text": Decoder(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        QWEN3_VL | {"head_dim": None, "num_key_value_heads": 16, "num_experts_per_tok": 4},
        {"norm_topk_prob": True},
    ),
    "glm4v_text": Decoder(
        "glm4",
        "Glm4ForCausalLM",
        GLM_VL | {"partial_rotary_factor": 1.0, "max_position_embeddings": 32768},
        {"attention_bias": True},
    ),
    "glm4v_moe_text": Decoder(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        GLM_VL | {"attention_bias": True, "max_position_embeddings": 65536},
        {"use_qk_norm": False},
    ),
}
# Most of transformers' wrappers ignore this, and vLLM's obey it.
DISPUTED = ("final_logit_softcapping",)


class Wrapper(NamedTuple):
    """The type of its `decoder`, unless it is `free` to hold any. It may be `tied` by default.

    Engines have a class of their own for one that is `published_with_code`.
    """

    decoder: str
    free: bool = False
    tied: bool = False
    disputed: tuple[str, ...] = DISPUTED
    published_with_code: bool = False


WRAPPERS = {
    model_type: wrapper
    for wrapper, model_types in {
        Wrapper("llama", free=True): """
            idefics3 llava llava_next llava_next_video smolvlm video_llava vipllava voxtral""",
        Wrapper("qwen2", free=True): "llava_onevision qwen2_audio",
        Wrapper("qwen2", free=True, tied=True): "got_ocr2 internvl",
        Wrapper("mistral", free=True, tied=True): "mistral3",
        Wrapper("gemma3_text", tied=True): "gemma3",
        Wrapper("gemma4_text", tied=True, disputed=()): "gemma4",
        Wrapper("deepseek_v3", published_with_code=True): "kimi_k25",
        Wrapper("chatglm"): "chatglm",
    }.items()
    for model_type in model_types.split()
} | {
    model_type: Wrapper(f"{model_type}_text")
    for model_type in (
        *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        *("glm4v", "glm4v_moe", "llama4"),
    )
}
CROSS_ATTENTION = "its decoder has cross-attention layers, which no text-only architecture has"
INSEPARABLE = {
    "chameleon": (
        "image tokens are in the same vocabulary, and no text-only model has its per-head QK norms"
    ),
    "paligemma": "it attends to its whole prompt in both directions, unlike any text-only model",
    "idefics": CROSS_ATTENTION,
    "mllama": CROSS_ATTENTION,
}

_CONTAINERS = r"(?:model\.|language_model\.|text_model\.)*"
DECODER = re.compile(rf"{_CONTAINERS}(?=(embed_tokens|layers|norm|rotary_emb)\.|\w*per_layer)")
HEAD = re.compile(rf"{_CONTAINERS}(?=lm_head\.)")
TOWER = re.compile(
    r"(model\.)?(visual|(vision|audio|image|video)_tower|vision_model|multi_modal_projector"
    r"|mm_projector|embed_(vision|audio)|connector|image_newline)\b|transformer\.vision\b"
)
# What gives away a tower of a kind that is not listed, in a config's key or a weight's name.
ANY_TOWER = re.compile(r"(^|\.)(mm_)?(vis(ion|ual)|audio|speech|image|img|vq)(_|\.|model|$)")
# The wrapper's keys in a config that is not nested.
WRAPPER_KEY = re.compile(r"(vision|audio|image|video|[be]oi)_.*|_name_or_path")
# Where the wrapper's config has these, they are what loaders go by.
OUTER_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "transformers_version")
MROPE_KEYS = ("mrope_section", "mrope_interleaved")
# The decoder's path in a module's name or pattern, as quantization settings have them.
NESTING = re.compile(r"language_model|text_model")
NESTED_HEAD = re.compile(r"(model\\?\.)?language_model\\?\.(?=lm_head)")
NESTED_DECODER = re.compile(
    r"(model\\?\.)?(language|text)_model(\\?\.model)?(?=\\?\.(layers|embed_tokens|norm|per_layer)|$)"
)
