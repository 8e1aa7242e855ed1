"""Single numbers. `kind` is a type's index in `dtypes.NUMBERS`."""

from normalize_ckpt.kernels.formulas.primitives import (
    Value,
    as_bits,
    as_float,
    f32,
    f64,
    from_f16,
    i8,
    real,
    to_f16,
    u8,
    u16,
    where,
)


def e4m3(byte: Value) -> Value:
    """Its bits, moved into a float16, are 256 times too small. It has no infinity."""
    bits = (byte & 128) << 8 | (byte & 127) << 7
    return from_f16(where((byte & 127) == 127, 0x7E00, bits)) * real(256)


def e8m0(byte: Value) -> Value:
    """2 ** (byte - 127), but 255 is NaN. At both ends that takes the mantissa's first bit."""
    return as_float(byte << 23 | where((byte + 1 & 254) == 0, 1 << 22, 0))


def e2m1(code: Value) -> Value:
    """The low four bits of `code`: a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6."""
    return from_f16((code & 8) << 12 | (code & 7) << 9) * real(16384)


def number(array: Value, index: Value, kind: Value) -> Value:
    if kind == 0:
        value = as_float(u16(array, index) << 16)
    elif kind == 1:
        value = from_f16(u16(array, index))
    elif kind == 2:
        value = f32(array, index)
    elif kind == 3:
        value = f64(array, index)
    elif kind == 4:
        value = e4m3(u8(array, index))
    elif kind == 5:
        value = from_f16(u8(array, index) << 8)
    elif kind == 6:
        value = e8m0(u8(array, index))
    else:
        value = real(i8(array, index))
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
