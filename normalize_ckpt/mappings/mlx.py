"""mlx-lm's models: how they differ from Hugging Face's, by what each one's `sanitize` does."""

from normalize_ckpt.mappings.arrangements import Arrangement

FORMAT = "an MLX model"
# The model types that it holds as they are, but for stacking their experts.
ALIKE = frozenset(
    """llama mistral granite qwen2 qwen3 phi3 gemma2 gemma3_text glm glm4 qwen2_moe qwen3_moe
    deepseek_v2""".split()
)
# Those with other changes, which their family's table undoes.
CHANGED = frozenset(
    """gpt2 mixtral gpt_oss deepseek_v3 kimi_k2 glm4_moe_lite qwen3_next qwen3_5_text
    qwen3_5_moe_text""".split()
)
# Those of which it keeps only the language model.
WRAPPERS = {
    "gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text", "qwen3_5_moe": "qwen3_5_moe_text",
}  # fmt: skip
# Of the families whose norms are zero-centred, those to whose norms it does not add 1.
CENTRED = ("gemma2", "gemma3_text")

EXPERT = "mlp.experts.{expert}"
MIXTRAL = "block_sparse_moe.experts.{expert}"
ARRANGEMENT = Arrangement(
    {
        **{f"transformer.{name}": f"model.{name}.{{}}" for name in ("wte", "wpe", "ln_f")},
        "self_attn.kv_b_proj": "self_attn.embed_q.{} + self_attn.unembed_out.{} | "
        "self_attn.kv_b_proj.{}",
        f"{MIXTRAL}.w1": f"{MIXTRAL}.gate_proj.{{}}",
        f"{MIXTRAL}.w3": f"{MIXTRAL}.up_proj.{{}}",
        f"{MIXTRAL}.w2": f"{MIXTRAL}.down_proj.{{}}",
        "mlp.experts.gate_up_proj": f"{EXPERT}.gate_proj.weight + {EXPERT}.up_proj.weight",
        "mlp.experts.gate_up_proj_bias": f"{EXPERT}.gate_proj.bias + {EXPERT}.up_proj.bias",
        "mlp.experts.down_proj": f"{EXPERT}.down_proj.weight",
        "mlp.experts.down_proj_bias": f"{EXPERT}.down_proj.bias",
    },
    "model.layers.{layer}.",
)
