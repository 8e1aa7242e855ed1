"""Settings that transformers reads under a vendor's keys, and saves under keys of its own.

Older engines, and the vendor's remote code, read only the vendor's. Each function gives the keys to
change, with `...` for one to remove. It gives none if the vendor's keys cannot say the same.
"""

from collections.abc import Callable

from normalize_ckpt.mappings.by_layer import FULL, INDEXED
from normalize_ckpt.mappings.families.deepseek_v4 import RATIOS
from normalize_ckpt.mappings.families.hybrid import NEMOTRON_LETTERS
from normalize_ckpt.model import Config

KINDS, ROPE = "layer_types", "rope_parameters"


def _pattern(config: Config, start: str = "") -> Config:
    key = f"{start}layers_block_type"
    letters = "".join(NEMOTRON_LETTERS[kind] for kind in config[key])
    return {key: ..., f"{start}hybrid_override_pattern": letters}


def _mamba_layers(config: Config) -> Config:
    older = {"linear_attention": "mamba", FULL: "attention"}
    return {KINDS: [older.get(kind, kind) for kind in config[KINDS]]}


def _all_indexed(config: Config) -> Config:
    """Releases of transformers disagree on the name of this type, and each rejects another's."""
    return {KINDS: ...} if set(config[KINDS]) <= set(INDEXED) else {}


def _global_heads(config: Config) -> Config:
    given = {int(layer): own for layer, own in config["per_layer_config"].items()}
    full = [given.pop(i, {}) for i, kind in enumerate(config[KINDS]) if kind == FULL]
    keys = {"head_dim": "global_head_dim"}
    if config.get("attention_k_eq_v"):
        keys["num_key_value_heads"] = "num_global_key_value_heads"
    if given or full[0].keys() - keys or any(own != full[0] for own in full):
        return {}
    return {"per_layer_config": ...} | {old: (config | full[0])[new] for new, old in keys.items()}


def _compress_ratios(config: Config) -> Config:
    if not config.get("compress_rates", {}).items() <= RATIOS.items():
        return {}
    ratios = [RATIOS[kind] for kind in config[KINDS]]
    return {KINDS: ..., "compress_rates": ..., "compress_ratios": ratios}


def _hash_layers(config: Config) -> Config:
    kinds = config["mlp_layer_types"]
    hashed = kinds.count("hash_moe")
    first = set(kinds[hashed:]) <= {"moe"}
    return {"mlp_layer_types": ..., "num_hash_layers": hashed} if first else {}


def _compressed_rope(config: Config) -> Config:
    """The vendor's scaling is for the compressed layers only, and does not scale attention."""
    main, compress = config[ROPE]["main"], config[ROPE]["compress"]
    turned = "partial_rotary_factor"
    if main["rope_type"] != "default" or main.get(turned) != compress.get(turned):
        return {}
    scaling = {key: v for key, v in compress.items() if (key, v) != ("attention_factor", 1)}
    return {ROPE: scaling | {"rope_theta": main["rope_theta"]}} | {
        "rope_theta": main["rope_theta"],
        "compress_rope_theta": compress["rope_theta"],
    }


def _axial_rope(config: Config) -> Config:
    """These towers have no other RoPE, and transformers takes the default for it."""
    rope = config[ROPE]
    return {ROPE: rope | {"rope_type": "default"}} if rope["rope_type"] == "axial" else {}


REVERSALS: dict[str, tuple[Callable[[Config], Config], ...]] = {
    "deepseek_v32": (_all_indexed,),
    "deepseek_v4": (_compress_ratios, _hash_layers, _compressed_rope),
    "gemma4_text": (_global_heads,),
    "gemma4_vision": (_axial_rope,),
    "glm_moe_dsa": (_all_indexed,),
    "granitemoehybrid": (_mamba_layers,),
    "nemotron_h": (
        lambda config: _pattern(config) | {"num_hidden_layers": len(config["layers_block_type"])},
        lambda config: _pattern(config, "mtp_"),
    ),
    "pixtral": (_axial_rope,),
}
