"""The settings of a config that differ from layer to layer."""

from collections.abc import Callable
from typing import Any

from normalize_ckpt.model import Config

Rule = Callable[[Config, int], Any]  # what a config says of the layer with this number
SLIDING, FULL = "sliding_attention", "full_attention"

# Those of any family with a table, those of only some, and all that transformers 5 takes.
TABLED_TYPES = (FULL, SLIDING, "linear_attention", "chunked_attention", "attention")
INDEXED = ("indexed_attention", "deepseek_sparse_attention")
OWN_TYPES = {
    "deepseek_v32": INDEXED,
    "glm_moe_dsa": INDEXED,
    "deepseek_v4": ("compressed_sparse_attention", "heavily_compressed_attention"),
    "granitemoehybrid": ("mamba",),
    "nemotron_h": ("mamba", "moe", "mlp"),
}
LAYER_TYPES = (
    *TABLED_TYPES, *(kind for own in OWN_TYPES.values() for kind in own), "window_attention",
    "conv", "hybrid", "hybrid_sliding", "reference_sliding_attention", "qwen_sparse_attention",
    "minimax_m3_sparse",
)  # fmt: skip
LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
# Where one of these is a list that is not empty, it has an entry for each layer.
ENTRY_FOR_EACH_LAYER = (
    "layer_types", "mlp_layer_types", "no_rope_layers", "layers_block_type", "layer_rope_theta",
    "kv_sharing_modes", "indexer_types", "swiglu_limits", "swiglu_limits_shared",
    "layers_num_experts", "num_attention_heads_per_layer", "num_key_value_heads_per_layer",
    "activation_sparsity_pattern", "intermediate_size", "moe_layer_freq", "moe_topk",
    "hybrid_layer_pattern", "attn_type_list", "block_configs", "attention_window",
)  # fmt: skip
# These list the numbers of some layers, from 0.
LAYER_NUMBERS = (
    "mlp_only_layers", "moe_layers", "attn_layer_indices", "full_attn_idxs", "local_layer_ids",
)  # fmt: skip


def _every(key: str, default: int, last: Any, others: Any) -> Rule:
    """The last layer of each period is of another kind. The `key` may give the period."""
    return lambda config, layer: others if (layer + 1) % (config.get(key) or default) else last


def _windowed(config: Config) -> bool:
    return bool(config.get("use_sliding_window") and config.get("sliding_window", True))


def _qwen(config: Config, layer: int) -> str:
    return SLIDING if _windowed(config) and layer >= config.get("max_window_layers", 28) else FULL


def _qwen_moe(config: Config, layer: int) -> str:
    early = layer < config.get("max_window_layers", 28)
    return SLIDING if _windowed(config) and early and layer % 2 == 0 else FULL


ALTERNATING = _every("", 2, FULL, SLIDING)
NO_ROPE = {"no_rope_layers": _every("no_rope_layer_interval", 4, 0, 1)}
HYBRID = {"layer_types": _every("full_attention_interval", 4, FULL, "linear_attention")}
# The lists that transformers makes where a config has none, by model type.
IMPLIED_LISTS: dict[str, dict[str, Rule]] = {
    "cohere2": {"layer_types": _every("sliding_window_pattern", 4, FULL, SLIDING)},
    "gemma2": {"layer_types": ALTERNATING},
    "gemma3_text": {"layer_types": _every("sliding_window_pattern", 6, FULL, SLIDING)},
    "gpt_oss": {"layer_types": ALTERNATING},
    "llama4_text": NO_ROPE,
    "olmo3": {"layer_types": _every("", 4, FULL, SLIDING)},
    "qwen2": {"layer_types": _qwen},
    "qwen2_moe": {"layer_types": _qwen_moe},
    "qwen3": {"layer_types": _qwen},
    "qwen3_5_moe_text": HYBRID,
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID,
    "smollm3": NO_ROPE,
    "vaultgemma": {"layer_types": ALTERNATING},
}

LETTER_FOR_EACH_LAYER = "hybrid_override_pattern"
# How the names of lists end that have as many entries as there are layers only by chance.
OTHER_LISTS = ("architectures", "_id", "_ids", "_tokens", "_limit", "_section", "_size")
# These count the layers at the start that are dense.
FIRST_LAYERS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
# These give the length of a pattern that repeats. Some yield to a list.
PERIODS = {
    "attn_layer_period": "",
    "expert_layer_period": "",
    "full_attention_interval": "layer_types",
    "global_attn_every_n_layers": "layer_types",
    "interleave_moe_layer_step": "",
    "moe_layer_freq": "",
    "moe_layer_interval": "",
    "no_rope_layer_interval": "no_rope_layers",
    "sliding_window_pattern": "layer_types",
}
PERIODS_IN_VLLM = {"gpt_oss": {"layer_types": 2}}  # its class does not read the list
# With one of these set, a layer depends on its number in some other way.
BY_NUMBER = (
    "hidden_size_per_layer_input", "linear_attn_config", "moe_layer_end_index",
    "num_kv_shared_layers", "per_layer_config", "scale_attn_by_inverse_layer_idx",
)  # fmt: skip
