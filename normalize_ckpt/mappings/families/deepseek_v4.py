"""DeepSeek V4, which is published under the names of DeepSeek's own code."""

from normalize_ckpt.mappings.architectures import (
    Family,
    Module,
    Modules,
    Settings,
    alike,
    changed,
)
from normalize_ckpt.mappings.families import moe

ATTENTION = {
    "wq_a": "q_rank hidden",
    "q_norm": "q_rank",
    "wq_b": "q q_rank",
    "wkv": "head hidden",
    "kv_norm": "head",
    "wo_a": "o_groups o_group",
    "wo_b": "hidden o_groups",
}
SHARED = {"w1": "shared hidden", "w3": "shared hidden", "w2": "hidden shared"}
# Hyper-connections mix several copies of the hidden state.
MIXING = {"fn": "mixes copies", "base": "mixes", "scale": "3"}
INDEXER = {"wq_b": "index_q q_rank", "weights_proj": "index_heads hidden"}
# By the type of a layer, as transformers 5 lists them: how many tokens share a key and value.
RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


def _compressor(prefix: str, head: str, ratio: int) -> dict[str, Module]:
    """At the lower ratio its windows overlap, which doubles its width."""
    width = f"{head}+{head}" if ratio == 4 else head
    own = alike({"wkv": f"{width} hidden", "wgate": f"{width} hidden", "norm": head}, prefix)
    return own | {f"{prefix}ape": Module(f"{ratio} {width}", bare=True)}


def _layer(settings: Settings, layer: int) -> Modules:
    kind = settings.of_layer("layer_types", layer)
    ratio = RATIOS.get(str(kind)) if kind else settings.of_layer("compress_ratios", layer)
    if ratio not in RATIOS.values():
        raise settings.refusal("compress_ratios", "one of 0, 4 and 128 for each layer")
    hashed = layer < settings.number("num_hash_layers", least=0)
    own = alike(
        {"tid2eid": "tokens choices"} if hashed else {"bias": "experts"}, "ffn.gate.", bare=True
    )
    if ratio:
        own |= _compressor("attn.compressor.", "head", int(ratio))
    if ratio == 4:
        own |= alike(INDEXER, "attn.indexer.") | _compressor(
            "attn.indexer.compressor.", "index_head", 4
        )
    return own


def _hash_layers(settings: Settings) -> int:
    kinds = settings.get("mlp_layer_types")
    return kinds.count("hash_moe") if isinstance(kinds, list) else 3


DEEPSEEK_V4 = Family(
    "deepseek_v4",
    alike({"attn_norm": "hidden", "ffn_norm": "hidden"})
    | alike(ATTENTION, "attn.")
    | {"attn.attn_sink": Module("heads", bare=True)}
    | changed(moe.NUMBERED_EXPERTS, "block_sparse_moe", "ffn")
    | alike(SHARED, "ffn.shared_experts.")
    | alike(MIXING, "hc_attn_", bare=True)
    | alike(MIXING, "hc_ffn_", bare=True),
    {"head_dim": 512, "n_shared_experts": 1, "hc_mult": 4},
    {
        "num_hash_layers": _hash_layers,
        "o_group": lambda s: s.total("num_attention_heads*head_dim") // s.number("o_groups"),
    },
    {**moe.DEEPSEEK_V3.axes, **moe.INDEX_AXES}
    | {
        "q": ("num_attention_heads", "head_dim", "attention heads"),
        "o_groups": ("o_groups", "o_lora_rank", "groups of the attention's output"),
        "o_group": ("o_group", "1", "units of a group"),
        "streams": ("hc_mult", "1", "copies of the hidden state"),
        "copies": ("hc_mult", "hidden_size", "copies of the hidden state"),
        "mixes": ("2*hc_mult+hc_mult*hc_mult", "1", "mixing weights"),
        "tokens": ("vocab_size", "1", "tokens"),
        "choices": ("num_experts_per_tok", "1", "experts of a token"),
    },
    _layer,
    moe.DEEPSEEK_V3.spellings,
    top=alike({"embed": "vocab hidden", "norm": "hidden", "head": "vocab hidden"})
    | alike({"fn": "streams copies", "base": "streams", "scale": "1"}, "hc_head_", bare=True),
    prefix="layers.{layer}.",
)
