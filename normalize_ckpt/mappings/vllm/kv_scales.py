"""What checkpoints call the scales of the FP8 KV cache and of attention, as vLLM takes them."""

import re
from collections.abc import Collection, Iterable


def _usual(name: str) -> tuple[str, ...]:
    return name, f"attn.{name}"


def _cache(side: str) -> tuple[str, ...]:
    projections = (f"{module}_proj.{side}_scale" for module in ("k", "v", "qkv", "qkqkv"))
    others = f"{side}_cache.scale", f"{side}_proj.output_scale"
    return *_usual(f"{side}_scale"), *projections, *others


# By vLLM's parameter: its names within an attention module. vLLM copies a lone k_scale to v_scale.
SPELLINGS = {
    "k_scale": (*_cache("k"), "kv_scale"),
    "v_scale": _cache("v"),
    "q_scale": (*_usual("q_scale"), "q.scale", "q_proj.output_scale"),
    "prob_scale": ("prob_output_scale", "attn.prob_scale"),
    **{f"{side}_zero_point": _usual(f"{side}_zero_point") for side in "qkv"},
}
TAKEN = "|".join(re.escape(name) for names in SPELLINGS.values() for name in names)
# Quantizers save more of the kind, such as the zero points of a projection's outputs.
KIN = r"([qkv]_proj\.)?(q|k|v|kv|prob|output|prob_output)_(scale|zero_point)"
CACHE_SCALE = re.compile(rf".*\.(self_attn|mixer)\.({TAKEN}|{KIN})")


def is_cache_scale(name: str) -> bool:
    return ".experts." not in name and bool(CACHE_SCALE.fullmatch(name))  # the first is quicker


def has_default(parameter: str) -> bool:
    """Whether a checkpoint may leave it unfilled.

    FBGEMM's bound comes from the config, and GPTQ gives all experts biases that start as zeros.
    """
    others = ".input_scale_ub", ".w13_bias", ".w2_bias"
    return parameter.endswith((*(f"attn.{name}" for name in SPELLINGS), *others))


def needed_defaults(defaults: Iterable[str], weights: Collection[str]) -> tuple[str, ...]:
    """The scales are optional, but a model that has the cache's should have them throughout."""
    stored = [name for name in weights if is_cache_scale(name)]
    ends = tuple(
        f"attn.{own}"
        for own in ("k_scale", "v_scale")
        if any(name.endswith(tuple(f".{end}" for end in SPELLINGS[own])) for name in stored)
    )
    return tuple(name for name in defaults if name.endswith(ends))
