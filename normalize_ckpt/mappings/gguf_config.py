"""A Hugging Face config from GGUF metadata."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.architectures import FAMILIES
from normalize_ckpt.model import Config

USE_BASE = "pass --base with the folder of the original model's config and tokenizer"


class Dialect(NamedTuple):
    """`keys` maps each required GGUF key to its config key. `permuted` names the tensors whose
    rows llama.cpp reordered for its rotary embedding.
    """

    architecture: str
    keys: Mapping[str, str]
    permuted: tuple[str, ...] = ()


KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
OPTIONAL_KEYS = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "rope.freq_base": "rope_theta",
}
GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
SCALING_KEYS = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
DIALECTS = {
    "llama": Dialect("LlamaForCausalLM", KEYS, ("attn_q", "attn_k")),
    "granite": Dialect("GraniteForCausalLM", KEYS | GRANITE_KEYS, ("attn_q", "attn_k")),
}
# Keys that change no answer when they have the value given here. Any other unread key might.
HARMLESS = {
    "vocab_size": None,
    "rope.scaling.finetuned": None,
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
}


def dialect_of(path: Path, metadata: Mapping[str, Any]) -> Dialect:
    name = str(metadata.get("general.architecture"))
    if name not in DIALECTS or metadata.get(f"{name}.expert_count"):
        what = f"{name} with experts" if name in DIALECTS else name
        raise InputError(
            f"{path}: the GGUF architecture {what} is not supported ({', '.join(DIALECTS)} are)",
            "convert the original Hugging Face checkpoint instead",
        )
    return DIALECTS[name]


def config_of(
    path: Path, metadata: Mapping[str, Any], divisors: Sequence[float]
) -> tuple[Config, list[str]]:
    """The config, and the keys that found no place in it. `divisors` is `rope_freqs.weight`."""
    dialect, prefix = dialect_of(path, metadata), f"{metadata['general.architecture']}."
    left = {key.removeprefix(prefix): v for key, v in metadata.items() if key.startswith(prefix)}
    config: Config = {
        "architectures": [dialect.architecture],
        "model_type": FAMILIES[dialect.architecture].model_type,
        "hidden_act": "silu",
        "rope_theta": 10000.0,
    }
    for key, name in {**dialect.keys, **OPTIONAL_KEYS}.items():
        if key in left or key in dialect.keys:
            config[name] = value = left.pop(key, "missing")
            if type(value) not in (int, float) or not 0 < value < math.inf:
                raise InputError(
                    f"{path}: {prefix}{key} is {value}, not a number above 0", USE_BASE
                )
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    head_dim = config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    for key in ("attention.value_length", "rope.dimension_count"):
        if (size := left.pop(key, head_dim)) != head_dim:
            message = f"{path}: {prefix}{key} is {size}, unlike the head size {head_dim}"
            raise InputError(message, USE_BASE)
    scaling = _llama3(path, config, divisors) if divisors else _declared_scaling(path, left)
    if scaling:
        config["rope_scaling"] = scaling  # the spelling that transformers 4 and 5 both read
    unread = (k for k, v in left.items() if k not in HARMLESS or HARMLESS[k] not in (None, v))
    return config, [prefix + key for key in unread]


def _declared_scaling(path: Path, left: dict[str, Any]) -> Config | None:
    if "rope.scale_linear" in left:  # the older spelling
        left.setdefault("rope.scaling.factor", left.pop("rope.scale_linear"))
    kind = left.pop("rope.scaling.type", "linear")
    present = {key: name for key, name in SCALING_KEYS.items() if f"rope.scaling.{key}" in left}
    scaling = {name: left.pop(f"rope.scaling.{key}") for key, name in present.items()}
    if kind not in ("none", "linear", "yarn"):
        raise InputError(f"{path}: the rope scaling {kind} is not supported", USE_BASE)
    if kind == "none" or scaling.get("factor", 0) in (0, 1):
        return None
    return {"rope_type": kind} | (scaling if kind == "yarn" else {"factor": scaling["factor"]})


def _llama3(path: Path, config: Config, divisors: Sequence[float]) -> Config:
    """GGUF keeps only the divisors that the scaling led to. Try the published settings."""
    factor, steps = divisors[-1], config["head_dim"] // 2
    turns = [config["rope_theta"] ** (-i / steps) / math.tau for i in range(int(steps))]
    for original in (8192, 4096, 2048, 16384, 32768):
        ramp = [min(1, max(0, (original * turn - 1) / 3)) for turn in turns]
        if factor >= 1 and len(ramp) == len(divisors):
            pairs = zip(ramp, divisors, strict=True)
            if all(math.isclose(1 / ((1 - r) / factor + r), d, rel_tol=1e-4) for r, d in pairs):
                return {
                    "rope_type": "llama3",
                    "factor": factor,
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                    "original_max_position_embeddings": original,
                }
    raise InputError(f"{path}: rope_freqs.weight fits no known rope scaling", USE_BASE)
