"""How vLLM holds quantized weights before it repacks them, which is when rank files fill them."""

import struct
from collections.abc import Iterator, Mapping
from math import gcd
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Layout, Slot, whole
from normalize_ckpt.mappings.architectures import Architecture, Row
from normalize_ckpt.mappings.packings import Packing, stored_rows
from normalize_ckpt.mappings.vllm.schemes import OLDEST, Series

FINEST = 32  # vLLM splits an expert's groups or blocks no further
REFINES_SINCE = {"gptq": OLDEST, "awq": OLDEST, "fp8": (0, 29)}
MINUS_ONE = {DType.BF16: b"\x80\xbf", DType.F16: b"\x00\xbc", DType.F32: struct.pack("<f", -1)}


class Held(NamedTuple):
    """A component's type, if it is not the model's. Fused parts may share a `single` value."""

    dtype: DType | None = None
    single: bool = False


WORD, WIDE, OWN = Held(DType.I32), Held(DType.F32), Held()
GROUPED = {"qweight": WORD, "qzeros": WORD, "scales": OWN}
FP8 = {
    "weight": Held(DType.F8_E4M3),
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "input_scale"), WIDE),
}
FP8_EXPERTS = FP8 | {"input_scale": Held(DType.F32, single=True)}
INT8 = FP8_EXPERTS | {"weight": Held(DType.I8)}
PACKED = {
    **dict.fromkeys(("weight_packed", "weight_zero_point"), WORD),
    "weight_scale": OWN,
    "weight_shape": Held(DType.I64, single=True),
}
PACKED_EXPERTS = PACKED | {"weight_shape": Held(single=True)}


class Method(NamedTuple):
    """The components that it has a place for, and the first series known to keep them so.

    `biased` experts have biases of zeros.
    """

    linear: Mapping[str, Held]
    since: Series
    experts: Mapping[str, Held]
    experts_since: Series
    biased: bool = False


GPTQ = Method(GROUPED, OLDEST, GROUPED, OLDEST, biased=True)
WNA16 = Method(PACKED, OLDEST, PACKED_EXPERTS, OLDEST)
METHODS = {
    ("gptq", "int4"): GPTQ,
    ("gptq", "int8"): GPTQ,
    ("awq", "int4"): Method(GROUPED, OLDEST, GROUPED, OLDEST),
    ("fp8", "float8"): Method(FP8, OLDEST, FP8_EXPERTS, OLDEST),
    ("compressed-tensors", "float8"): Method(FP8, OLDEST, FP8_EXPERTS, OLDEST),
    ("compressed-tensors", "int8"): Method(INT8, OLDEST, INT8, OLDEST),
    ("compressed-tensors", "packed int4"): WNA16,
    ("compressed-tensors", "packed int8"): WNA16,
}
# What checkpoints call the scales of the KV cache, within a layer.
CACHE_SCALES = {
    "k_scale": ("self_attn.k_scale", "self_attn.kv_scale", "self_attn.k_proj.output_scale"),
    "v_scale": ("self_attn.v_scale", "self_attn.v_proj.output_scale"),
}


class Holding(NamedTuple):
    """One series' way with one model. Experts get blocks with a side of `refined`, if any."""

    packing: Packing
    method: Method
    refined: int = 0

    def held(self, row: Row) -> Held:
        return (self.method.linear if row.expert is None else self.method.experts)[row.part]

    def rows(self, architecture: Architecture) -> Iterator[Row]:
        """A row without a name is zeros."""
        for row in stored_rows(architecture):
            if not row.part or not self.packing.parts[row.part].idle:
                yield row
            if self.method.biased and row.part == "scales" and row.expert is not None:
                stem = row.stem.removesuffix(row.part) + "bias"
                yield Row("", "", row.axes[1:], row.shape[1:], stem, row.layer, row.expert)

    def attention(self, architecture: Architecture, layer: str, dtype: DType) -> Layout:
        """The parameters that the method adds to the attention of the layer with this prefix."""
        model = architecture.model
        slots = _attention(self.packing.method, dtype, "kv_rank" in architecture.axes)
        for own, names in CACHE_SCALES.items():
            found = [layer + name for name in names if layer + name in model.weights]
            if found and own in slots and model.weights[found[0]].size == 1:
                slots[own] = Slot(*slots[own][:2], ((found[0], whole((1,))),))
        return slots


def _attention(method: str, dtype: DType, latent: bool) -> Layout:
    if method == "fp8" and not latent:
        unset = Slot(dtype, (), constant=MINUS_ONE[dtype])
        return {f"{name}_scale": unset for name in ("q", "k", "v", "prob")}
    if method != "compressed-tensors":
        return {}
    scales = {"q": -1, "k": 1, "v": 1}
    return {
        f"{name}_scale": Slot(DType.F32, (1,), constant=struct.pack("<f", value))
        for name, value in scales.items()
    } | {f"{name}_zero_point": Slot(dtype, (1,)) for name in scales}


def refinement(packing: Packing, series: Series, share: int, hidden: int) -> int:
    """The smaller group that vLLM gives experts of which a rank has no whole groups, or 0."""
    side = gcd(packing.group, share, hidden, packing.block if packing.block > 1 else 0)
    since = REFINES_SINCE.get(packing.method)
    return side if since and series >= since and packing.group and side >= FINEST else 0
