"""Mixture-of-experts (MoE) families."""

from collections.abc import Callable

from normalize_ckpt.mappings.architectures import Family, Module, Modules, Settings
from normalize_ckpt.mappings.families.dense import (
    ATTENTION,
    NORMS,
    POST_NORMS,
    QK_NORMS,
    attention,
    heads,
    mlp,
)

ROUTER = Module("experts hidden", "ffn_gate_inp")
EXPERTS = {"mlp.gate": ROUTER} | mlp("mlp.experts.{expert}", "expert", ".{expert}")
LOCAL_EXPERTS = {"num_experts": "num_local_experts"}
WIDE_EXPERTS = {"expert": ("intermediate_size", "1", "units of an expert")}

MIXTRAL = Family(
    "mixtral",
    NORMS
    | attention()
    | {
        "block_sparse_moe.gate": ROUTER,
        "block_sparse_moe.experts.{expert}.w1": Module("expert hidden", "ffn_gate.{expert}"),
        "block_sparse_moe.experts.{expert}.w3": Module("expert hidden", "ffn_up.{expert}"),
        "block_sparse_moe.experts.{expert}.w2": Module("hidden expert", "ffn_down.{expert}"),
    },
    heads(8) | {"norm_topk_prob": True},
    axes=WIDE_EXPERTS,
    spellings=LOCAL_EXPERTS,
)


def _sparse_or_dense(experts: Modules) -> Callable[[Settings, int], Modules]:
    def varying(settings: Settings, layer: int) -> Modules:
        listed = settings.get("mlp_only_layers")
        dense = isinstance(listed, list) and layer in listed
        return mlp() if dense or (layer + 1) % settings.number("decoder_sparse_step") else experts

    return varying


QWEN2_MOE = Family(
    "qwen2_moe",
    NORMS | attention("qkv_bias"),
    heads(16) | {"qkv_bias": True, "decoder_sparse_step": 1},
    axes={"shared": ("shared_expert_intermediate_size", "1", "units of the shared expert")},
    varying=_sparse_or_dense(
        EXPERTS
        | mlp("mlp.shared_expert", "shared", "_shexp")
        | {"mlp.shared_expert_gate": Module("1 hidden", "ffn_gate_inp_shexp")}
    ),
)
QWEN3_MOE = Family(
    "qwen3_moe",
    NORMS | ATTENTION | QK_NORMS,
    heads(4) | {"decoder_sparse_step": 1},
    varying=_sparse_or_dense(EXPERTS),
    spellings=LOCAL_EXPERTS,
)

# Multi-head latent attention, less the queries.
MLA = {
    "self_attn.kv_a_proj_with_mqa": Module(
        "kv_rank+rope hidden", "attn_kv_a_mqa", "attention_bias"
    ),
    "self_attn.kv_a_layernorm": Module("kv_rank", "attn_kv_a_norm"),
    "self_attn.kv_b_proj": Module("keys_values kv_rank", "attn_kv_b"),
    "self_attn.o_proj": Module("hidden v", "attn_output", "attention_bias"),
}
DIRECT_QUERIES = {"self_attn.q_proj": Module("q hidden", "attn_q")}
LOW_RANK_QUERIES = {
    "self_attn.q_a_proj": Module("q_rank hidden", "attn_q_a", "attention_bias"),
    "self_attn.q_a_layernorm": Module("q_rank", "attn_q_a_norm"),
    "self_attn.q_b_proj": Module("q q_rank", "attn_q_b"),
}
SHARED_EXPERTS = mlp("mlp.shared_experts", "shared", "_shexp")
ROUTER_BIAS = {"mlp.gate.e_score_correction_bias": Module("experts", "exp_probs_b.bias", bare=True)}


def _deepseek_layer(settings: Settings, layer: int) -> Modules:
    mla = (LOW_RANK_QUERIES if settings.get("q_lora_rank") else DIRECT_QUERIES) | MLA
    first = settings.number("first_k_dense_replace", least=0)
    if layer < first or layer % settings.number("moe_layer_freq"):
        return mla | mlp()
    shared = SHARED_EXPERTS if settings.get("n_shared_experts") else {}
    bias = ROUTER_BIAS if settings.get("topk_method") == "noaux_tc" else {}
    return mla | EXPERTS | shared | bias


DEEPSEEK_V2 = Family(
    "deepseek_v2",
    NORMS,
    {"q_lora_rank": 1536, "n_shared_experts": 2, "first_k_dense_replace": 0},
    {"moe_layer_freq": lambda _: 1},
    {
        "q": ("num_attention_heads", "qk_nope_head_dim+qk_rope_head_dim", "attention heads"),
        "keys_values": ("num_attention_heads", "qk_nope_head_dim+v_head_dim", "attention heads"),
        "v": ("num_attention_heads", "v_head_dim", "attention heads"),
        "rope": ("qk_rope_head_dim", "1", "rotary units"),
        "q_rank": ("q_lora_rank", "1", "latent units"),
        "kv_rank": ("kv_lora_rank", "1", "latent units"),
        "shared": ("n_shared_experts*moe_intermediate_size", "1", "units of the shared experts"),
    },
    _deepseek_layer,
    {"num_experts": "n_routed_experts"},
)
DEEPSEEK_V3 = DEEPSEEK_V2._replace(
    model_type="deepseek_v3",
    defaults={
        "q_lora_rank": 1536,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
    },
)


def _stack(axes: str, gguf: str) -> Module:
    return Module(f"stack {axes}", gguf, bare=True, inputs_first=" " in axes)


GPT_OSS = Family(
    "gpt_oss",
    POST_NORMS
    | ATTENTION
    | {
        "self_attn.sinks": Module("heads", "attn_sinks.weight", bare=True),
        "mlp.router": ROUTER._replace(bias=True),
        "mlp.experts.gate_up_proj": _stack("hidden pairs", "ffn_gate_exps.weight"),
        "mlp.experts.gate_up_proj_bias": _stack("pairs", "ffn_gate_exps.bias"),
        "mlp.experts.down_proj": _stack("expert hidden", "ffn_down_exps.weight"),
        "mlp.experts.down_proj_bias": _stack("hidden", "ffn_down_exps.bias"),
    },
    heads(8, 64) | {"attention_bias": True},
    axes=WIDE_EXPERTS
    | {
        "stack": ("num_experts", "1", "experts"),
        "kv_unrepeated": ("num_key_value_heads", "1", "key/value heads"),  # no two ranks share one
        "pairs": ("intermediate_size", "2", "units of an expert"),  # gate and up, in turns
    },
    spellings=LOCAL_EXPERTS,
)
