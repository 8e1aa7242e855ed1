"""What PEFT and the trainers that use it write in adapter_config.json."""

from collections.abc import Iterator, Mapping
from typing import Any

# The keys that a merge reads, and the types that each may have.
READ: dict[str, tuple[type, ...]] = {
    "r": (int,), "lora_alpha": (int, float), "use_rslora": (bool,), "use_dora": (bool,),
    "rank_pattern": (dict,), "alpha_pattern": (dict,), "init_lora_weights": (bool, str),
    "modules_to_save": (list,), "trainable_token_indices": (list, dict), "task_type": (str,),
    "layer_replication": (list,), "target_parameters": (list,), "target_modules": (list, str),
    "base_model_name_or_path": (str,), "revision": (str,), "peft_version": (str,),
    "peft_type": (str,), "ensure_weight_tying": (bool,), "token_indices": (list,),
}  # fmt: skip
LISTS_OF_NAMES = ("modules_to_save", "target_modules", "target_parameters")
NEVER_MERGEABLE = {
    "alora_invocation_tokens": "an aLoRA adapter applies only after its invocation tokens",
    "arrow_config": "Arrow chooses among adapters for each token",
}
PLAIN_STARTS = (None, True, False, "gaussian", "orthogonal", "eva", "mica", "nora")
# Methods that take a part out of the base before training.
RESIDUAL_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
TASK_TYPES = (
    "CAUSAL_LM", "SEQ_2_SEQ_LM", "SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS", "FEATURE_EXTRACTION",
)  # fmt: skip

# In the tables below, a key has ANY value, one of a tuple of values, or a table of its own.
ANY, SWITCH, OFF = None, (True, False), (False,)


def _any(keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), ANY)


# How Unsloth ordered the columns of lora_B on fused experts. The second is PEFT's order.
BY_EXPERT, BY_RANK = "grouped_by_expert", "rank_major"
B_LAYOUT, EXPERT_LAYOUTS = "lora_B_layout", "unsloth_fused_expert_lora"
_LAYOUT = {B_LAYOUT: (BY_EXPERT, BY_RANK)}
_PARAMETERS = dict.fromkeys(("gate_up_proj", "down_proj"), _LAYOUT | _any("num_experts"))
_LAYOUTS = _LAYOUT | {
    EXPERT_LAYOUTS: _LAYOUT | {"lora_A_layout": (BY_EXPERT,), "parameters": _PARAMETERS}
}
# The model types on which it ordered them by expert, before it began to record the order.
ONCE_BY_EXPERT = (
    "deepseek_v3", "ernie4_5_moe", "ernie4_5_vl_moe", "gemma4", "glm4_moe", "glm4_moe_lite",
    "gpt_oss", "lfm2_moe", "mixtral", "qwen3_5_moe", "qwen3_moe", "qwen3_next", "qwen3_vl_moe",
)  # fmt: skip

# What saving and uploading tools put into any config.
STAMPS = "_commit_hash _name_or_path name_or_path transformers_version"
# What trainers add to an adapter of any type: Unsloth, and then ms-swift.
TRAINERS = {
    "auto_mapping": _any("base_model_class parent_library unsloth_fixed") | _LAYOUTS,
    **_any(STAMPS),
    **_any("unsloth_training_method unsloth_load_in_4bit"),
    **_any("lora_dtype lorap_lr_ratio lorap_emb_lr model_key_mapping"),
}
_COVARIANCE = "cache_file covariance_file verbose use_float16_for_covariance prune_temporary_fields"
LORA = {
    **dict.fromkeys([*READ, *NEVER_MERGEABLE], ANY),
    **_LAYOUTS,
    **TRAINERS,
    # These say which tensors were saved, and the tensors show that.
    "bias": ("none", "all", "lora_only"),
    "lora_bias": SWITCH,
    "fan_in_fan_out": SWITCH,
    **_any("exclude_modules layers_pattern layers_to_transform"),
    # These bear only on training, or on the values that it started from.
    **_any("inference_mode init_weights lora_dropout merge_weights qalora_group_size"),
    **_any("megatron_config megatron_core"),
    "astra_config": _any(_COVARIANCE),
    "corda_config": _any(f"{_COVARIANCE} corda_method"),
    "eva_config": _any("rho tau use_label_mask label_mask_value whiten adjust_scaling_factors"),
    "loftq_config": _any("loftq_bits loftq_iter"),
    "lora_ga_config": _any("direction scale stable_gamma"),
    "monteclora_config": _any(
        "num_samples use_entropy dirichlet_prior sample_scaler kl_loss_weight buffer_size"
    ),
    "runtime_config": _any("ephemeral_gpu_offload"),
    "swift_type": ("LORA",),
    "velora_config": _any("num_groups scale init_type"),
    # These change the arithmetic in ways that we do not follow.
    **dict.fromkeys(("enable_lora", "kasa_config", "use_bdlora", "use_qalora"), OFF),
    **dict.fromkeys(("use_merged_linear", "use_qa_lora", "nvfp4_merge_aware"), OFF),
}


def unlisted(
    fields: Mapping[str, Any], table: Mapping[str, Any], start: str = ""
) -> Iterator[tuple[str, Any]]:
    """The keys that the table lacks, or has with other values. Nested keys are joined by dots."""
    for key, value in fields.items():
        known = table.get(key, ())
        if isinstance(known, dict) and isinstance(value, dict):
            yield from unlisted(value, known, f"{start}{key}.")
        elif known is ANY or (value is None and key in table):
            continue
        elif isinstance(known, dict) or value not in known:
            yield start + key, value
