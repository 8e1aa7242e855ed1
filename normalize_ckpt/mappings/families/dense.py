"""Families whose every layer has one MLP, and the blocks that others are built from."""

from normalize_ckpt.mappings.architectures import TOP, Family, Module

NORMS = {
    "input_layernorm": Module("hidden", "attn_norm"),
    "post_attention_layernorm": Module("hidden", "ffn_norm"),
}
QK_NORMS = {
    "self_attn.q_norm": Module("head", "attn_q_norm"),
    "self_attn.k_norm": Module("head", "attn_k_norm"),
}
WIDE_QK_NORMS = {"self_attn.q_norm": Module("q"), "self_attn.k_norm": Module("kv")}
# One GGUF name means a different norm from family to family.
POST_NORMS = NORMS | {"post_attention_layernorm": Module("hidden", "post_attention_norm")}
GEMMA_NORMS = POST_NORMS | {
    "pre_feedforward_layernorm": Module("hidden", "ffn_norm"),
    "post_feedforward_layernorm": Module("hidden", "post_ffw_norm"),
}
OLMO_NORMS = {name: norm for name, norm in GEMMA_NORMS.items() if name.startswith("post_")}
GLM4_NORMS = {
    "post_self_attn_layernorm": Module("hidden", "post_attention_norm"),
    "post_mlp_layernorm": Module("hidden", "post_ffw_norm"),
}
FUSED_MLP = {
    "mlp.gate_up_proj": Module("ffn+ffn hidden", "ffn_up"),
    "mlp.down_proj": Module("hidden ffn", "ffn_down"),
}
FUSED_ATTENTION = {
    "self_attn.qkv_proj": Module("q+kv+kv hidden", "attn_qkv"),
    "self_attn.o_proj": Module("hidden q", "attn_output"),
}


def attention(bias: bool | str = False, output_bias: bool | str = False) -> dict[str, Module]:
    return {
        "self_attn.q_proj": Module("q hidden", "attn_q", bias),
        "self_attn.k_proj": Module("kv hidden", "attn_k", bias),
        "self_attn.v_proj": Module("kv hidden", "attn_v", bias),
        "self_attn.o_proj": Module("hidden q", "attn_output", output_bias),
    }


def mlp(
    name: str = "mlp", axis: str = "ffn", suffix: str = "", bias: bool | str = False
) -> dict[str, Module]:
    return {
        f"{name}.gate_proj": Module(f"{axis} hidden", f"ffn_gate{suffix}", bias),
        f"{name}.up_proj": Module(f"{axis} hidden", f"ffn_up{suffix}", bias),
        f"{name}.down_proj": Module(f"hidden {axis}", f"ffn_down{suffix}", bias),
    }


def heads(kv: int, size: int | None = None) -> dict[str, int | None]:
    return {"num_key_value_heads": kv, "head_dim": size}


KV_UNREPEATED = {"kv_unrepeated": ("num_key_value_heads", "1", "key/value heads")}
TIED = {"tie_word_embeddings": True}
ATTENTION = attention("attention_bias", "attention_bias")
LLAMA = Family("llama", NORMS | ATTENTION | mlp(bias="mlp_bias"))
MISTRAL = Family("mistral", LLAMA.layer, heads(8))
GRANITE = Family("granite", LLAMA.layer)
MINISTRAL3 = Family("ministral3", NORMS | attention() | mlp(), heads(8, 128))
QWEN2 = Family("qwen2", NORMS | attention(True) | mlp(), heads(32))
QWEN3 = Family("qwen3", NORMS | ATTENTION | mlp() | QK_NORMS, heads(32, 128))
PHI3 = Family("phi3", NORMS | FUSED_ATTENTION | FUSED_MLP)
GEMMA2 = Family("gemma2", GEMMA_NORMS | ATTENTION | mlp(), heads(4, 256) | TIED)
GEMMA3 = Family("gemma3_text", {**GEMMA2.layer, **QK_NORMS}, GEMMA2.defaults)
# vLLM gathers the keys of all ranks for their norm, so no two ranks may share a head.
OLMO2 = Family("olmo2", OLMO_NORMS | ATTENTION | mlp() | WIDE_QK_NORMS, axes=KV_UNREPEATED)
OLMO3 = OLMO2._replace(model_type="olmo3")
GLM = Family(
    "glm", NORMS | attention("attention_bias") | FUSED_MLP, heads(2, 128) | {"attention_bias": True}
)
GLM4 = Family("glm4", {**GLM.layer, **GLM4_NORMS}, GLM.defaults)

GPT2 = Family(
    "gpt2",
    {
        "ln_1": Module("hidden", "attn_norm", True),
        "ln_2": Module("hidden", "ffn_norm", True),
        "attn.c_attn": Module("hidden q+q+q", "attn_qkv", True, inputs_first=True),
        "attn.c_proj": Module("q hidden", "attn_output", True, inputs_first=True),
        "mlp.c_fc": Module("hidden ffn", "ffn_up", True, inputs_first=True),
        "mlp.c_proj": Module("ffn hidden", "ffn_down", True, inputs_first=True),
    },
    TIED,
    {"intermediate_size": lambda s: 4 * s.number("hidden_size")},
    {"positions": ("max_position_embeddings", "1", "positions")},
    spellings={
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    },
    top={
        "transformer.wte": TOP["model.embed_tokens"],
        "transformer.wpe": Module("positions hidden", "position_embd"),
        "transformer.ln_f": Module("hidden", "output_norm", True),
        "lm_head": TOP["lm_head"],
    },
    prefix="transformer.h.{layer}.",
    optional_root="transformer.",
    spare=lambda _: r".*\.attn\.(masked_)?bias$",  # causal masks
)

CHATGLM = Family(
    "chatglm",
    NORMS
    | {
        "self_attention.query_key_value": Module("q+kv+kv hidden", bias="any_bias"),
        "self_attention.dense": Module("hidden q", bias="add_bias_linear"),
        "mlp.dense_h_to_4h": Module("ffn+ffn hidden", bias="add_bias_linear"),
        "mlp.dense_4h_to_h": Module("hidden ffn", bias="add_bias_linear"),
    },
    derived={
        "any_bias": lambda s: s.get("add_bias_linear") or s.get("add_qkv_bias"),
        "groups": lambda s: s.get(
            "multi_query_group_num" if s.get("multi_query_attention") else "num_attention_heads"
        ),
    },
    axes={"kv": ("groups", "head_dim", "key/value heads")},
    spellings={
        "num_hidden_layers": "num_layers",
        "intermediate_size": "ffn_hidden_size",
        "head_dim": "kv_channels",
        "vocab_size": "padded_vocab_size",
    },
    top={
        "transformer.embedding.word_embeddings": Module("vocab hidden"),
        "transformer.encoder.final_layernorm": Module("hidden"),
        "transformer.output_layer": Module("vocab hidden"),
    },
    prefix="transformer.encoder.layers.{layer}.",
    spare=lambda _: r"transformer\.rotary_pos_emb\.inv_freq",
)
