"""Families that mix attention with recurrent layers: gated delta nets or Mamba 2."""

from normalize_ckpt.mappings.architectures import (
    TOP,
    Family,
    Module,
    Modules,
    Settings,
    alike,
    changed,
)
from normalize_ckpt.mappings.families import moe
from normalize_ckpt.mappings.families.dense import (
    ATTENTION,
    NORMS,
    POST_NORMS,
    QK_NORMS,
    attention,
    heads,
    mlp,
)

PERIOD = "full_attention_interval"
# Each head's rows of q_proj are its query and then a gate for its output.
GATED_Q = Module("gated_q hidden", "attn_q", "attention_bias")
GATED_ATTENTION = ATTENTION | QK_NORMS | {"self_attn.q_proj": GATED_Q}
DELTA_NET = {
    "linear_attn.conv1d": Module("keys+keys+values 1 kernel", "ssm_conv1d"),
    "linear_attn.A_log": Module("value_heads", "ssm_a", bare=True),
    "linear_attn.dt_bias": Module("value_heads", "ssm_dt.bias", bare=True),
    "linear_attn.norm": Module("value_head", "ssm_norm"),
    "linear_attn.out_proj": Module("hidden values", "ssm_out"),
}
SEPARATE_INPUTS = {
    "linear_attn.in_proj_qkv": Module("keys+keys+values hidden", "attn_qkv"),
    "linear_attn.in_proj_z": Module("values hidden", "attn_gate"),
    "linear_attn.in_proj_b": Module("value_heads hidden", "ssm_beta"),
    "linear_attn.in_proj_a": Module("value_heads hidden", "ssm_alpha"),
}
# Each key head has its rows together, with those of the value heads that share it.
GROUPED_INPUTS = alike({"qkvz": "qkvz hidden", "ba": "ba hidden"}, "linear_attn.in_proj_")
DELTA_AXES = moe.SHARED_AXIS | {
    "gated_q": ("num_attention_heads", "2*head_dim", "attention heads"),
    "keys": ("linear_num_key_heads", "linear_key_head_dim", "linear key heads"),
    "values": ("linear_num_value_heads", "linear_value_head_dim", "linear value heads"),
    "value_heads": ("linear_num_value_heads", "1", "linear value heads"),
    "value_head": ("1", "linear_value_head_dim", "head"),
    "kernel": ("linear_conv_kernel_dim", "1", "taps"),
    "ba": ("linear_num_key_heads", "2*values_per_key", "linear key heads"),
    "qkvz": (
        "linear_num_key_heads",
        "2*linear_key_head_dim+2*values_per_key*linear_value_head_dim",
        "linear key heads",
    ),
}


def _qwen_mixer(settings: Settings, layer: int, inputs: Modules) -> dict[str, Module]:
    kind = settings.of_layer("layer_types", layer)
    linear = kind == "linear_attention" if kind else (layer + 1) % settings.number(PERIOD)
    return {**inputs, **DELTA_NET} if linear else GATED_ATTENTION


QWEN3_5 = Family(
    "qwen3_5_text",
    POST_NORMS | mlp(),
    heads(4, 256) | {PERIOD: 4},
    axes=DELTA_AXES,
    varying=lambda s, i: _qwen_mixer(s, i, SEPARATE_INPUTS),
)
QWEN3_5_MOE = QWEN3_5._replace(
    model_type="qwen3_5_moe_text",
    layer=POST_NORMS | {"mlp.gate": moe.ROUTER} | moe.GATED_SHARED_EXPERT,
    defaults={**QWEN3_5.defaults, **heads(2, 256), "norm_topk_prob": True},
    varying=lambda s, i: (
        _qwen_mixer(s, i, SEPARATE_INPUTS) | moe.stacks(s, i, "mlp.experts", moe.OUTPUTS_FIRST)
    ),
)
QWEN3_NEXT = Family(
    "qwen3_next",
    POST_NORMS,
    {**QWEN3_5_MOE.defaults, "decoder_sparse_step": 1},
    {
        "values_per_key": lambda s: (
            s.number("linear_num_value_heads") // s.number("linear_num_key_heads")
        )
    },
    DELTA_AXES,
    lambda s, i: (
        _qwen_mixer(s, i, GROUPED_INPUTS)
        | (moe.EXPERTS | moe.GATED_SHARED_EXPERT if moe.is_sparse(s, i) else mlp())
    ),
)

# in_proj gives the gate, the input, B, C and the time step.
MAMBA2 = alike(dict.fromkeys(("A_log", "D", "dt_bias"), "ssm_heads"), "mamba.", bare=True) | {
    "mamba.in_proj": Module("ssm+ssm+states+states+ssm_heads hidden", bias="use_bias"),
    "mamba.conv1d": Module("ssm+states+states 1 kernel", bias="use_conv_bias"),
    "mamba.norm": Module("ssm"),
    "mamba.out_proj": Module("hidden ssm", bias="use_bias"),
}
MAMBA_AXES = {
    "ssm": ("mamba_num_heads", "mamba_head_dim", "Mamba heads"),
    "ssm_heads": ("mamba_num_heads", "1", "Mamba heads"),
    "states": ("n_groups", "ssm_state_size", "Mamba groups"),
    "kernel": ("conv_kernel", "1", "taps"),
}
MAMBA_DEFAULTS = {"conv_kernel": 4, "use_conv_bias": True}


