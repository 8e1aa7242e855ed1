"""GGUF's block types. The comment on each draws a block: field[bytes], `d` and `m` in float16.

Item `item` is a run of 16 or 32 values that share a scale, and `lane` a place in that run.
Products are taken in ggml's order, so that the results are the same bit for bit.
"""

from normalize_ckpt.kernels.formulas.primitives import (
    Value,
    as_float,
    at,
    from_f16,
    i8,
    level_i8,
    real,
    u8,
    u16,
    where,
)


def half(block: Value, offset: Value) -> Value:
    return from_f16(u16(block, offset // 2))


def nibble(block: Value, offset: Value, high: Value) -> Value:
    return u8(block, offset) >> high * 4 & 15


# d[2] codes[32]
def q8_0(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item * 34)
    return half(block, 0) * real(i8(block, 2 + lane))


# d[2] nibbles[16]; the low nibbles are the first 16 values, the high ones the rest
def q4_0(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 2 * 18)
    return half(block, 0) * real(nibble(block, 2 + lane, item % 2) - 8)


# d[2] m[2] nibbles[16]
def q4_1(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 2 * 20)
    return half(block, 0) * real(nibble(block, 4 + lane, item % 2)) + half(block, 2)


def five_bits(codes: Value, run: Value, lane: Value) -> Value:
    return nibble(codes, 4 + lane, run) | (u16(codes, run) >> lane & 1) << 4


# d[2] fifth bits[4] nibbles[16]
def q5_0(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 2 * 22)
    return half(block, 0) * real(five_bits(at(block, 2), item % 2, lane) - 16)


# d[2] m[2] fifth bits[4] nibbles[16]
def q5_1(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 2 * 24)
    return half(block, 0) * real(five_bits(at(block, 4), item % 2, lane)) + half(block, 2)


def two_bits(codes: Value, run: Value, lane: Value) -> Value:
    """Each 32 bytes hold 128 values: four planes of two bits."""
    return u8(codes, run // 8 * 32 + run % 2 * 16 + lane) >> run // 2 % 4 * 2 & 3


# scales[16] (a nibble for d and one for m per run) two-bit codes[64] d[2] m[2]
def q2_k(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 16 * 84), item % 16
    scale = half(block, 80) * real(nibble(block, run, 0))
    floor = half(block, 82) * real(nibble(block, run, 1))
    return scale * real(two_bits(at(block, 16), run, lane)) - floor


# third bits[32] two-bit codes[64] scales' nibbles[8] scales' top two bits[4] d[2]
def q3_k(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 16 * 110), item % 16
    top = u8(block, 104 + run % 4) >> run // 4 * 2 & 3
    scale = half(block, 108) * real((nibble(block, 96 + run % 8, run // 8) | top << 4) - 32)
    third = u8(block, run % 2 * 16 + lane) >> run // 2 & 1
    return scale * real((two_bits(at(block, 32), run, lane) | third << 2) - 4)


def six_bits(block: Value, run: Value, which: Value) -> Value:
    """Runs 0-3 have a byte's low six bits; runs 4-7 have a nibble and that byte's top two."""
    shared = u8(block, 4 + which * 4 + run % 4)
    return where(run < 4, shared & 63, nibble(block, 12 + run % 4, which) | shared >> 6 << 4)


def k_affine(block: Value, run: Value, code: Value) -> Value:
    scale = half(block, 0) * real(six_bits(block, run, 0))
    return scale * real(code) - half(block, 2) * real(six_bits(block, run, 1))


# d[2] m[2] six-bit scales for d and m[12] nibbles[128]
def q4_k(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 8 * 144), item % 8
    return k_affine(block, run, nibble(block, 16 + run // 2 * 32 + lane, run % 2))


# d[2] m[2] six-bit scales for d and m[12] fifth bits[32] nibbles[128]
def q5_k(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 8 * 176), item % 8
    low = nibble(block, 48 + run // 2 * 32 + lane, run % 2)
    return k_affine(block, run, low | (u8(block, 16 + lane) >> run & 1) << 4)


# nibbles[128] top two bits[64] int8 scales[16] d[2]
def q6_k(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 16 * 210), item % 16
    low = nibble(block, run // 8 * 64 + run % 4 * 16 + lane, run // 4 % 2)
    code = low | two_bits(at(block, 128), run, lane) << 4
    return half(block, 208) * real(i8(block, 192 + run)) * real(code - 32)


IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


# d[2] nibbles[16], which index IQ4_LEVELS
def iq4_nl(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 2 * 18)
    return half(block, 0) * real(level_i8(parts[1], nibble(block, 2 + lane, item % 2)))


# d[2] scales' top two bits[2] scales' nibbles[4] 8 x nibbles[16], which index IQ4_LEVELS
def iq4_xs(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, group = at(parts[0], item // 16 * 136), item // 2 % 8
    top = u16(block, 1) >> group * 2 & 3
    scale = half(block, 0) * real((nibble(block, 4 + group // 2, group % 2) | top << 4) - 32)
    return scale * real(level_i8(parts[1], nibble(block, 8 + group * 16 + lane, item % 2)))


E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


# exponent[1] nibbles[16], which index E2M1_DOUBLED; the scale is 2 ** (exponent - 128)
def mxfp4(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 2 * 17)
    exponent = u8(block, 0)
    scale = as_float(where(exponent < 2, 0x200000 << (exponent & 1), exponent - 1 << 23))
    return scale * real(level_i8(parts[1], nibble(block, 1 + lane, item % 2)))


# 4 x scale[1] 4 x nibbles[8], which index E2M1_DOUBLED; a scale is unsigned e4m3, and its NaN is 0
def nvfp4(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 4 * 36), item % 4
    byte = u8(block, run)
    scale = from_f16(where(byte == 127, 0, (byte & 127) << 7)) * real(128)
    return scale * real(level_i8(parts[1], nibble(block, 4 + run * 8 + lane % 8, lane // 8)))


# d[2] bits[16], lowest first; 1 is d and 0 is -d
def q1_0(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 8 * 18)
    return half(block, 0) * real((u16(block, 1 + item % 8) >> lane & 1) * 2 - 1)


POWERS_OF_3 = (1, 3, 9, 27, 81)


# 160 values[32] 80 values[16] 16 values[4] d[2]; a byte is a fraction, its base 3 digits the codes
def tq1_0(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 16 * 54), item % 16
    first, digit = where(run < 10, run % 2 * 16, 32), where(run < 10, run // 2, run % 5)
    most = u8(block, first + lane) * i8(parts[1], digit)
    last = u8(block, 48 + lane % 4) * i8(parts[1], lane // 4)
    return half(block, 52) * real(((where(run < 15, most, last) & 255) * 3 >> 8) - 1)


# two-bit codes[64] d[2]
def tq2_0(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 16 * 66)
    return half(block, 64) * real(two_bits(block, item % 16, lane) - 1)
