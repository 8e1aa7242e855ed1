"""GGUF's IQ1, IQ2 and IQ3 types, whose codes pick points of a grid. Blocks hold 256 values.

Item `item` is a run of 8 values: one point of 8 coordinates, or two of 4. The grid is the last of
the parts. Every product here is exact in float32, so their order does not matter.
"""

from functools import cache

from normalize_ckpt.kernels.formulas.ggml import half, nibble
from normalize_ckpt.kernels.formulas.primitives import (
    Value,
    at,
    from_f16,
    i8,
    i32,
    real,
    u8,
    u16,
    where,
)


@cache
def grid(name: str) -> bytes:
    """As int8. Importing the package takes a tenth of a second, which other types are spared."""
    from gguf import quants

    kind = getattr(quants, name)
    kind.init_grid()
    return bytes(kind.grid.astype("int8").tobytes())


def odd(scale: Value) -> Value:
    return real(2 * scale + 1)


def sign(signs: Value, lane: Value) -> Value:
    return real(1 - 2 * (signs >> lane & 1))


def with_parity(seven: Value) -> Value:
    """An even number of a run's values are negative, so the eighth sign is not stored."""
    return seven | (0x6996 >> ((seven ^ seven >> 4) & 15) & 1) << 7


def signs_and_scale(word: Value, item: Value, lane: Value) -> Value:
    """Four bytes serve four runs: 4 x signs[7 bits] scale[4 bits]."""
    signs = (u16(word, 0) | u16(word, 1) << 16) >> item % 4 * 7 & 127
    return odd(nibble(word, 3, 1)) * sign(with_parity(signs), lane)


def point(points: Value, index: Value, lane: Value) -> Value:
    return real(i8(points, index * 8 + lane))


def two_points(points: Value, first: Value, second: Value, lane: Value) -> Value:
    return real(where(lane < 4, i32(points, first), i32(points, second)) >> lane % 4 * 8 & 255)


# d[2] 8 x (points[4] signs and scale[4])
def iq2_xxs(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block = at(parts[0], item // 32 * 66)
    group = at(block, 2 + item % 32 // 4 * 8)
    scale = half(block, 0) * real(0.125) * signs_and_scale(at(group, 4), item, lane)
    return scale * point(parts[1], u8(group, item % 4), lane)


# d[2] 32 x (point[9 bits] signs[7 bits]) scales' nibbles[8]
def iq2_xs(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 32 * 74), item % 32
    code = u16(block, 1 + run)
    scale = half(block, 0) * real(0.125) * odd(nibble(block, 66 + run // 4, run // 2 % 2))
    return scale * point(parts[1], code & 511, lane) * sign(with_parity(code >> 9), lane)


# d[2] points[32] signs[32] points' top two bits[8] scales' nibbles[8]
def iq2_s(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 32 * 82), item % 32
    index = u8(block, 2 + run) | (u8(block, 66 + run // 4) >> run % 4 * 2 & 3) << 8
    scale = half(block, 0) * real(0.125) * odd(nibble(block, 74 + run // 4, run // 2 % 2))
    return scale * point(parts[1], index, lane) * sign(u8(block, 34 + run), lane)


# d[2] points[64] 8 x signs and scale[4]
def iq3_xxs(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 32 * 98), item % 32
    scale = half(block, 0) * real(0.25) * signs_and_scale(at(block, 66 + run // 4 * 4), run, lane)
    return scale * two_points(parts[1], u8(block, 2 + run * 2), u8(block, 3 + run * 2), lane)


# d[2] points[64] points' top bits[8] signs[32] scales' nibbles[4]
def iq3_s(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 32 * 110), item % 32
    low, top = u16(block, 1 + run), u8(block, 66 + run // 4) >> run % 4 * 2
    points = two_points(parts[1], low & 255 | (top & 1) << 8, low >> 8 | (top & 2) << 7, lane)
    scale = half(block, 0) * odd(nibble(block, 106 + run // 8, run // 4 % 2))
    return scale * points * sign(u8(block, 74 + run), lane)


# d[2] points[32] 8 x (4 x point's top[3 bits] scale[3 bits] sign of a shift by 1/8[1 bit])
def iq1_s(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 32 * 50), item % 32
    shared = u16(block, 17 + run // 4)
    index = u8(block, 2 + run) | (shared >> run % 4 * 3 & 7) << 8
    shifted = point(parts[1], index, lane) + sign(shared, 15) * real(0.125)
    return half(block, 0) * odd(shared >> 12 & 7) * shifted


# points[32] 32 x (point's top[3 bits] sign of the shift[1 bit]) 4 x (4 x scale[3 bits] d[4 bits])
def iq1_m(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    block, run = at(parts[0], item // 32 * 56), item % 32
    low = nibble(block, 49, 1) | nibble(block, 51, 1) << 4
    d = from_f16(low | nibble(block, 53, 1) << 8 | nibble(block, 55, 1) << 12)
    top = nibble(block, 32 + run // 2, run % 2)
    index = u8(block, run) | (top & 7) << 8
    shifted = point(parts[1], index, lane) + sign(top, 3) * real(0.125)
    return d * odd(u16(block, 24 + run // 8) >> run // 2 % 4 * 3 & 7) * shifted
