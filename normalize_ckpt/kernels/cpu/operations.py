"""The formulas' primitives on the CPU."""

import operator
import struct
from typing import Any

from llvmlite import ir

from normalize_ckpt.kernels.cpu.lanes import FLOAT, INT, Lanes, Operand, iota, where

BYTE, SHORT = ir.IntType(8), ir.IntType(16)


def real(x: Operand) -> Operand:
    return x.cast("sitofp", FLOAT) if isinstance(x, Lanes) else float(x)


def as_float(x: Operand) -> Operand:
    if isinstance(x, Lanes):
        return x.cast("bitcast", FLOAT)
    return struct.unpack("f", struct.pack("i", x))[0]


def as_bits(x: Lanes) -> Lanes:
    return x.cast("bitcast", INT)


def _from_f16_by_instruction(bits: Lanes) -> Lanes:
    return bits.cast("trunc", SHORT).cast("bitcast", ir.HalfType()).cast("fpext", FLOAT)


def _to_f16_by_instruction(value: Lanes) -> Lanes:
    return value.cast("fptrunc", ir.HalfType()).cast("bitcast", SHORT).cast("zext", INT)


def _from_f16_by_integers(bits: Lanes) -> Any:
    exponent = bits & 0x7C00
    subnormal = as_bits(real(bits & 0x3FF) * 2.0**-24)
    rebiased = ((bits & 0x7FFF) << 13) + where(exponent == 0x7C00, 224 << 23, 112 << 23)
    return as_float(where(exponent == 0, subnormal, rebiased) | (bits & 0x8000) << 16)


def _to_f16_by_integers(value: Lanes) -> Any:
    bits = as_bits(value)
    magnitude = bits & 0x7FFFFFFF
    # Adding 0.5 leaves a subnormal's ten bits at the bottom, rounded by the hardware.
    subnormal = as_bits(as_float(magnitude) + 0.5) - (126 << 23)
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    finite = where(magnitude < 113 << 23, subnormal, normal)
    return where(magnitude >= 143 << 23, 0x7C00, finite) | bits >> 16 & 0x8000


def _level(pointer: Lanes, index: Lanes, element: Any) -> Lanes:
    """Written as picks from a register, which LLVM turns into a shuffle where there is one."""
    table = pointer.load(iota(pointer.builder, 16), element).value
    narrow = index.cast("trunc", BYTE) if element is BYTE else index
    return narrow.map(lambda i: i.new(i.builder.extract_element(table, i.cast("zext", INT).value)))


def primitives(f16_instructions: bool) -> dict[str, Any]:
    return {
        "at": lambda pointer, n: pointer.new(pointer.address(n, BYTE)),
        "u8": lambda pointer, i: pointer.load(i, BYTE).cast("zext", INT),
        "i8": lambda pointer, i: pointer.load(i, BYTE).cast("sext", INT),
        "u16": lambda pointer, i: pointer.load(i, SHORT).cast("zext", INT),
        "i32": lambda pointer, i: pointer.load(i, INT),
        "f32": lambda pointer, i: pointer.load(i, FLOAT),
        "f64": lambda pointer, i: pointer.load(i, ir.DoubleType()).cast("fptrunc", FLOAT),
        "level_i8": lambda pointer, i: _level(pointer, i, BYTE).cast("sext", INT),
        "level_f32": lambda pointer, i: _level(pointer, i, FLOAT),
        "real": real,
        "as_float": as_float,
        "as_bits": as_bits,
        "from_f16": _from_f16_by_instruction if f16_instructions else _from_f16_by_integers,
        "to_f16": _to_f16_by_instruction if f16_instructions else _to_f16_by_integers,
        "divide": operator.truediv,
        "where": where,
    }
