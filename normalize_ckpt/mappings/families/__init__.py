"""The table of each architecture that has one."""

from normalize_ckpt.mappings.architectures import Architecture, Family
from normalize_ckpt.mappings.families import (
    deepseek_v4,
    dense,
    gemma4,
    hybrid,
    llama4,
    moe,
    qwen_vl,
    vision,
)
from normalize_ckpt.mappings.names import embedding_of, head_of
from normalize_ckpt.model import Model

FAMILIES = {
    "LlamaForCausalLM": dense.LLAMA,
    "MistralForCausalLM": dense.MISTRAL,
    "GraniteForCausalLM": dense.GRANITE,
    "Qwen2ForCausalLM": dense.QWEN2,
    "Qwen3ForCausalLM": dense.QWEN3,
    "Ministral3ForCausalLM": dense.MINISTRAL3,
    "Olmo2ForCausalLM": dense.OLMO2,
    "Olmo3ForCausalLM": dense.OLMO3,
    "Phi3ForCausalLM": dense.PHI3,
    "Gemma2ForCausalLM": dense.GEMMA2,
    "Gemma3ForCausalLM": dense.GEMMA3,
    "GPT2LMHeadModel": dense.GPT2,
    "GlmForCausalLM": dense.GLM,
    "Glm4ForCausalLM": dense.GLM4,
    "MixtralForCausalLM": moe.MIXTRAL,
    "Qwen2MoeForCausalLM": moe.QWEN2_MOE,
    "Qwen3MoeForCausalLM": moe.QWEN3_MOE,
    "DeepseekV2ForCausalLM": moe.DEEPSEEK_V2,
    "DeepseekV3ForCausalLM": moe.DEEPSEEK_V3,
    "DeepseekV32ForCausalLM": moe.DEEPSEEK_V32,
    "DeepseekV4ForCausalLM": deepseek_v4.DEEPSEEK_V4,
    "Glm4MoeForCausalLM": moe.GLM_MOE,
    "Glm4MoeLiteForCausalLM": moe.GLM_MOE_LITE,
    "GlmMoeDsaForCausalLM": moe.GLM_5,
    "MiniMaxM2ForCausalLM": moe.MINIMAX_M2,
    "GptOssForCausalLM": moe.GPT_OSS,
    "Llama4ForCausalLM": llama4.TEXT,
    "Gemma4ForCausalLM": gemma4.TEXT,
    "Qwen3NextForCausalLM": hybrid.QWEN3_NEXT,
    "Qwen3_5ForCausalLM": hybrid.QWEN3_5,
    "Qwen3_5MoeForCausalLM": hybrid.QWEN3_5_MOE,
    "NemotronHForCausalLM": hybrid.NEMOTRON_H,
    "GraniteMoeHybridForCausalLM": hybrid.GRANITE_4,
    "Gemma3ForConditionalGeneration": vision.GEMMA3,
    "Qwen2_5_VLForConditionalGeneration": qwen_vl.QWEN2_5_VL,
    "Qwen3VLForConditionalGeneration": qwen_vl.QWEN3_VL,
    "Qwen3VLMoeForConditionalGeneration": qwen_vl.QWEN3_VL_MOE,
    "Qwen3_5ForConditionalGeneration": qwen_vl.QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": qwen_vl.QWEN3_5_MOE,
    "Gemma4ForConditionalGeneration": gemma4.GEMMA4,
    "Llama4ForConditionalGeneration": llama4.LLAMA4,
    "KimiK25ForConditionalGeneration": vision.KIMI_K25,
    "ChameleonForConditionalGeneration": vision.CHAMELEON,
}
LLAVA_TEXTS = {family.model_type: family for family in (dense.LLAMA, dense.MISTRAL, dense.QWEN2)}


def _llava(model: Model) -> Family | None:
    text, tower = (model.config.get(key) for key in ("text_config", "vision_config"))
    if not isinstance(text, dict) or not isinstance(tower, dict):
        return None
    family = LLAVA_TEXTS.get(str(text.get("model_type", "llama")))
    encoder = str(tower.get("model_type", "clip_vision_model"))
    return vision.llava(family, encoder) if family and encoder in vision.ENCODERS else None


def _mistral3(model: Model) -> Family | None:
    texts = {family.model_type: family for family in (dense.MISTRAL, dense.MINISTRAL3)}
    family = texts.get(str(model.text_config.get("model_type", "mistral")))
    return vision.mistral3(family) if family else None


def _chatglm(model: Model) -> Family | None:
    """GLM-4V goes by either name. So do the first ChatGLM, and forms that nobody published."""
    config = model.config
    usual = config.get("rmsnorm", True) and config.get("post_layer_norm", True)
    if "ffn_hidden_size" not in config or config.get("quantization_bit") or not usual:
        return None
    tower = any(name.startswith(vision.GLM_TOWER) for name in model.weights)
    has_vision = config.get("vision_config") and (tower or not model.weights)
    return vision.GLM_4V if has_vision else dense.CHATGLM


# Architectures whose table depends on more than the name.
CHOSEN = {
    "LlavaForConditionalGeneration": _llava,
    "Mistral3ForConditionalGeneration": _mistral3,
    "ChatGLMModel": _chatglm,
    "ChatGLMForConditionalGeneration": _chatglm,
    "GLM4VForCausalLM": _chatglm,
}


def family_of(model: Model) -> Family | None:
    name = model.architecture or ""
    return CHOSEN[name](model) if name in CHOSEN else FAMILIES.get(name)


def architecture_of(model: Model) -> Architecture | None:
    family = family_of(model)
    return Architecture(family, model) if family else None


def embedding_and_head(model: Model) -> tuple[str | None, str | None]:
    """The names of the embedding and the head, which a table knows even where they are absent."""
    family = family_of(model)
    return family.ends(model) if family else (embedding_of(model), head_of(model))
