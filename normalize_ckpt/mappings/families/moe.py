"""Mixture-of-experts (MoE) families."""

from collections.abc import Mapping

from normalize_ckpt.mappings.architectures import (
    Family,
    Module,
    Modules,
    Settings,
    alike,
    changed,
)
from normalize_ckpt.mappings.families.dense import (
    ATTENTION,
    KV_UNREPEATED,
    NORMS,
    POST_NORMS,
    QK_NORMS,
    WIDE_QK_NORMS,
    attention,
    heads,
    mlp,
)

ROUTER = Module("experts hidden", "ffn_gate_inp")
EXPERTS = {"mlp.gate": ROUTER} | mlp("mlp.experts.{expert}", "expert", ".{expert}")
LOCAL_EXPERTS = {"num_experts": "num_local_experts"}
ROUTING_BIAS = "use_routing_bias"
WIDE_EXPERTS = {"expert": ("intermediate_size", "1", "units of an expert")}

NUMBERED_EXPERTS = {
    "block_sparse_moe.gate": ROUTER,
    "block_sparse_moe.experts.{expert}.w1": Module("expert hidden", "ffn_gate.{expert}"),
    "block_sparse_moe.experts.{expert}.w3": Module("expert hidden", "ffn_up.{expert}"),
    "block_sparse_moe.experts.{expert}.w2": Module("hidden expert", "ffn_down.{expert}"),
}
GATED_SHARED_EXPERT = mlp("mlp.shared_expert", "shared", "_shexp") | {
    "mlp.shared_expert_gate": Module("1 hidden", "ffn_gate_inp_shexp")
}
SHARED_AXIS = {"shared": ("shared_expert_intermediate_size", "1", "units of the shared expert")}
# How Qwen3-VL and Llama 4 turn their stacks, and how the others do.
INPUTS_FIRST = {"gate_up_proj": "stack hidden expert+expert", "down_proj": "stack expert hidden"}
OUTPUTS_FIRST = {"gate_up_proj": "stack expert+expert hidden", "down_proj": "stack hidden expert"}


def stacks(
    settings: Settings, layer: int, name: str, shapes: Mapping[str, str]
) -> dict[str, Module]:
    """Experts that their vendor stacks. Quantizers and some savers store them one by one."""
    if settings.has_experts_apart(layer):
        return mlp(name + ".{expert}", "expert")
    return alike(shapes, f"{name}.", bare=True, inputs_first=shapes is INPUTS_FIRST)


MIXTRAL = Family(
    "mixtral",
    NORMS | attention() | NUMBERED_EXPERTS,
    heads(8) | {"norm_topk_prob": True},
    axes=WIDE_EXPERTS,
    spellings=LOCAL_EXPERTS,
)
MINIMAX_M2 = MIXTRAL._replace(
    model_type="minimax_m2",
    layer={**MIXTRAL.layer, **WIDE_QK_NORMS}
    | {"block_sparse_moe.e_score_correction_bias": Module("experts", bare=True, when=ROUTING_BIAS)},
    defaults=heads(8, 128) | {ROUTING_BIAS: True},
)


def is_sparse(settings: Settings, layer: int) -> bool:
    """By Qwen's settings."""
    listed = settings.get("mlp_only_layers")
    dense = isinstance(listed, list) and layer in listed
    return not dense and not (layer + 1) % settings.number("decoder_sparse_step")


