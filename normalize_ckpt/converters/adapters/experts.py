"""LoRA on fused experts (`target_parameters`), over a base that is stored fused or per expert."""

import re
from collections.abc import Iterator

from normalize_ckpt.converters.adapters.settings import THROUGH_PEFT
from normalize_ckpt.converters.adapters.targets import Targets
from normalize_ckpt.tensors import Delta, Tensor, joined, reshaped, strided, transposed, with_delta

# In the order in which PEFT wraps them, with the per-expert weights that make up their rows.
PARAMETERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# Model types that store an expert as [in, out]; for Qwen3-VL it depends on who saved it.
INPUTS_FIRST = {"gpt_oss": True, "llama4": None, "llama4_text": None, "qwen3_vl_moe": None}
TRUE_SENSE_SINCE = (0, 19, 1)  # before, PEFT took every fused parameter for [experts, in, out]


def expert_weights(
    targets: Targets, module: str, down: Tensor, up: Tensor
) -> Iterator[tuple[str, Tensor]]:
    weights, experts = targets.model.weights, module.removesuffix(".base_layer")
    parameter = _parameter(targets, module, experts)
    fused = targets.find(f"{experts}.{parameter}")
    groups = [] if fused else list(_per_expert(targets, experts, PARAMETERS[parameter]))
    if fused:
        shape = weights[fused].shape
    elif groups:
        first = [weights[name].shape for name in groups[0]]
        shape = (len(groups), sum(rows for rows, *_ in first), *first[0][1:])
    else:
        raise targets.refusal(f"the base has no {experts}.{parameter}, fused or per expert")
    sides = up.shape[0], down.shape[1]
    if len(shape) != 3 or down.shape[0] % shape[0] or sorted(sides) != sorted(shape[1:]):
        raise targets.refusal(f"the LoRA shapes do not fit {experts}.{parameter}, {list(shape)}")
    count, rows, columns = shape
    rank = down.shape[0] // count
    scale = targets.adapter.weight * targets.adapter.settings.scale(f"{experts}.{parameter}", rank)
    flipped = _square_is_flipped(targets, module) if rows == columns else sides != (rows, columns)

    def delta(expert: int, top: int, height: int) -> Delta:
        """A is grouped by expert, but B's columns take the experts in turn."""
        a = reshaped(down, (rank, sides[1]), expert * rank * sides[1])
        b = strided(up, (sides[0], rank), (rank * count, count), expert)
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


def _parameter(targets: Targets, module: str, experts: str) -> str:
    """The key does not name it. With two, the second wraps the first."""
    if f"{experts}.base_layer" in targets.adapter.modules and experts in targets.adapter.modules:
        return list(PARAMETERS)[module == experts]
    listed = [str(name) for name in targets.adapter.settings.get("target_parameters", ())]
    names = [p for p in PARAMETERS if any(f"{experts}.{p}".endswith(name) for name in listed)]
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
    inputs_first = INPUTS_FIRST.get(targets.model.model_type, False)
    version = tuple(map(int, re.findall(r"\d+", targets.adapter.settings.get("peft_version", ""))))
    if inputs_first is None or not (inputs_first or version):
        why = f"{module} has square expert weights, which could be [in, out] or [out, in]"
        raise targets.refusal(why, THROUGH_PEFT)
    return inputs_first or version < TRUE_SENSE_SINCE
