"""Megatron-Core's GPTModel: its names on disk, and what its settings are called in a config."""

from typing import Any

from normalize_ckpt.mappings.arrangements import Arrangement

QKV, IN_PROJ, CONV = (f"self_attention.{name}.{{}}" for name in ("linear_qkv", "in_proj", "conv1d"))
EXPERT = "mlp.experts.experts.{expert}"
MLP_NORM = "pre_mlp_layernorm.{} | mlp.linear_fc1.layer_norm_{}"


def _mlp(own: str, *names: str) -> dict[str, str]:
    """The names of the gate, up and down projections."""
    parts = ("linear_fc1.{}_w", "linear_fc1.{}_v", "linear_fc2.{}")
    return {name: f"{own}.{part}" for name, part in zip(names, parts, strict=True)}


def _projections(block: str) -> list[str]:
    return [f"{block}.{name}_proj" for name in ("gate", "up", "down")]


def _pieces(tensor: str, names: str) -> str:
    return " + ".join(f"{tensor}.{name}" for name in names.split())


def _attention(*names: str) -> str:
    return " | ".join(f"self_attention.{name}" for name in names)


# Transformer Engine fuses a norm into the linear layer after it, as its `layer_norm_weight`.
MODULES = {
    "model.embed_tokens": "embedding.word_embeddings.{}",
    "model.norm": "decoder.final_layernorm.{}",
    "lm_head": "output_layer.{}",
    "input_layernorm": "input_layernorm.{} | "
    + _attention("linear_qkv.layer_norm_{}", "in_proj.layer_norm_{}"),
    "post_attention_layernorm": f"self_attention.linear_proj.post_layernorm.{{}} | {MLP_NORM}",
    "pre_feedforward_layernorm": MLP_NORM,
    "post_feedforward_layernorm": "mlp.linear_fc2.post_layernorm.{}",
    "self_attn.q_proj": f"{QKV}.query + {QKV}.gate | {QKV}.query | "
    + _attention("linear_q_proj.{}"),
    "self_attn.k_proj": f"{QKV}.key",
    "self_attn.v_proj": f"{QKV}.value",
    "self_attn.o_proj": _attention("linear_proj.{}"),
    "self_attn.q_norm": _attention("q_layernorm.{}"),
    "self_attn.k_norm": _attention("k_layernorm.{}"),
    "self_attn.q_a_proj": _attention("linear_q_down_proj.{}"),
    "self_attn.q_a_layernorm": _attention("q_layernorm.{}", "linear_q_up_proj.layer_norm_{}"),
    "self_attn.q_b_proj": _attention("linear_q_up_proj.{}"),
    "self_attn.kv_a_proj_with_mqa": _attention("linear_kv_down_proj.{}"),
    "self_attn.kv_a_layernorm": _attention("kv_layernorm.{}", "linear_kv_up_proj.layer_norm_{}"),
    "self_attn.kv_b_proj": _attention("linear_kv_up_proj.{}"),
    "linear_attn.in_proj_qkv": _pieces(IN_PROJ, "query key value"),
    "linear_attn.in_proj_qkvz": _pieces(IN_PROJ, "query key value z"),
    "linear_attn.in_proj_z": _pieces(IN_PROJ, "z"),
    "linear_attn.in_proj_ba": _pieces(IN_PROJ, "beta alpha"),
    "linear_attn.in_proj_b": _pieces(IN_PROJ, "beta"),
    "linear_attn.in_proj_a": _pieces(IN_PROJ, "alpha"),
    "linear_attn.conv1d": _pieces(CONV, "query key value"),
    "linear_attn.A_log": _attention("A_log"),
    "linear_attn.dt_bias": _attention("dt_bias"),
    "linear_attn.norm": _attention("out_norm.{}"),
    "linear_attn.out_proj": _attention("out_proj.{}"),
    **_mlp("mlp", *_projections("mlp")),
    **dict.fromkeys(("mlp.gate", "block_sparse_moe.gate"), "mlp.router.{}"),
    "mlp.gate.e_score_correction_bias": "mlp.router.expert_bias",
    **_mlp(EXPERT, *_projections("mlp.experts.{expert}")),
    **_mlp(EXPERT, *(f"block_sparse_moe.experts.{{expert}}.w{n}" for n in (1, 3, 2))),
    "mlp.experts.gate_up_proj": f"{EXPERT}.linear_fc1.weight_w + {EXPERT}.linear_fc1.weight_v",
    "mlp.experts.down_proj": f"{EXPERT}.linear_fc2.weight",
    **_mlp("mlp.shared_experts", *_projections("mlp.shared_expert")),
    **_mlp("mlp.shared_experts", *_projections("mlp.shared_experts")),
    "mlp.shared_expert_gate": "mlp.shared_experts.gate_{}",
}
ARRANGEMENT = Arrangement(MODULES, "decoder.layers.{layer}.")

