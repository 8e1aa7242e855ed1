"""Gives each expert weights of its own, which is how vLLM loads experts that are quantized."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from normalize_ckpt.mappings.architectures import Row
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor, reshaped, strided

PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def unstack_experts(model: Model, is_spared: Callable[[str], bool]) -> None:
    """Unless the family's table takes them only in stacks, or one of a layer's stacks is spared."""
    if not (architecture := architecture_of(model)):
        return
    stacks = [row for row in architecture.rows() if row.axes[:1] == ("stack",)]
    spared = {row.layer for row in stacks if is_spared(row.name) or row.name not in model.weights}
    stacks = [row for row in stacks if row.layer not in spared]
    if not stacks or any(row.name.rpartition(".")[2] not in PARTS for row in stacks):
        return
    trial = architecture_of(replace(model, weights=(weights := _apart(model.weights, stacks))))
    if trial and {row.name for row in stacks}.isdisjoint(row.name for row in trial.rows()):
        model.weights, model.unmerged = weights, _apart(model.unmerged, stacks)


def _apart(weights: dict[str, Tensor], stacks: list[Row]) -> dict[str, Tensor]:
    weights = dict(weights)
    for row in (row for row in stacks if row.name in weights):
        weights |= _experts(row, weights.pop(row.name))
    return weights


def _experts(row: Row, stack: Tensor) -> Iterator[tuple[str, Tensor]]:
    (block, _, name), (count, height, width) = row.name.rpartition("."), row.shape
    for expert in range(count):
        matrix = reshaped(stack, (height, width), expert * height * width)
        for i, part in enumerate(parts := PARTS[name]):
            if row.inputs_first:
                outputs = width // len(parts)
                own = strided(matrix, (outputs, height), (1, width), i * outputs)
            else:
                outputs = height // len(parts)
                own = reshaped(matrix, (outputs, width), i * outputs * width)
            yield f"{block}.{expert}.{part}.weight", own
