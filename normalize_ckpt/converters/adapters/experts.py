"""LoRA on fused experts (`target_parameters`), over a base that is stored fused or per expert."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from normalize_ckpt.converters.adapters.old_peft import VERSION_MATTERS
from normalize_ckpt.converters.adapters.settings import THROUGH_PEFT
from normalize_ckpt.converters.adapters.targets import Targets
from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.adapter_keys import (
    B_LAYOUT,
    BY_EXPERT,
    BY_RANK,
    EXPERT_LAYOUTS,
    ONCE_BY_EXPERT,
)
from normalize_ckpt.mappings.vendors import EXPERTS
from normalize_ckpt.model import Config
from normalize_ckpt.tensors import Delta, Tensor, joined, reshaped, strided, transposed, with_delta

# In the order in which PEFT wraps them, with the per-expert weights that make up their rows.
PARAMETERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
UNGATED = {"up_proj": ("up_proj",), "down_proj": ("down_proj",)}
# Model types whose class marks its experts as [in, out], but only since transformers 5.
MARKED = ("gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter")
EITHER_WAY = ("llama4", "llama4_text", "qwen3_vl_moe")  # it depends on who saved the base
# PEFT took every fused parameter for [experts, in, out] at first. Then one release swapped the
# axes of those with the mark, and later ones swap the others.
SWAPS_MARKED = (0, 19, 0)


class Stack(NamedTuple):
    """One parameter of a layer's experts: the base's `fused` weight, or else each expert's."""

    parameter: str
    fused: str | None
    groups: list[list[str]]
    shape: Shape


def expert_weights(
    targets: Targets, module: str, down: Tensor, up: Tensor
) -> Iterator[tuple[str, Tensor]]:
    weights, experts = targets.model.weights, module.removesuffix(".base_layer")
    parameter, fused, groups, shape = _stack(targets, module)
    sides = up.shape[0], down.shape[1]
    if len(shape) != 3 or down.shape[0] % shape[0] or sorted(sides) != sorted(shape[1:]):
        raise targets.refusal(f"the LoRA shapes do not fit {experts}.{parameter}, {list(shape)}")
    count, rows, columns = shape
    rank = down.shape[0] // count
    scale = targets.adapter.scale(experts, rank, f".{parameter}")
    flipped = _square_is_flipped(targets, module) if rows == columns else sides != (rows, columns)
    across, between = (1, rank) if _is_by_expert(targets, parameter) else (count, 1)

    def delta(expert: int, top: int, height: int) -> Delta:
        """A is grouped by expert, but in PEFT B's columns take the experts in turn."""
        a = reshaped(down, (rank, sides[1]), expert * rank * sides[1])
        b = strided(up, (sides[0], rank), (rank * count, across), expert * between)
        a, b = (transposed(b), transposed(a)) if flipped else (a, b)
        return Delta(a, reshaped(b, (height, rank), top * rank), scale)

    if fused:
        slices = (reshaped(weights[fused], shape[1:], e * rows * columns) for e in range(count))
        yield fused, joined([with_delta(s, delta(e, 0, rows)) for e, s in enumerate(slices)], shape)
    for expert, names in enumerate(groups):
        height = rows // len(names)
        for i, name in enumerate(names):
            if weights[name].shape != (height, columns):
                why = f"{name} is not {[height, columns]}, the shape of the other experts"
                raise targets.refusal(why)
            yield name, with_delta(weights[name], delta(expert, i * height, height))


def _stack(targets: Targets, module: str) -> Stack:
    weights, experts = targets.model.weights, module.removesuffix(".base_layer")
    parameter = _parameter(targets, module, experts)
    if fused := targets.find(f"{experts}.{parameter}"):
        return Stack(parameter, fused, [], weights[fused].shape)
    if not (groups := list(_per_expert(targets, experts, _parameters(targets)[parameter]))):
        raise targets.refusal(f"the base has no {experts}.{parameter}, fused or per expert")
    first = [weights[name].shape for name in groups[0]]
    shape = (len(groups), sum(rows for rows, *_ in first), *first[0][1:])
    return Stack(parameter, None, groups, shape)


def _parameters(targets: Targets) -> Mapping[str, tuple[str, ...]]:
    vendor = EXPERTS.get(targets.model.model_type)
    return UNGATED if vendor and not vendor.gate else PARAMETERS


def _parameter(targets: Targets, module: str, experts: str) -> str:
    """The key does not name it. With two, the second wraps the first."""
    if f"{experts}.base_layer" in targets.adapter.modules and experts in targets.adapter.modules:
        return list(_parameters(targets))[module == experts]
    listed = targets.adapter.settings.get("target_parameters", ())
    names = [p for p in _parameters(targets) if f"{experts}.{p}".endswith(tuple(listed))]
    if len(names) != 1:
        why = f"target_parameters does not say which parameter {module} changes"
        raise targets.refusal(why, THROUGH_PEFT)
    return names[0]


def _per_expert(targets: Targets, experts: str, parts: tuple[str, ...]) -> Iterator[list[str]]:
    expert = 0
    while targets.find(f"{experts}.{expert}.{parts[0]}.weight"):
        yield [targets.require(f"{experts}.{expert}.{part}.weight") for part in parts]
        expert += 1


def _square_is_flipped(targets: Targets, module: str) -> bool:
    """A layer's other parameter shows it, if it has a LoRA too: the two are never both square."""
    experts, kind = module.removesuffix(".base_layer"), targets.model.model_type
    other = f"{experts}.base_layer" if module == experts else experts
    if up := targets.adapter.modules.get(other, {}).get("up"):
        return up.shape[:1] != _stack(targets, other).shape[1:2]
    why = f"{module} has square expert weights, which could be [in, out] or [out, in]"
    if kind in EITHER_WAY:
        raise targets.refusal(why, THROUGH_PEFT)
    version = targets.adapter.settings.version
    if version and version < SWAPS_MARKED:
        return True
    if (not version or kind in MARKED) and not targets.has_told(VERSION_MATTERS):
        wrong = f"{targets.adapter.path}: {why}, depending on the PEFT and transformers in training"
        targets.model.log.refuse_unless_allowed(VERSION_MATTERS, wrong, THROUGH_PEFT, [module])
    return (kind in MARKED) != (version == SWAPS_MARKED)


def _is_by_expert(targets: Targets, parameter: str) -> bool:
    """Whether lora_B has its columns as Unsloth may order them."""
    fields = targets.adapter.settings.fields
    marks = _part(fields, "auto_mapping")
    for part in (fields, marks):
        own = _part(_part(_part(part, EXPERT_LAYOUTS), "parameters"), parameter)
        if layout := own.get(B_LAYOUT) or part.get(B_LAYOUT):
            return bool(layout == BY_EXPERT)
    kind = targets.model.model_type.removesuffix("_text")
    if not marks.get("unsloth_fixed") or kind not in ONCE_BY_EXPERT:
        return False
    if not targets.has_told("expert-order-assumed"):
        targets.model.log.warn(
            "expert-order-assumed",
            "assumed that the experts' lora_B is grouped by expert, as Unsloth does for adapters "
            f"that it saved with no {B_LAYOUT}; if it is not, set that key to {BY_RANK}",
        )
    return True


def _part(config: Config, key: str) -> Config:
    return value if isinstance(value := config.get(key), dict) else {}
