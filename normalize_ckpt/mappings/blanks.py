"""What a quantized weight's components hold where it has grown, so that it decodes to zeros."""

import struct

from normalize_ckpt.dtypes import DType
from normalize_ckpt.mappings.packings import WHOLE, Packing, packing_of, settings_of
from normalize_ckpt.model import Model

WORDS = ("qweight", "weight_packed")
SCALES = ("weight_scale", "weight_scale_inv")
ORDERS = ("g_idx", "weight_g_idx")
SHAPE = "weight_shape"
ONE = {
    DType.F32: struct.pack("<f", 1),
    DType.F16: struct.pack("<e", 1),
    DType.BF16: struct.pack("<f", 1)[2:],
    DType.F8_E8M0: b"\x7f",
    DType.U8: b"\x7f",
}


def blank(packing: Packing, part: str, dtype: DType) -> bytes:
    """One item, or nothing for zero bits.

    Codes in words are offset, so their scale is 0; where a whole row has one scale, they are the
    middle code. The others are 0 with a scale of 1, since some FP8 kernels make NaN of tiny ones.
    """
    if part in WORDS and packing.group == WHOLE:
        bits = int(packing.form.rpartition("int")[2])
        return sum(1 << top for top in range(bits - 1, 32, bits)).to_bytes(4, "little")
    return ONE.get(dtype, b"") if part in SCALES and "weight" in packing.parts else b""


def blank_inputs(model: Model) -> bool:
    """Whether old rows can get zeros: not if each has one zero point of its own."""
    if not (packing := packing_of(model)) or packing.group != WHOLE:
        return True
    if packing.method == "gptq":
        return settings_of(model).get("sym") is not False
    points = (packing.parts.get(part) for part in ("qzeros", "weight_zero_point"))
    return all(not part or part.idle for part in points)


def is_reordered(model: Model, packing: Packing) -> bool:
    """Whether inputs belong to other groups than their places say."""
    listed = any(name.endswith(ORDERS[1]) for name in model.packed)
    return packing.group != WHOLE and (listed or bool(settings_of(model).get("desc_act")))
