"""The settings of RoPE, from keys and from tensors that hold their results."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.gguf.draft import SCALING, USE_BASE, Draft
from normalize_ckpt.model import Config

KIND, FACTOR = f"{SCALING}rope_type", f"{SCALING}factor"
ORIGINAL = "original_max_position_embeddings"
DIVISORS = "rope_freqs.weight"
LLAMA3_KEYS = ("low_freq_factor", "high_freq_factor", ORIGINAL)
LLAMA3_PUBLISHED = [(1.0, 4.0, original) for original in (8192, 4096, 2048, 16384, 32768)]


def scaling_keys(settings: Mapping[str, Any]) -> Config:
    return {SCALING + name: value for name, value in settings.items()}


def whole_head(draft: Draft) -> None:
    head = draft["head_dim"]
    if (size := draft.number("rope.dimension_count", head)) != head or head % 2:
        raise draft.refusal("rope.dimension_count", f"is {size}; it must be head_dim, and even")


def part_of_head(draft: Draft) -> None:
    head = draft["head_dim"]
    if (size := draft.number("rope.dimension_count", head)) > head:
        raise draft.refusal("rope.dimension_count", f"is {size}, more than head_dim ({head})")
    share = size / head  # loaders round head * share down
    share = share if head * share >= size else math.nextafter(share, 1)
    draft.recorded["partial_rotary_factor"] = share


def scaling(draft: Draft) -> None:
    """Linear, YaRN or Llama 3's."""
    draft.read("rope.freq_base", "rope_theta", assume=10000.0)
    kind = draft.unread.pop("rope.scaling.type", "linear")
    older = draft.number("rope.scale_linear", 0, zero=True)
    factor = draft.number("rope.scaling.factor", older, zero=True)
    if kind not in ("none", "linear", "yarn"):
        raise draft.refusal("rope.scaling.type", f"is {kind}, which is not supported")
    if kind == "none" or factor in (0, 1):
        draft.recorded[KIND] = "default"
        if DIVISORS in draft.shapes:
            _llama3(draft)
    else:
        draft.recorded |= {KIND: kind, FACTOR: float(factor)}
    if draft[KIND] == "yarn":
        _yarn(draft)


def _yarn(draft: Draft) -> None:
    context = draft["max_position_embeddings"]
    draft.read("rope.scaling.original_context_length", SCALING + ORIGINAL, assume=context)
    draft.read("rope.scaling.yarn_beta_fast", f"{SCALING}beta_fast", assume=32.0)
    draft.read("rope.scaling.yarn_beta_slow", f"{SCALING}beta_slow", assume=1.0)
    if "rope.scaling.yarn_truncate" in draft.unread:
        draft.recorded[f"{SCALING}truncate"] = bool(draft.unread.pop("rope.scaling.yarn_truncate"))
    # The converter puts two settings under this key. One below 1 is vLLM's old `attn_factor`,
    # which no loader reads any more, so it stays unread and is reported.
    key = "rope.scaling.yarn_attn_factor"
    if isinstance(factor := draft.unread.get(key), float) and factor >= 1:
        draft.assumed[f"{SCALING}attention_factor"] = draft.number(key)


def _llama3(draft: Draft) -> None:
    """GGUF keeps only the divisors that the scaling led to. Try the settings that are known."""
    divisors = draft.floats(DIVISORS)
    given = tuple(draft.base.get(SCALING + key) for key in LLAMA3_KEYS)
    if draft.base.get(KIND) == "llama3":
        candidates = [(draft.base.get(FACTOR), *given)]
    elif set(divisors) == {1}:
        return
    else:
        candidates = [(divisors[-1], *settings) for settings in LLAMA3_PUBLISHED]
    for factor, *settings in candidates:
        if _gives(divisors, draft["rope_theta"], draft["head_dim"] // 2, (factor, *settings)):
            draft.recorded |= {KIND: "llama3", FACTOR: factor}
            draft.assumed |= scaling_keys(dict(zip(LLAMA3_KEYS, settings, strict=True)))
            return
    whose = "does not fit the base's" if draft.base else "fits no known"
    raise InputError(f"{draft.path}: {DIVISORS} {whose} rope scaling", USE_BASE)


def _gives(divisors: Sequence[float], theta: float, steps: int, settings: Sequence[Any]) -> bool:
    factor, low, high, original = settings
    usable = all(type(value) in (int, float) and value > 0 for value in settings)
    if not usable or low == high or len(divisors) != steps:
        return False
    turns = (original * theta ** (-i / steps) / math.tau for i in range(steps))
    ramp = (min(1, max(0, (turn - low) / (high - low))) for turn in turns)
    pairs = zip(ramp, divisors, strict=True)
    return all(math.isclose(d * ((1 - r) / factor + r), 1, rel_tol=1e-4) for r, d in pairs)


def longrope(draft: Draft) -> None:
    """Phi-3's, which no key announces. Its class takes no other scaling."""
    context = draft["max_position_embeddings"]
    draft.read("rope.freq_base", "rope_theta", assume=10000.0)
    draft.read("rope.scaling.original_context_length", ORIGINAL, assume=context)
    names = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("short", "long")}
    if not all(name in draft.shapes for name in names.values()):
        draft.recorded[KIND] = "default"
        return
    draft.unread.pop("rope.scaling.type", None)
    factors = {key: draft.floats(name) for key, name in names.items()}
    steps = int(draft["head_dim"] * draft["partial_rotary_factor"]) // 2
    for key, name in names.items():
        if len(factors[key]) != steps or not all(0 < x < math.inf for x in factors[key]):
            problem = f"requires {steps} values above 0 in {name}"
            raise draft.refusal("rope.dimension_count", problem)
    draft.recorded |= scaling_keys({"rope_type": "longrope"} | factors)
    original = max(2, draft[ORIGINAL])
    usual = math.sqrt(1 + math.log(max(1, context / original)) / math.log(original))
    factor = draft.number("rope.scaling.attn_factor", usual)
    if not math.isclose(factor, usual, rel_tol=1e-6):  # transformers reads the first, vLLM the rest
        keys = ("attention_factor", "short_mscale", "long_mscale")
        draft.assumed |= scaling_keys(dict.fromkeys(keys, factor))
