"""Fields of a config that must go together. Each has a sound type and range by now."""

from collections.abc import Iterator
from typing import NamedTuple

from normalize_ckpt.findings import one_of, shown
from normalize_ckpt.mappings.by_layer import (
    ENTRY_FOR_EACH_LAYER,
    FULL,
    LAYER_TYPES,
    OWN_TYPES,
    SLIDING,
    TABLED_TYPES,
)
from normalize_ckpt.mappings.config_classes import Section, model_types_of, top_section
from normalize_ckpt.mappings.config_values import (
    COMMON_ROPE_TYPES,
    OLD_ROPE_TYPES,
    OWN_ROPE_TYPES,
    ROPE_TYPES,
)
from normalize_ckpt.mappings.families import family_of
from normalize_ckpt.model import Config, Model

ROPE_KEYS = ("rope_parameters", "rope_scaling")
ROTARY = "partial_rotary_factor"
# The families with tables compute with these, whatever types their classes declare.
NUMBERS = ("rope_theta", "rope_local_base_freq", "sliding_window_pattern", "mm_tokens_per_image")


class Fault(NamedTuple):
    name: str
    found: str
    wanted: str

    def __str__(self) -> str:
        return f"{self.name} {self.found}, but must be {self.wanted}"


def ropes(section: Section) -> Iterator[tuple[str, Config]]:
    """Each set of RoPE settings, with its name. There may be one for each type of layer."""
    for key in ROPE_KEYS if "rope_parameters" in section.types else ():
        if isinstance(rope := section.config.get(key), dict):
            yield section.name(key), rope
            yield from ((section.name(key, k), v) for k, v in rope.items() if isinstance(v, dict))


def _fault(section: Section, key: str, wanted: str) -> Fault:
    for name in section.spellings(key):
        if name in section.config:
            return Fault(section.name(name), f"is {shown(section.config[name])}", wanted)
    return Fault(section.name(key), "is missing", wanted)


def _whole(section: Section, key: str) -> int:
    """0 where the config has no single number."""
    return value if type(value := section.get(key)) is int else 0


def misnamed_type(model: Model) -> Iterator[Fault]:
    if "auto_map" in model.config:
        return
    section = top_section(model.config)
    own = section.model_type
    family, types = family_of(model), model_types_of(model.architecture)
    if family:
        # Mistral's and Llama's classes compute the same, and conversions mix their names.
        mixed = {own, family.model_type} == {"llama", "mistral"}
        if own not in (family.model_type, *types) and not mixed:
            wanted = f"{family.model_type}, that of {model.architecture}"
            yield _fault(section, "model_type", wanted)
    elif types and not section.types:
        yield _fault(section, "model_type", f"{one_of(types)}, that of {model.architecture}")
    for key in section.declared.parts if family else ["text_config"]:  # the table lacks some towers
        named = isinstance(part := model.config.get(key), dict) and "model_type" in part
        if named and f"any:{key}" in section.declared.traits and not section.part(key).types:
            yield _fault(section.part(key), "model_type", "a model type that transformers has")


def _numbers(model: Model, section: Section) -> Iterator[Fault]:
    for key in NUMBERS if family_of(model) and section.types else ():
        superseded = key == "sliding_window_pattern" and section.config.get("layer_types")
        if not superseded and type(section.config.get(key, 0)) not in (int, float):
            yield _fault(section, key, "a number")
    if section.config.get("head_dim") == 0 and "qk_rope_head_dim" not in section.config:
        yield _fault(section, "head_dim", "at least 1")


def pad_row(model: Model, section: Section) -> Iterator[Fault]:
    rows, pad = _whole(section, "vocab_size"), _whole(section, "pad_token_id")
    if rows and "pad_row" in section.declared.traits and not -rows <= pad < rows:
        yield _fault(section, "pad_token_id", f"below vocab_size, {rows}, or null")


def _labels(model: Model, section: Section) -> Iterator[Fault]:
    labels = section.config.get("id2label") or {}
    if not all(str(number).removeprefix("-").isdecimal() for number in labels):
        yield _fault(section, "id2label", "an object whose keys are whole numbers")
    one_label = (len(labels) or section.config.get("num_labels")) == 1
    if one_label and section.config.get("problem_type") == "single_label_classification":
        yield _fault(section, "problem_type", "regression or null, since there is only one label")


