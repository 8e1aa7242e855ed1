"""mlx-lm's models: how they differ from Hugging Face's, by what each one's `sanitize` does."""

from normalize_ckpt.mappings.architectures import Family
from normalize_ckpt.mappings.arrangements import Arrangement

FORMAT = "an MLX model"
# The model types that it holds as they are, but for stacking their experts.
ALIKE = (
    "llama", "mistral", "ministral3", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text",
    "phi", "phi3", "glm", "glm4", "granite", "olmo2", "olmo3", "smollm3", "cohere",
    "cohere2", "starcoder2", "stablelm", "exaone4", "ernie4_5", "helium", "seed_oss", "nemotron",
    "hunyuan_v1_dense", "qwen2_moe", "qwen3_moe", "olmoe", "glm4_moe", "deepseek_v2",
)  # fmt: skip
# Those with other changes, which their family's table undoes.
CHANGED = (
    "gpt2", "mixtral", "minimax_m2", "gpt_oss", "deepseek_v3", "deepseek_v32", "kimi_k2",
    "glm4_moe_lite", "glm_moe_dsa", "nemotron_h", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text",
    "gemma4_text", "llama4_text",
)  # fmt: skip
# Those of which it keeps only the language model.
WRAPPERS = (
    "gemma3", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe",
    "gemma4", "llama4", "kimi_k25",
)  # fmt: skip
RESPELLED = {
    r"^language_model\.": "",
    r"\.switch_mlp\.fc1\b": ".experts.up_proj",  # Nemotron-H's
    r"\.switch_mlp\.fc2\b": ".experts.down_proj",
    r"\.(switch_mlp|experts\.switch_glu)\.": ".experts.",
}
# Of the families whose norms are zero-centred, those to whose norms it does not add 1.
CENTRED = ("gemma2", "gemma3", "gemma3_text")

MIXTRAL = "block_sparse_moe.experts.{expert}"


def _stacks(block: str, part: str = "weight", ending: str = "") -> dict[str, str]:
    """The two tensors that hold all of a layer's experts."""
    gate, up, own = (f"{block}.{{expert}}.{name}_proj.{part}" for name in ("gate", "up", "down"))
    return {f"{block}.gate_up_proj{ending}": f"{gate} + {up}", f"{block}.down_proj{ending}": own}


MODULES = {
    **{f"transformer.{name}": f"model.{name}.{{}}" for name in ("wte", "wpe", "ln_f")},
    "self_attn.kv_b_proj": "self_attn.embed_q.{} + self_attn.unembed_out.{} | "
    "self_attn.kv_b_proj.{}",
    f"{MIXTRAL}.w1": f"{MIXTRAL}.gate_proj.{{}}",
    f"{MIXTRAL}.w3": f"{MIXTRAL}.up_proj.{{}}",
    f"{MIXTRAL}.w2": f"{MIXTRAL}.down_proj.{{}}",
    **_stacks("experts"),
    **_stacks("feed_forward.experts"),
    **_stacks("mlp.experts"),
    **_stacks("mlp.experts", "bias", "_bias"),
}
PREFIXES = {"gpt2": "model.h.{layer}.", "nemotron_h": "backbone.layers.{layer}."}


def arrangement_of(family: Family) -> Arrangement:
    return Arrangement(MODULES, PREFIXES.get(family.model_type, "model.layers.{layer}."))
