"""How vLLM holds quantized weights before it repacks them, which is when rank files fill them."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from math import gcd
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Layout, Shape, Slot, whole
from normalize_ckpt.mappings.architectures import Architecture, Row
from normalize_ckpt.mappings.packings import Packing
from normalize_ckpt.mappings.vllm.kv_scales import SPELLINGS
from normalize_ckpt.mappings.vllm.model_class import OLDEST_LAYOUT, Series, latest

FINEST = 32  # vLLM splits an expert's groups or blocks no further
REFINES_SINCE = {"gptq": OLDEST_LAYOUT, "awq": OLDEST_LAYOUT, "fp8": (0, 29)}

# Marlin's kernel is too wide for a shard of Qwen3.5's gates, so each rank has them whole.
WHOLE_GATES, WHOLE_GATES_SINCE = r"in_proj_[ab]\.", dict.fromkeys(("gptq", "awq"), (0, 22))


class Held(NamedTuple):
    """A component's type, if it is not the model's. Fused parts may share a `single` value."""

    dtype: DType | None = None
    single: bool = False
    even_idle: bool = False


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
GLOBAL, INPUTS_GLOBAL = "weight_global_scale", "input_global_scale"
MXFP4 = dict.fromkeys(("weight_packed", "weight_scale"), Held(DType.U8))
NVFP4 = MXFP4 | {"weight_scale": Held(DType.F8_E4M3), GLOBAL: WIDE}
NVFP4_EXPERTS = NVFP4 | {INPUTS_GLOBAL: WIDE}


class Cache(NamedTuple):
    """The parameters that a method adds to attention, `latent` attention perhaps included.

    Each has a type, if it is not the model's, and a value that stays unless the checkpoint has one.
    """

    initial: Mapping[str, tuple[DType | None, int]] = {}
    shape: Shape = ()
    latent: bool = False


UNSET = Cache({f"{name}_scale": (None, -1) for name in ("q", "k", "v", "prob")})
ONES = Cache(
    {f"{name}_scale": (DType.F32, 1) for name in "qkv"}
    | {f"{name}_zero_point": (None, 0) for name in "qkv"},
    (1,),
)
ONES_BUT_Q = Cache({**ONES.initial, "q_scale": (DType.F32, -1)}, (1,), latent=True)


class Method(NamedTuple):
    """The components that it has a place for. `biased` experts have biases of zeros.

    There are no `experts` where they are held in a form that no table describes.
    """

    linear: Mapping[str, Held]
    experts: Mapping[str, Held] = {}
    cache: Cache = Cache()
    biased: bool = False


def _compressed(methods: Mapping[Series, Method]) -> dict[Series, Method]:
    caches = {OLDEST_LAYOUT: ONES, (0, 35): ONES_BUT_Q}
    return {
        series: latest(methods, series)._replace(cache=latest(caches, series))
        for series in methods.keys() | caches.keys()
    }


GPTQ = {
    OLDEST_LAYOUT: Method(GROUPED | {"g_idx": Held(DType.I32, single=True, even_idle=True)}),
    (0, 30): Method(GROUPED, GROUPED, biased=True),
}
WNA16 = _compressed({OLDEST_LAYOUT: Method(PACKED), (0, 31): Method(PACKED, PACKED_EXPERTS)})
# By method and codes: the series in which each way came.
METHODS: Mapping[tuple[str, str], Mapping[Series, Method]] = {
    ("gptq", "int4"): GPTQ,
    ("gptq", "int8"): GPTQ,
    ("awq", "int4"): {OLDEST_LAYOUT: Method(GROUPED, GROUPED)},
    ("fp8", "float8"): {OLDEST_LAYOUT: Method(FP8, FP8_EXPERTS, UNSET)},
    ("compressed-tensors", "float8"): _compressed({OLDEST_LAYOUT: Method(FP8, FP8_EXPERTS)}),
    ("compressed-tensors", "int8"): _compressed({OLDEST_LAYOUT: Method(INT8, INT8)}),
    ("compressed-tensors", "packed int4"): WNA16,
    ("compressed-tensors", "packed int8"): WNA16,
    ("compressed-tensors", "mxfp4"): _compressed({OLDEST_LAYOUT: Method(MXFP4, MXFP4)}),
    ("compressed-tensors", "nvfp4"): _compressed({OLDEST_LAYOUT: Method(NVFP4, NVFP4_EXPERTS)}),
}
CHANGES = {series for own in METHODS.values() for series in own}
CHANGES |= {*REFINES_SINCE.values(), *WHOLE_GATES_SINCE.values()}


class Holding(NamedTuple):
    """One series' way with one model. Experts get blocks with a side of `refined`, if any."""

    packing: Packing
    method: Method
    refined: int = 0

    def held(self, row: Row) -> Held | None:
        held = (self.method.experts if row.of_experts else self.method.linear).get(row.part)
        idle = row.name and row.part and self.packing.parts[row.part].idle
        return held if held and (held.even_idle or not idle) else None

    def rows(self, stored: Iterable[Row]) -> Iterator[Row]:
        """A row without a name is zeros."""
        for row in stored:
            if not row.part or self.held(row):
                yield row
            if row.part == GLOBAL and row.expert is not None:  # which nothing reads without W4A4
                stem, part = row.stem.replace(GLOBAL, INPUTS_GLOBAL), INPUTS_GLOBAL
                yield row._replace(name="", stem=stem, part=part)
            if self.method.biased and row.part == "scales" and row.expert is not None:
                stem = row.stem.removesuffix(row.part) + "bias"
                bias = Row("", "", row.axes[1:], row.shape[1:], stem, row.layer, row.expert)
                yield bias._replace(experts=row.experts)

    def attention(self, architecture: Architecture, layer: str, usual: DType) -> Layout:
        """For the layer with this prefix."""
        cache, weights, slots = self.method.cache, architecture.model.weights, {}
        if "kv_rank" in architecture.axes and not cache.latent:
            return {}
        module = f"{layer}self_attn."
        for own, (dtype, value) in cache.initial.items():
            slot, names = Slot(dtype or usual, cache.shape), SPELLINGS[own]
            found = (
                n for name in names if (n := module + name) in weights and weights[n].size == 1
            )
            if name := next(found, None):
                slots[own] = slot._replace(pieces=((name, whole((1,))),))
            else:
                slots[own] = slot._replace(constant=_bytes(value, slot.dtype))
        return slots


def _bytes(value: int, dtype: DType) -> bytes:
    """A slot of zeros has none. A small number in bfloat16 is the upper half of its float32."""
    data = struct.pack("<e" if dtype is DType.F16 else "<f", value)
    return data[-dtype.size :] if value else b""


def refinement(packing: Packing, series: Series, share: int, hidden: int) -> int:
    """The smaller group that vLLM gives experts of which a rank has no whole groups, or 0."""
    side = gcd(packing.group, share, hidden, packing.block if packing.block > 1 else 0)
    since = REFINES_SINCE.get(packing.method)
    return side if since and series >= since and packing.group and side >= FINEST else 0
