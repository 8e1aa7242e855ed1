"""The tables of the families without rank files. They serve to read GGUF, and to judge tensors."""

from normalize_ckpt.mappings.architectures import (
    ATTENTION,
    FAMILIES,
    NORMS,
    QK_NORMS,
    TOP,
    Family,
    Module,
    Modules,
    attention,
    mlp,
)
from normalize_ckpt.model import Config

MOE_AXES = {
    "experts": ("num_experts", "1", "experts"),
    "expert": ("moe_intermediate_size", "1", "units of an expert"),
}
ROUTER = Module("experts hidden", "ffn_gate_inp")
EXPERTS = {"mlp.gate": ROUTER} | mlp("mlp.experts.{}", "expert", ".{}")
LOCAL_EXPERTS = {"num_experts": "num_local_experts"}
MIXTRAL_EXPERTS = {
    "block_sparse_moe.gate": ROUTER,
    "block_sparse_moe.experts.{}.w1": Module("ffn hidden", "ffn_gate.{}"),
    "block_sparse_moe.experts.{}.w2": Module("hidden ffn", "ffn_down.{}"),
    "block_sparse_moe.experts.{}.w3": Module("ffn hidden", "ffn_up.{}"),
}
GATED_SHARED_EXPERT = mlp("mlp.shared_expert", "shared", "_shexp") | {
    "mlp.shared_expert_gate": Module("1 hidden", "ffn_gate_inp_shexp")
}
FUSED_MLP = {
    "mlp.gate_up_proj": Module("ffn+ffn hidden", "ffn_up"),
    "mlp.down_proj": Module("hidden ffn", "ffn_down"),
}
FUSED_ATTENTION = {
    "self_attn.qkv_proj": Module("q+kv+kv hidden", "attn_qkv"),
    "self_attn.o_proj": Module("hidden q", "attn_output"),
}

# One GGUF name means a different norm from family to family.
POST_NORMS = NORMS | {"post_attention_layernorm": Module("hidden", "post_attention_norm")}
GEMMA_NORMS = POST_NORMS | {
    "pre_feedforward_layernorm": Module("hidden", "ffn_norm"),
    "post_feedforward_layernorm": Module("hidden", "post_ffw_norm"),
}
GLM_NORMS = NORMS | {
    "post_self_attn_layernorm": Module("hidden", "post_attention_norm"),
    "post_mlp_layernorm": Module("hidden", "post_ffw_norm"),
}
GEMMA2 = Family("gemma2", GEMMA_NORMS | ATTENTION | mlp(), 4, 256)

GPT_OSS = {
    "self_attn.sinks": Module("heads", "attn_sinks.weight", bare=True),
    "mlp.router": ROUTER._replace(bias=True),
    "mlp.experts.gate_up_proj": Module("experts hidden ffn+ffn", "ffn_gate_exps.weight", bare=True),
    "mlp.experts.gate_up_proj_bias": Module("experts ffn+ffn", "ffn_gate_exps.bias", bare=True),
    "mlp.experts.down_proj": Module("experts ffn hidden", "ffn_down_exps.weight", bare=True),
    "mlp.experts.down_proj_bias": Module("experts hidden", "ffn_down_exps.bias", bare=True),
}


def _conv1d(name: str, inputs: str, outputs: str, gguf: str) -> dict[str, Module]:
    return {
        name: Module(f"{inputs} {outputs}", gguf),
        f"{name}.bias": Module(outputs, f"{gguf}.bias", bare=True),
    }


GPT2 = Family(
    "gpt2",
    {"ln_1": Module("hidden", "attn_norm", True), "ln_2": Module("hidden", "ffn_norm", True)}
    | _conv1d("attn.c_attn", "hidden", "q+q+q", "attn_qkv")
    | _conv1d("attn.c_proj", "q", "hidden", "attn_output")
    | _conv1d("mlp.c_fc", "hidden", "ffn", "ffn_up")
    | _conv1d("mlp.c_proj", "ffn", "hidden", "ffn_down"),
    axes={"positions": ("max_position_embeddings", "1", "positions")},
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
    prefix="transformer.h.{}.",
)

LATENT_ATTENTION = {
    "self_attn.kv_a_proj_with_mqa": Module("kv_rank+rope hidden", "attn_kv_a_mqa"),
    "self_attn.kv_a_layernorm": Module("kv_rank", "attn_kv_a_norm"),
    "self_attn.kv_b_proj": Module("nope+v kv_rank", "attn_kv_b"),
    "self_attn.o_proj": Module("hidden v", "attn_output"),
}
DIRECT_QUERIES = {"self_attn.q_proj": Module("q hidden", "attn_q")}
LATENT_QUERIES = {
    "self_attn.q_a_proj": Module("q_rank hidden", "attn_q_a"),
    "self_attn.q_a_layernorm": Module("q_rank", "attn_q_a_norm"),
    "self_attn.q_b_proj": Module("q q_rank", "attn_q_b"),
}
DEEPSEEK_EXPERTS = EXPERTS | mlp("mlp.shared_experts", "shared", "_shexp")
ROUTER_BIAS = {"mlp.gate.e_score_correction_bias": Module("experts", "exp_probs_b.bias", bare=True)}