def _whole_heads(model: Model, section: Section) -> Iterator[Fault]:
    heads, hidden = _whole(section, "num_attention_heads"), _whole(section, "hidden_size")
    if heads and hidden % heads and "whole_heads" in section.declared.traits:
        wanted = f"a multiple of the {heads} attention heads for transformers' {section.model_type}"
        yield _fault(section, "hidden_size", wanted)


def _experts_per_token(model: Model, section: Section) -> Iterator[Fault]:
    experts = max(
        _whole(section, k) for k in ("num_experts", "num_local_experts", "n_routed_experts")
    )
    chosen = section.get("num_experts_per_tok")
    if experts and type(chosen) is int and not 1 <= chosen <= experts:
        yield _fault(section, "num_experts_per_tok", f"from 1 to the {experts} experts")


def wrong_lengths(section: Section) -> list[str]:
    """The keys of lists by layer. Some go on through the multi-token prediction layers."""
    depth = _whole(section, "num_hidden_layers")
    lengths = {depth, depth + _whole(section, "num_nextn_predict_layers")}
    lists = ((k, v) for k in ENTRY_FOR_EACH_LAYER if isinstance(v := section.config.get(k), list))
    return [k for k, v in lists if depth and len(v) not in lengths and (v or k.endswith("_types"))]


def _lists_by_layer(model: Model, section: Section) -> Iterator[Fault]:
    for key in wrong_lengths(section):
        found = f"has {len(section.config[key])} entries, as if layers were removed or added"
        depth = section.get("num_hidden_layers")
        yield Fault(section.name(key), found, f"a list with one for each of the {depth} layers")
    kinds = section.config.get("layer_types") or []
    tabled = (*TABLED_TYPES, *OWN_TYPES.get(section.model_type, ()))
    if not all(kind in (tabled if family_of(model) else LAYER_TYPES) for kind in kinds):
        yield _fault(section, "layer_types", f"a list of types such as {FULL}")
    slides = SLIDING in kinds or (not kinds and section.model_type.startswith("gemma"))
    if slides and "sliding_window" in section.types and not section.config.get("sliding_window", 1):
        yield _fault(section, "sliding_window", f"the window of the {SLIDING} layers")


def _rope(model: Model, section: Section) -> Iterator[Fault]:
    for name, rope in ropes(section):
        kind = str(rope.get("rope_type", old := rope.get("type", "default")))
        if "type" in rope and OLD_ROPE_TYPES.get(old, old) != OLD_ROPE_TYPES.get(kind, kind):
            yield Fault(f"{name}.type", f"is {old}", f"the same as rope_type, {kind}")
        needed = ROPE_TYPES["longrope" if "long_factor" in rope else kind]  # Phi-3 called it yarn
        for key in (key for key in needed if rope.get(key) is None):
            yield Fault(f"{name}.{key}", "is missing", f"given for RoPE of the type {kind}")
        if family_of(model) and rope.get("rope_theta", True) is None:
            yield Fault(f"{name}.rope_theta", "is null", "a number")
        if "factor" in rope and not rope.keys() & {"rope_type", "type"}:
            message = f"{name} has a factor but no rope_type, so loaders will not scale RoPE"
            model.log.warn("setting-doubtful", message, [name])


def _rope_of_class(model: Model, section: Section) -> Iterator[Fault]:
    """As after taking RoPE settings from another model, or a language model out of its wrapper."""
    config = section.config
    if not family_of(model) or section.path or "text_config" in section.declared.parts:
        return
    known = OWN_ROPE_TYPES.get(section.model_type, COMMON_ROPE_TYPES)
    heads = _whole(section, "num_attention_heads")
    width = _whole(section, "head_dim") or (heads and _whole(section, "hidden_size") // heads)
    for name, rope in ropes(section):
        key = "rope_type" if "rope_type" in rope else "type"
        if (kind := rope.get(key, "default")) not in known:
            wanted = f"one that {section.model_type} has: {one_of(known)}"
            yield Fault(f"{name}.{key}", f"is {kind}", wanted)
        turned = rope.get(ROTARY) or config.get(ROTARY) or 1
        pairs = int(width * turned) // 2 if section.model_type in ("llama", "phi3") else 0
        for key in ROPE_TYPES["longrope"]:
            if pairs and key in rope and len(rope[key]) != pairs:
                wanted = f"a list with one for each of a head's {pairs} rotary pairs"
                yield Fault(f"{name}.{key}", f"has {len(rope[key])} entries", wanted)


RULES = (
    _numbers, pad_row, _labels, _whole_heads, _experts_per_token, _lists_by_layer, _rope,
    _rope_of_class,
)  # fmt: skip
