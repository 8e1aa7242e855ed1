"""Activation order: a list of the group that each input belongs to."""

from array import array
from functools import cache

from normalize_ckpt.converters.quantized.layers import Layer
from normalize_ckpt.dtypes import DType
from normalize_ckpt.tensors import Tensor


def shuffled_groups(
    layer: Layer, part: str, inputs: int, size: int, unset: int | None = None
) -> Tensor | None:
    """The list, unless it says what no list would: in order, or all `unset`."""
    order, data = layer.read(part, [DType.I32])
    layer.require(order, part, (inputs,))
    indices, groups = array("i", data()), -(-inputs // size)
    if indices == in_order(inputs, size) or (used := set(indices)) == {unset}:
        return None
    if min(used) < 0 or max(used) >= groups:
        raise layer.refusal(f"its {part} has a group index outside 0 to {groups - 1}")
    return order


@cache
def in_order(inputs: int, size: int) -> "array[int]":
    return array("i", (i // size for i in range(inputs)))
