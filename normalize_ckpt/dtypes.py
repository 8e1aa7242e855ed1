"""Element types, under the codes that safetensors gives them."""

from enum import Enum


class DType(Enum):
    """The value is (torch's name, bytes per element)."""

    BOOL = ("bool", 1)
    U8 = ("uint8", 1)
    I8 = ("int8", 1)
    U16 = ("uint16", 2)
    I16 = ("int16", 2)
    U32 = ("uint32", 4)
    I32 = ("int32", 4)
    U64 = ("uint64", 8)
    I64 = ("int64", 8)
    F8_E4M3 = ("float8_e4m3fn", 1)
    F8_E5M2 = ("float8_e5m2", 1)
    F8_E8M0 = ("float8_e8m0fnu", 1)
    F8_E4M3FNUZ = ("float8_e4m3fnuz", 1)
    F8_E5M2FNUZ = ("float8_e5m2fnuz", 1)
    BF16 = ("bfloat16", 2)
    F16 = ("float16", 2)
    F32 = ("float32", 4)
    F64 = ("float64", 8)
    C64 = ("complex64", 8)

    def __init__(self, label: str, size: int) -> None:
        self.label = label
        self.size = size

    __hash__ = object.__hash__  # Enum's is Python code, and every band looks its type up


# The types that hold plain numbers, which a cast may touch.
FLOATS = (DType.BF16, DType.F16, DType.F32, DType.F64)
# Those, and the types of quantized codes and scales. Kernels know each by its index, its kind.
NUMBERS = (*FLOATS, DType.F8_E4M3, DType.F8_E5M2, DType.F8_E8M0, DType.I8)
MODEL_DTYPES = {dtype.label: dtype for dtype in FLOATS[:3]}
# As people, and vLLM's --dtype, spell them.
DTYPE_NAMES = MODEL_DTYPES | {"bf16": DType.BF16, "fp16": DType.F16, "half": DType.F16}
DTYPE_NAMES |= {"fp32": DType.F32, "float": DType.F32}


def holds(wide: DType, narrow: DType) -> bool:
    """Whether a cast to the first keeps every value of the second."""
    return wide is narrow or (wide in FLOATS and narrow in FLOATS and wide.size > narrow.size)