QWEN2_MOE = Family(
    "qwen2_moe",
    NORMS | attention("qkv_bias"),
    heads(16) | {"qkv_bias": True, "decoder_sparse_step": 1},
    axes=SHARED_AXIS,
    varying=lambda s, i: EXPERTS | GATED_SHARED_EXPERT if is_sparse(s, i) else mlp(),
)
QWEN3_MOE = Family(
    "qwen3_moe",
    NORMS | ATTENTION | QK_NORMS,
    heads(4) | {"decoder_sparse_step": 1},
    varying=lambda s, i: EXPERTS if is_sparse(s, i) else mlp(),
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


# DeepSeek's sparse attention chooses the tokens to attend to with this.
INDEXER = alike(
    {"wq_b": "index_q q_rank", "wk": "index_head hidden", "weights_proj": "index_heads hidden"},
    "self_attn.indexer.",
) | {"self_attn.indexer.k_norm": Module("index_head", bias=True)}
INDEX_AXES = {
    "index_q": ("index_n_heads", "index_head_dim", "heads of the indexer"),
    "index_heads": ("index_n_heads", "1", "heads of the indexer"),
    "index_head": ("1", "index_head_dim", "head"),
}


def _deepseek_mlp(settings: Settings, layer: int) -> dict[str, Module]:
    first = settings.number("first_k_dense_replace", least=0)
    if layer < first or layer % settings.number("moe_layer_freq"):
        return mlp()
    shared = SHARED_EXPERTS if settings.get("n_shared_experts") else {}
    bias = ROUTER_BIAS if settings.get("topk_method") == "noaux_tc" else {}
    return EXPERTS | shared | bias


def _deepseek_layer(settings: Settings, layer: int) -> dict[str, Module]:
    queries = LOW_RANK_QUERIES if settings.get("q_lora_rank") else DIRECT_QUERIES
    return queries | MLA | _deepseek_mlp(settings, layer)


def borrows_index(settings: Settings, layer: int, by_type: bool = True) -> bool:
    """A layer may take the tokens that an earlier one chose, and then has no indexer."""
    kind = by_type and settings.of_layer("indexer_types", layer)
    kind = kind or settings.of_layer("index_topk_pattern", layer)
    past = max(0, layer + 1 - settings.number("index_skip_topk_offset", least=0))
    return kind in ("shared", "S") if kind else bool(past % settings.number("index_topk_freq"))


def _indexed_layer(settings: Settings, layer: int) -> Modules:
    return _deepseek_layer(settings, layer) | ({} if borrows_index(settings, layer) else INDEXER)


def _dense_layers(settings: Settings) -> int:
    kinds = settings.get("mlp_layer_types")
    return kinds.count("dense") if isinstance(kinds, list) else 1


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
DEEPSEEK_V32 = DEEPSEEK_V3._replace(
    model_type="deepseek_v32",
    defaults={**DEEPSEEK_V3.defaults, "index_n_heads": 64, "index_head_dim": 128}
    | {"index_topk_freq": 1, "index_skip_topk_offset": 2},
    axes={**DEEPSEEK_V3.axes, **INDEX_AXES},
    varying=_indexed_layer,
)
GLM_5 = DEEPSEEK_V32._replace(
    model_type="glm_moe_dsa",
    defaults={**DEEPSEEK_V32.defaults, "q_lora_rank": 2048, "index_n_heads": 32},
)
GLM_MOE_LITE = DEEPSEEK_V3._replace(
    model_type="glm4_moe_lite",
    defaults={**DEEPSEEK_V3.defaults, "q_lora_rank": 768, "first_k_dense_replace": None},
    derived={**DEEPSEEK_V3.derived, "first_k_dense_replace": _dense_layers},
)
GLM_MOE = DEEPSEEK_V3._replace(
    model_type="glm4_moe",
    layer=NORMS | attention("attention_bias") | changed(QK_NORMS, when="use_qk_norm"),
    defaults={**DEEPSEEK_V3.defaults, **heads(8), "first_k_dense_replace": 1},
    axes={"shared": DEEPSEEK_V3.axes["shared"]},
    varying=_deepseek_mlp,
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
    | KV_UNREPEATED
    | {
        "experts_evenly": ("num_experts", "1", "experts"),  # with EP, as many on each rank
        "pairs": ("intermediate_size", "2", "units of an expert"),  # gate and up, in turns
    },
    spellings=LOCAL_EXPERTS,
)
