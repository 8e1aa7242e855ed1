"""The names that Mistral and Meta give Llama's weights, and how they store each."""

import re
from typing import NamedTuple


class VendorWeight(NamedTuple):
    """`axis` is the one that Meta's model-parallel parts cut; with None, each part has it all.

    `heads` is the config key that counts its heads. `paired` rows are in the order that pairs
    neighbours for RoPE, where transformers pairs the two halves of a head.
    """

    name: str
    axis: int | None = None
    heads: str = ""
    paired: bool = False


EMBEDDING = "tok_embeddings.weight"
QUERIES, KEYS = "num_attention_heads", "num_key_value_heads"
TOP = {
    "tok_embeddings": VendorWeight("model.embed_tokens", 0),
    "norm": VendorWeight("model.norm"),
    "output": VendorWeight("lm_head", 0),
}
LAYER = {
    "attention_norm": VendorWeight("input_layernorm"),
    "attention.wq": VendorWeight("self_attn.q_proj", 0, QUERIES, paired=True),
    "attention.wk": VendorWeight("self_attn.k_proj", 0, KEYS, paired=True),
    "attention.wv": VendorWeight("self_attn.v_proj", 0, KEYS),
    "attention.wo": VendorWeight("self_attn.o_proj", 1),
    "ffn_norm": VendorWeight("post_attention_layernorm"),
    "feed_forward.w1": VendorWeight("mlp.gate_proj", 0),
    "feed_forward.w2": VendorWeight("mlp.down_proj", 1),
    "feed_forward.w3": VendorWeight("mlp.up_proj", 0),
    "feed_forward.gate": VendorWeight("block_sparse_moe.gate"),
}
NAME = re.compile(r"(?:layers\.(\d+)\.)?(.+)\.weight")
EXPERT = re.compile(r"feed_forward\.(experts\.\d+\.w[123])")
ROPE_CACHE = re.compile(r"(.+\.)?rope\.freqs|freqs_cis")


def weight_named(name: str) -> VendorWeight | None:
    """With its whole Hugging Face name."""
    if not (match := NAME.fullmatch(name)):
        return None
    layer, module = match.groups()
    weight = (TOP if layer is None else LAYER).get(module)
    if layer is not None and (expert := EXPERT.fullmatch(module)):
        weight = VendorWeight(f"block_sparse_moe.{expert[1]}", int(module.endswith("w2")))
    prefix = "" if layer is None else f"model.layers.{layer}."
    return weight and weight._replace(name=f"{prefix}{weight.name}.weight")