def _ungated(name: str, axis: str, width: str = "hidden", **traits: str) -> Modules:
    return alike({"up_proj": f"{axis} {width}", "down_proj": f"{width} {axis}"}, name, **traits)


def _nemotron_experts(settings: Settings) -> Modules:
    """They may work on a narrower, latent form of the hidden state."""
    width = "latent" if settings.get("moe_latent_size") else "hidden"
    ends = {"fc1_latent_proj": "latent hidden", "fc2_latent_proj": "hidden latent"}
    return {
        **changed({"mlp.gate": moe.ROUTER, **moe.ROUTER_BIAS}, "mlp", "mixer"),
        **_ungated("mixer.experts.{expert}.", "expert", width),
        **_ungated("mixer.shared_experts.", "shared", bias="mlp_bias", when="n_shared_experts"),
        **alike(ends, "mixer.", bias="mlp_bias", when="moe_latent_size"),
    }


# The letter that a layer has in the pattern, by the names that transformers 5 lists instead.
NEMOTRON_LETTERS = {"linear_attention": "M", "mamba": "M", "mlp": "-", "moe": "E"}
NEMOTRON_LETTERS |= {"full_attention": "*", "attention": "*"}


def nemotron_pattern(kinds: object) -> str | None:
    if not isinstance(kinds, list):
        return None
    return "".join(NEMOTRON_LETTERS.get(str(kind), "?") for kind in kinds)


def _nemotron_mixer(settings: Settings, layer: int) -> Modules:
    key, blocks = (
        "hybrid_override_pattern",
        {
            "M": changed(MAMBA2, "mamba", "mixer"),
            "*": changed(attention(), "self_attn", "mixer"),
            "-": _ungated("mixer.", "ffn", bias="mlp_bias"),
            "E": _nemotron_experts(settings),
        },
    )
    pattern, layers = settings.get(key), settings.number("num_hidden_layers")
    if not isinstance(pattern, str) or len(pattern) != layers or pattern[layer] not in blocks:
        raise settings.refusal(key, f"one of M, *, - and E for each of the {layers} layers")
    return blocks[pattern[layer]]


NEMOTRON_H = Family(
    "nemotron_h",
    {"norm": Module("hidden")},
    heads(8, 128) | MAMBA_DEFAULTS | {"n_groups": 8, "n_shared_experts": 1},
    {
        "hybrid_override_pattern": lambda s: nemotron_pattern(s.get("layers_block_type")),
        "num_hidden_layers": lambda s: len(str(s.get("hybrid_override_pattern"))),
    },
    MAMBA_AXES
    | {
        "shared": (
            "n_shared_experts*moe_shared_expert_intermediate_size",
            "1",
            "units of the shared experts",
        ),
        "latent": ("moe_latent_size", "1", "latent units"),
    },
    _nemotron_mixer,
    {"num_experts": "n_routed_experts"},
    top={
        "backbone.embeddings": TOP["model.embed_tokens"],
        "backbone.norm_f": TOP["model.norm"],
        "lm_head": TOP["lm_head"],
    },
    prefix="backbone.layers.{layer}.",
)

ATTENDING = ("attention", "full_attention")
GRANITE_EXPERTS = {
    "input_linear": moe.OUTPUTS_FIRST["gate_up_proj"],
    "output_linear": moe.OUTPUTS_FIRST["down_proj"],
    "router.layer": moe.ROUTER.axes,
}
GRANITE_MLP = {"input_linear": "shared+shared hidden", "output_linear": "hidden shared"}
GRANITE_4 = Family(
    "granitemoehybrid",
    NORMS
    | alike(GRANITE_EXPERTS, "block_sparse_moe.", when="num_experts")
    | alike(GRANITE_MLP, "shared_mlp.", when="shared_intermediate_size"),
    MAMBA_DEFAULTS | {"n_groups": 1, "mamba_expand": 2, "norm_topk_prob": True},
    {
        "mamba_head_dim": lambda s: (
            s.total("mamba_expand*hidden_size") // s.number("mamba_num_heads")
        )
    },
    MAMBA_AXES
    | moe.WIDE_EXPERTS
    | {"shared": ("shared_intermediate_size", "1", "units of the shared MLP")},
    lambda s, i: ATTENTION if s.of_layer("layer_types", i) in ATTENDING else MAMBA2,
    moe.LOCAL_EXPERTS
    | {
        "mamba_num_heads": "mamba_n_heads",
        "n_groups": "mamba_n_groups",
        "ssm_state_size": "mamba_d_state",
        "conv_kernel": "mamba_d_conv",
        "use_bias": "mamba_proj_bias",
        "use_conv_bias": "mamba_conv_bias",
    },
)
