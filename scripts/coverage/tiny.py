"""A tiny random model of any architecture, made by shrinking transformers' default config."""

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.support.models import randomize

MOST_PARAMETERS = 60_000_000
LAYERS = 4
# Each replaces the default where the config has that key. 48 expert units a rank need padding.
SIZES = {
    key: value
    for value, keys in [
        (128, "hidden_size n_embd d_model embed_dim word_embed_proj_dim out_hidden_size"),
        (192, "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp"),
        (192, "dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size"),
        (96, "moe_intermediate_size expert_ffn_hidden_size"),
        (64, "shared_expert_intermediate_size shared_intermediate_size"),
        (64, "moe_shared_expert_intermediate_size"),
        (LAYERS, "num_hidden_layers n_layer n_layers num_layers"),
        (2, "depth num_experts_per_tok moe_topk moe_k top_k_experts"),
        (4, "num_attention_heads n_head n_heads num_heads"),
        (2, "num_key_value_heads num_global_key_value_heads"),
        (32, "head_dim global_head_dim"),
        (300, "vocab_size vocab_size_per_layer_input"),
        (256, "max_position_embeddings n_positions"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
        (1, "n_group topk_group first_k_dense_replace num_dense_layers"),
        (48, "q_lora_rank"),
        (32, "kv_lora_rank linear_key_head_dim linear_value_head_dim"),
        (2, "linear_num_key_heads n_groups mamba_n_groups"),
        (4, "linear_num_value_heads"),
        (8, "mamba_n_heads mamba_num_heads"),
        (32, "mamba_d_head mamba_head_dim"),
        (256, "mamba_d_ssm"),
        (16, "mamba_d_state ssm_state_size state_size hidden_size_per_layer_input"),
    ]
    for key in keys.split()
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
# What the rules above leave invalid or unlike the published models, by model type.
CHANGES = {
    "mamba2": {"num_heads": 8},
    "gptj": {"rotary_dim": 16},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": HYBRID,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "falcon": {"ffn_hidden_size": 512},
    "gemma3n_text": SLIDING | {"num_kv_shared_layers": 2, "intermediate_size": 192},
    "gemma4_text": SLIDING | {"enable_moe_block": True},
    "zaya": {"num_experts_per_tok": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "deepseek_v4": {"head_dim": 512},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "youtu": {"kv_lora_rank": 512},  # vLLM splits its attention only at a size that MLA takes
    "gemma": {"use_bidirectional_attention": False},  # vLLM reads PaliGemma's text causally
    "dots1": {"n_shared_experts": 1},
}


def architectures():
    """The model type and the auto class of each of transformers' text generators."""
    tables = {
        transformers.AutoModelForImageTextToText: "IMAGE_TEXT_TO_TEXT",
        transformers.AutoModelForCausalLM: "CAUSAL_LM",
    }
    found = {}
    for auto, task in tables.items():
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            if name not in found or model_type.endswith("_text"):
                found[name] = model_type, auto
    return found


def shrunk(default):
    """Only the changes are passed on, so that the class derives the rest from them."""
    fields = default.to_dict()
    changes = {k: v for k, v in SIZES.items() if k in fields and not isinstance(fields[k], list)}
    changes |= {key: value for key, value in TOKENS.items() if fields.get(key) is not None}
    if "kv_lora_rank" in fields:
        changes["num_key_value_heads"] = SIZES["num_attention_heads"]
        changes.pop("head_dim", None)
    for key in default.sub_configs:
        inner = getattr(default, key, None)
        if inner is None and key == "vision_config":
            inner = default.sub_configs[key]()
        if inner is not None:
            changes[key] = shrunk(inner)
    return type(default)(**changes | CHANGES.get(default.model_type, {}))


def make(name):
    model_type, _ = architectures()[name]
    kind = getattr(transformers, name)
    default = kind.config_class() if kind.config_class else None
    config = shrunk(default or transformers.AutoConfig.for_model(model_type))
    with torch.device("meta"):
        if (size := kind(config).num_parameters()) > MOST_PARAMETERS:
            raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind(config)
    state = model.state_dict().items()
    randomize((key, tensor) for key, tensor in state if tensor.is_floating_point())
    for _, tensor in state:  # rounded in place, since a cast would also round the rotary tables
        tensor.copy_(tensor.bfloat16() if tensor.is_floating_point() else tensor)
    return model.eval()