def _deepseek(model_type: str, experts: Modules) -> Family:
    def varying(config: Config, layer: int) -> Modules:
        queries = LATENT_QUERIES if config.get("q_lora_rank") else DIRECT_QUERIES
        dense = config.get("first_k_dense_replace")
        return {**queries, **(mlp() if isinstance(dense, int) and layer < dense else experts)}

    axes = MOE_AXES | {
        "q": ("num_attention_heads", "qk_nope_head_dim+qk_rope_head_dim", "attention heads"),
        "nope": ("num_attention_heads", "qk_nope_head_dim", "attention heads"),
        "v": ("num_attention_heads", "v_head_dim", "attention heads"),
        "rope": ("qk_rope_head_dim", "1", "rotary units"),
        "q_rank": ("q_lora_rank", "1", "latent units"),
        "kv_rank": ("kv_lora_rank", "1", "latent units"),
        "shared": ("n_shared_experts", "moe_intermediate_size", "shared experts"),
    }
    layer, spellings = NORMS | LATENT_ATTENTION, {"num_experts": "n_routed_experts"}
    return Family(model_type, layer, axes=axes, varying=varying, spellings=spellings)


GATED_ATTENTION = (
    ATTENTION | QK_NORMS | {"self_attn.q_proj": Module("q+q hidden", "attn_q", "attention_bias")}
)
LINEAR_ATTENTION = {
    "linear_attn.in_proj_qkv": Module("keys+keys+values hidden", "attn_qkv"),
    "linear_attn.in_proj_z": Module("values hidden", "attn_gate"),
    "linear_attn.in_proj_a": Module("value_heads hidden", "ssm_alpha"),
    "linear_attn.in_proj_b": Module("value_heads hidden", "ssm_beta"),
    "linear_attn.conv1d": Module("keys+keys+values 1 kernel", "ssm_conv1d"),
    "linear_attn.A_log": Module("value_heads", "ssm_a", bare=True),
    "linear_attn.dt_bias": Module("value_heads", "ssm_dt.bias", bare=True),
    "linear_attn.norm": Module("value_head", "ssm_norm"),
    "linear_attn.out_proj": Module("hidden values", "ssm_out"),
}
LINEAR_AXES = {
    "keys": ("linear_num_key_heads", "linear_key_head_dim", "linear key heads"),
    "values": ("linear_num_value_heads", "linear_value_head_dim", "linear value heads"),
    "value_heads": ("linear_num_value_heads", "1", "linear value heads"),
    "value_head": ("1", "linear_value_head_dim", "head"),
    "kernel": ("linear_conv_kernel_dim", "1", "taps"),
}


def _hybrid_attention(config: Config, layer: int) -> Modules:
    kinds = config.get("layer_types")
    listed = isinstance(kinds, list) and kinds[layer : layer + 1]
    linear = listed == ["linear_attention"] if listed else (layer + 1) % 4
    return LINEAR_ATTENTION if linear else GATED_ATTENTION


TABLES = FAMILIES | {
    "MixtralForCausalLM": Family(
        "mixtral", NORMS | attention() | MIXTRAL_EXPERTS, 8, axes=MOE_AXES, spellings=LOCAL_EXPERTS
    ),
    "Qwen2MoeForCausalLM": Family(
        "qwen2_moe",
        NORMS | attention("qkv_bias") | EXPERTS | GATED_SHARED_EXPERT,
        16,
        axes=MOE_AXES | {"shared": ("shared_expert_intermediate_size", "1", "shared units")},
    ),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe",
        NORMS | ATTENTION | QK_NORMS | EXPERTS,
        4,
        axes=MOE_AXES,
        spellings=LOCAL_EXPERTS,
    ),
    "Qwen3_5ForCausalLM": Family(
        "qwen3_5_text", POST_NORMS | mlp(), 4, 256, LINEAR_AXES, _hybrid_attention
    ),
    "Phi3ForCausalLM": Family("phi3", NORMS | FUSED_ATTENTION | FUSED_MLP),
    "Glm4ForCausalLM": Family("glm4", GLM_NORMS | attention("attention_bias") | FUSED_MLP, 2, 128),
    "Gemma2ForCausalLM": GEMMA2,
    "Gemma3ForCausalLM": GEMMA2._replace(
        model_type="gemma3_text", layer={**GEMMA2.layer, **QK_NORMS}
    ),
    "DeepseekV2ForCausalLM": _deepseek("deepseek_v2", DEEPSEEK_EXPERTS),
    "DeepseekV3ForCausalLM": _deepseek("deepseek_v3", DEEPSEEK_EXPERTS | ROUTER_BIAS),
    "GptOssForCausalLM": Family(
        "gpt_oss",
        POST_NORMS | attention(True, True) | GPT_OSS,
        8,
        64,
        MOE_AXES | {"heads": ("num_attention_heads", "1", "attention heads")},
        spellings=LOCAL_EXPERTS,
    ),
    "GPT2LMHeadModel": GPT2,
}
