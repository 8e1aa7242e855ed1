"""Plain floating-point numbers. `kind` is a type's index in `dtypes.FLOATS`."""

from normalize_ckpt.kernels.formulas.primitives import (
    Value,
    as_bits,
    as_float,
    f32,
    f64,
    from_f16,
    to_f16,
    u16,
    where,
)


def number(array: Value, index: Value, kind: Value) -> Value:
    if kind == 0:
        value = as_float(u16(array, index) << 16)
    elif kind == 1:
        value = from_f16(u16(array, index))
    elif kind == 2:
        value = f32(array, index)
    else:
        value = f64(array, index)
    return value


def plain(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    return number(parts[0], item * 32 + lane, sizes[2])


def rounded(value: Value, kind: Value) -> Value:
    """The bits of `value`, rounded to nearest even. Devices make different NaNs; we write one."""
    bits = as_bits(value)
    if kind == 0:  # in integers, because Triton's interpreter would truncate
        bits = where(value != value, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    elif kind == 1:
        bits = where(value != value, 0x7E00, to_f16(value))
    else:
        bits = where(value != value, 0x7FC00000, bits)
    return bits


def overflows_f16(value: Value) -> Value:
    """Whether `value` is finite and at least 65520, which float16 rounds to infinity."""
    magnitude = as_bits(value) & 0x7FFFFFFF
    return (magnitude >= 0x477FF000) & (magnitude < 0x7F800000)