_NORMALIZED = {"norm_topk_prob": True}
_SIGMOID = _NORMALIZED | {"scoring_func": "sigmoid"}
_HYBRID = _NORMALIZED | {"partial_rotary_factor": 0.25}
# The model types whose conversion gives Megatron's own logits. Each has what its class assumes
# where the config is silent, beyond `ASSUMED`.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {"rope_theta": 1e6},
    "mixtral": _NORMALIZED | {"rope_theta": 1e6},
    "qwen2_moe": {},
    "qwen3_moe": {},
    "deepseek_v2": {},
    "deepseek_v3": _SIGMOID | {"routed_scaling_factor": 2.5},
    "glm4_moe": _SIGMOID | {"partial_rotary_factor": 0.5},
    "glm4_moe_lite": _SIGMOID | {"routed_scaling_factor": 1.8},
    "qwen3_next": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
}
ASSUMED = {
    "rope_theta": 10_000, "partial_rotary_factor": 1, "routed_scaling_factor": 1,
    "norm_topk_prob": False, "scoring_func": "softmax",
}  # fmt: skip

# The names of Megatron-LM's arguments, now or formerly, and of the settings that they give.
ARGUMENTS = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_experts": "num_moe_experts",
}
# Megatron's settings and the config's. Each group applies to the families that have its axis.
SIZES = {
    "hidden": {
        "num_layers": "num_hidden_layers",
        "hidden_size": "hidden_size",
        "num_attention_heads": "num_attention_heads",
    },
    "kv": {"num_query_groups": "num_key_value_heads", "kv_channels": "head_dim"},
    "kv_rank": {
        "kv_lora_rank": "kv_lora_rank",
        "qk_head_dim": "qk_nope_head_dim",
        "qk_pos_emb_head_dim": "qk_rope_head_dim",
        "v_head_dim": "v_head_dim",
    },
    "value_head": {
        f"linear_{key}": f"linear_{key}"
        for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    },
    "experts": {"num_moe_experts": "num_experts"},
}
# Likewise for those that change the logits, but no shape.
ARITHMETIC = {
    "hidden": {
        "layernorm_epsilon": "rms_norm_eps",
        "rotary_base": "rope_theta",
        "rotary_percent": "partial_rotary_factor",
        "rope_scaling_factor": "rope_scaling.factor",
    },
    "experts": {
        "moe_router_topk": "num_experts_per_tok",
        "moe_router_num_groups": "n_group",
        "moe_router_group_topk": "topk_group",
        "moe_router_topk_scaling_factor": "routed_scaling_factor",
        "moe_router_score_function": "scoring_func",
        "moe_router_pre_softmax": "norm_topk_prob",
    },
}
# Settings that none of the `FAMILIES` has a key for, and the values at which they compute alike.
OFF = (
    "rotary_interleaved", "rotary_seq_len_interpolation_factor", "no_rope_freq", "window_size",
    "qk_l2_norm", "softmax_scale", "use_mup", "apply_residual_connection_post_layernorm",
    "glu_linear_offset", "activation_func_clamp_value", "moe_apply_probs_on_input",
    "moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size",
)  # fmt: skip
FIXED: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "position_embedding_type": ("rope", "yarn", "mrope"),
    "swiglu": (True,),
    "softmax_type": ("vanilla",),
    **dict.fromkeys(OFF, (False,)),
}
# The keys with which a config takes over one of those.
GOVERNED_BY = {
    "window_size": "sliding_window",
    "softmax_scale": "query_pre_attn_scalar",
    "swiglu": "query_pre_attn_scalar",  # Gemma's, which has GELU
}
