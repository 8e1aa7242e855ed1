"""A tiny model as Meta's and Mistral's own consolidated files have it."""

import re

import torch

from tests.support.models import read_json, tensors_in

SPELLINGS = {
    "model.embed_tokens": "tok_embeddings", "lm_head": "output", "^model.": "",
    "self_attn.(.)_proj": r"attention.w\1", "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm", "mlp|block_sparse_moe": "feed_forward",
    "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3",
}  # fmt: skip
COMMON = {"dim": 128, "n_layers": 2, "n_heads": 8, "norm_eps": 1e-5, "rope_theta": 5000.0}
MISTRAL = COMMON | {"hidden_dim": 192, "vocab_size": 300, "max_position_embeddings": 128}
PARAMS = {
    "llama": COMMON | {"n_kv_heads": 4, "multiple_of": 64, "vocab_size": -1},
    "mistral": MISTRAL | {"n_kv_heads": 2, "head_dim": 32},
    "mixtral": MISTRAL | {"n_kv_heads": 4, "moe": {"num_experts": 4, "num_experts_per_tok": 2}},
}


def as_the_vendor_has_it(original):
    head_dim, tensors = read_json(original / "config.json").get("head_dim") or 16, {}
    for name, tensor in tensors_in(original).items():
        if "q_proj" in name or "k_proj" in name:
            halves = tensor.unflatten(0, (-1, 2, head_dim // 2))
            tensor = torch.stack([halves[:, 0], halves[:, 1]], 2).flatten(0, 2)
        for pattern, spelling in SPELLINGS.items():
            name = re.sub(pattern, spelling, name)
        tensors[name] = tensor
    return tensors
