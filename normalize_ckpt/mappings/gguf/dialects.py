"""Each GGUF architecture: its keys, what it leaves out, and how it stores its tensors."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.gguf import rope, settings, storage
from normalize_ckpt.mappings.gguf.draft import USE_ORIGINAL, Draft
from normalize_ckpt.mappings.gguf.storage import Storage
from normalize_ckpt.model import Config
from normalize_ckpt.tensors import Elementwise


class Dialect(NamedTuple):
    """`keys` maps each required GGUF key to its config key, and `steps` work out the others.

    `assumed` is what GGUF has no key for. `stored` lists, by module, the tensors that the converter
    changed. A file is in this dialect only if it has the module `marker`. `siblings` are other
    architectures that become the same file.
    """

    architecture: str
    keys: Mapping[str, str]
    steps: tuple[Callable[[Draft], None], ...]
    assumed: Config
    stored: Mapping[str, Storage] = {}
    marker: str = ""
    siblings: tuple[str, ...] = ()
    always_tied: bool = False
    optional_biases: bool = True

    def but(self, architecture: str, **additions: Any) -> "Dialect":
        """A variant. Tables and tuples are added to, and other fields replaced."""
        fields: dict[str, Any] = self._asdict() | {"architecture": architecture, "siblings": ()}
        for name, value in additions.items():
            if isinstance(value, dict):
                value = fields[name] | value
            fields[name] = fields[name] + value if isinstance(value, tuple) else value
        return Dialect(**fields)


def _stored(modules: str, how: Storage) -> dict[str, Storage]:
    return dict.fromkeys(modules.split(), how)


SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
}
KEYS = SIZES | {"attention.layer_norm_rms_epsilon": "rms_norm_eps"}
SILU = {"hidden_act": "silu"}
NO_WINDOW = SILU | {"sliding_window": None}
ROPE = (settings.attention_heads, rope.whole_head, rope.scaling)
PARTIAL_ROPE = (settings.attention_heads, rope.part_of_head, rope.scaling)
LOCAL_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
PERMUTED = _stored("attn_q attn_k", Storage(storage.rope_permuted))
LOGARITHM = Elementwise("log of negative")
NORMS_PLUS_ONE = _stored(
    "attn_norm attn_q_norm attn_k_norm post_attention_norm ffn_norm post_ffw_norm output_norm",
    Storage(undo=Elementwise("add", -1)),
)

LLAMA = Dialect(
    "LlamaForCausalLM", KEYS, ROPE, NO_WINDOW, PERMUTED, siblings=("MistralForCausalLM",)
)
MIXTRAL = LLAMA.but("MixtralForCausalLM", keys=LOCAL_EXPERTS, marker="ffn_gate_inp")
MULTIPLIERS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
GRANITE = Dialect(
    "GraniteForCausalLM", KEYS | MULTIPLIERS, (*ROPE, settings.require_rope), SILU, PERMUTED
)

QWEN2 = Dialect("Qwen2ForCausalLM", KEYS, ROPE, SILU | {"use_sliding_window": False})
QWEN2_MOE = QWEN2.but(
    "Qwen2MoeForCausalLM",
    keys=LOCAL_EXPERTS | {"expert_count": "num_experts"},
    steps=(settings.qwen_experts,),
    assumed={"norm_topk_prob": False},
)
QWEN3_MOE = QWEN2_MOE.but("Qwen3MoeForCausalLM", assumed={"norm_topk_prob": True})
LINEAR_ATTENTION = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
QWEN3_5 = Dialect(
    "Qwen3_5ForCausalLM",
    KEYS | LINEAR_ATTENTION,
    (*PARTIAL_ROPE, settings.linear_attention),
    SILU,
    NORMS_PLUS_ONE
    | _stored(
        "attn_qkv attn_gate ssm_alpha ssm_beta ssm_conv1d ssm_dt ssm_out", Storage(storage.tiled)
    )
    | {"ssm_a": Storage(storage.tiled, LOGARITHM)},
)

PHI3 = Dialect(
    "Phi3ForCausalLM",
    KEYS,
    (settings.attention_heads, rope.part_of_head, rope.longrope, settings.optional_window),
    SILU,
)
GLM4 = Dialect("Glm4ForCausalLM", KEYS, (*PARTIAL_ROPE, settings.refuse_mrope), SILU)

GEMMA2 = Dialect(
    "Gemma2ForCausalLM",
    KEYS,
    (*ROPE, settings.gemma2),
    {"hidden_activation": "gelu_pytorch_tanh", "hidden_act": "gelu_pytorch_tanh"},
    NORMS_PLUS_ONE,
    always_tied=True,
)
GEMMA3 = GEMMA2._replace(architecture="Gemma3ForCausalLM", steps=(*ROPE, settings.gemma3))

MLA_AND_MOE = {
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
DEEPSEEK_V2 = Dialect(
    "DeepseekV2ForCausalLM",
    KEYS | MLA_AND_MOE,
    (settings.mla, rope.scaling, settings.deepseek_yarn, settings.deepseek_router),
    SILU,
    {"attn_kv_b": Storage(storage.keys_and_values)},
)
DEEPSEEK_V3 = DEEPSEEK_V2.but("DeepseekV3ForCausalLM", marker="exp_probs_b")

GPT_OSS = Dialect(
    "GptOssForCausalLM",
    KEYS | LOCAL_EXPERTS | {"attention.sliding_window": "sliding_window"},
    (*ROPE, settings.gpt_oss),
    SILU | {"swiglu_limit": 7.0},
    {"ffn_gate_exps": Storage(storage.gate_and_up), "ffn_down_exps": Storage(storage.inputs_first)},
    optional_biases=False,
)
GPT2 = Dialect(
    "GPT2LMHeadModel",
    {
        "block_count": "n_layer",
        "context_length": "n_positions",
        "embedding_length": "n_embd",
        "feed_forward_length": "n_inner",
        "attention.head_count": "n_head",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
    },
    (),
    {"activation_function": "gelu_new", "scale_attn_by_inverse_layer_idx": False},
    _stored("attn_qkv attn_output ffn_up ffn_down", Storage(storage.inputs_first)),
    always_tied=True,
    optional_biases=False,
)

DIALECTS = {
    "llama": (MIXTRAL, LLAMA),
    "granite": (GRANITE,),
    "qwen2": (QWEN2,),
    "qwen2moe": (QWEN2_MOE,),
    "qwen3": (QWEN2.but("Qwen3ForCausalLM"),),
    "qwen3moe": (QWEN3_MOE,),
    "qwen35": (QWEN3_5,),
    "phi3": (PHI3,),
    "glm4": (GLM4,),
    "gemma2": (GEMMA2,),
    "gemma3": (GEMMA3,),
    "deepseek2": (DEEPSEEK_V3, DEEPSEEK_V2),
    "gpt-oss": (GPT_OSS,),
    "gpt2": (GPT2,),
}


def dialects_of(path: Path, metadata: Mapping[str, Any]) -> tuple[Dialect, ...]:
    """All that the file's `general.architecture` may mean."""
    if (name := str(metadata.get("general.architecture"))) not in DIALECTS:
        known = ", ".join(DIALECTS)
        message = f"{path}: the GGUF architecture {name} is not supported ({known} are)"
        raise InputError(message, USE_ORIGINAL, "gguf-architecture-unknown", [name])
    return DIALECTS[name]


def dialect_of(path: Path, metadata: Mapping[str, Any], tensors: Collection[str]) -> Dialect:
    modules = {"", *map(storage.module_of, tensors)}
    return next(dialect for dialect in dialects_of(path, metadata) if dialect.marker in modules)
