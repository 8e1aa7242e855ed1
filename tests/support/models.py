"""Tiny random models, saved and run by transformers, and ways to look at a folder."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import ROOT

TOKENS = [1, 17, 5, 99, 250, 3, 42, 7, 8, 200]
SIZES = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 300,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
LATENT = {
    "num_key_value_heads": 8,
    "q_lora_rank": 48,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 128,  # vLLM builds latent attention only with the published head sizes
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
GATED_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 96,
    "shared_expert_intermediate_size": 80,
}
GROUPED_EXPERTS = {
    key: value for key, value in LATENT.items() if "rank" not in key and "head" not in key
}
INDEXED = LATENT | {"kv_lora_rank": 512, "index_n_heads": 4}
NEMOTRON = {
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "ssm_state_size": 24,
    "n_groups": 4,
    "n_routed_experts": 4,
    "moe_intermediate_size": 96,
    "moe_shared_expert_intermediate_size": 80,
    "chunk_size": 4,
}
GRANITE_4 = {
    "layer_types": ["linear_attention", "full_attention"],
    "mamba_n_heads": 8,
    "mamba_d_state": 24,
    "mamba_chunk_size": 4,
    "num_local_experts": 4,
    "shared_intermediate_size": 80,
    "position_embedding_type": "nope",
    "attention_multiplier": 0.2,
    "tie_word_embeddings": True,
}
LLAMA_4 = {"head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 160}
GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
}
GEMMA_4_MOE = GEMMA_4 | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
}
GEMMA_4_EDGE = GEMMA_4 | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "attention_k_eq_v": False,
    "num_global_key_value_heads": None,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 24,
    "vocab_size_per_layer_input": 300,
}
KINDS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 2}),
    "mistral": ("mistral", {"head_dim": 32, "num_key_value_heads": 1}),
    "mistral-tied": ("mistral", {"tie_word_embeddings": True}),
    "granite": ("granite", {"attention_multiplier": 0.1, "residual_multiplier": 0.5}),
    "granite-tied": (
        "granite",
        {"tie_word_embeddings": True, "attention_bias": True, "attention_multiplier": 0.2},
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 2}),
    "qwen2-tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "qwen3-tied": ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "gpt2": ("gpt2", {}),
    "gemma2": ("gemma2", {"head_dim": 16}),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "mamba": ("mamba", {"tie_word_embeddings": True}),
    "neox": ("gpt_neox", {}),
    "phi": ("phi", {}),
    "qwen2-moe": (
        "qwen2_moe",
        EXPERTS | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 48}),
    "qwen3-moe-square": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 64}),
    "qwen3-moe-sparse": (
        "qwen3_moe",
        EXPERTS | {"moe_intermediate_size": 96, "norm_topk_prob": True, "mlp_only_layers": [0]},
    ),
    "deepseek-v2": ("deepseek_v2", LATENT | {"topk_method": "group_limited_greedy"}),
    "deepseek-v2-lite": ("deepseek_v2", LATENT | {"q_lora_rank": None, "n_group": 1}),
    "deepseek-v3": ("deepseek_v3", LATENT),
    "phi3": ("phi3", {"original_max_position_embeddings": 128}),
    "glm": ("glm", {"head_dim": 16}),
    "glm4": ("glm4", {"head_dim": 32}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 128}),
    "ministral3": ("ministral3", {"head_dim": 32}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", {"layer_types": ["sliding_attention", "full_attention"]}),
    "qwen3-next": ("qwen3_next", DELTA_NET | GATED_EXPERTS),
    "qwen3.5-text": ("qwen3_5_text", DELTA_NET),
    "qwen3.5-moe-text": ("qwen3_5_moe_text", DELTA_NET | GATED_EXPERTS),
    "glm-4.5": (
        "glm4_moe",
        GROUPED_EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "glm-4.7-flash": ("glm4_moe_lite", LATENT),
    "glm-5": ("glm_moe_dsa", INDEXED),
    "deepseek-v3.2": ("deepseek_v32", INDEXED),
    "deepseek-v4": (
        "deepseek_v4",
        {
            "num_hidden_layers": 3,
            "compress_ratios": [0, 4, 128],
            "num_hash_layers": 1,
            "num_key_value_heads": 1,
            "q_lora_rank": 48,
            "o_lora_rank": 40,
            "o_groups": 4,
            "index_n_heads": 4,
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "intermediate_size": 96,
        },
    ),
    "minimax-m2": (
        "minimax_m2",
        {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 32},
    ),
    "nemotron-h": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*"}),
    "nemotron-3": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "ME*-E"}),
    "granite-4": ("granitemoehybrid", GRANITE_4),
    "granite-4-dense": ("granitemoehybrid", GRANITE_4 | {"num_local_experts": 0}),
    "llama4-text": ("llama4_text", LLAMA_4),
    "gemma4-text": ("gemma4_text", GEMMA_4_MOE),
}


@torch.no_grad()
def randomize(parameters, scale=0.08):
    """Norms and biases too: at their usual ones and zeros, a mix-up would not show."""
    for name, parameter in parameters:
        centre = "norm" in name or ".ln_" in name or "magnitude" in name
        parameter.copy_(torch.randn_like(parameter) * scale + (centre and "bias" not in name))


def tiny(kind="llama", dtype=torch.bfloat16, seed=0, **changes):
    torch.manual_seed(seed)
    model_type, settings = KINDS[kind]
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(model.named_parameters())
    randomize(pair for pair in model.named_buffers() if pair[0].endswith("correction_bias"))
    return model.to(dtype).eval()


def save_tiny(folder, kind="llama", **changes):
    tiny(kind, **changes).save_pretrained(folder)
    return folder


def load(folder, auto=transformers.AutoModelForCausalLM, dtype=torch.float32):
    """Strictly: transformers would fill a missing weight with noise."""
    model, info = auto.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(info.values()), info
    return model.eval()


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(torch.tensor([tokens])).logits[0].float()


def distance(ours, reference):
    """Relative L2."""
    return float((ours - reference).norm() / reference.norm())


def tensors_in(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def assert_same_tensors(ours, expected):
    assert ours.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (ours[name].dtype, ours[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (ours[name], tensor))), name


def edit_tensors(file, change):
    """`change` edits the dict in place, or returns a new one."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    result = change(tensors)
    save_file(result if isinstance(result, dict) else tensors, file, {"format": "pt"})


def read_json(file):
    return json.loads(file.read_text())


def edit_json(file, **changes):
    """A value of `...` removes its key."""
    fields = read_json(file) | changes
    file.write_text(json.dumps({key: value for key, value in fields.items() if value is not ...}))


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name[0] != ".")
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def with_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(ROOT / "samples" / "models" / "tiny-llama" / name, folder)
    return folder


def codes(report):
    """Less those that every tiny model gets, being saved by transformers 5 with no tokenizer."""
    usual = ("config-respelled", "config-keys-restored", "tokenizer-missing")
    return [finding.code for finding in report.findings if finding.code not in usual]
