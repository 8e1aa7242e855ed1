"""Quantizing: the scale of a block, the code of a value, and the packing of codes.

A grid is the levels that codes stand for, as four constants. For integers they are 0, the lowest
level, the highest, and what is added to a level to give its code. For floats they are the bits of
the mantissa, the float32 exponent of the least normal level, the float32 bits of the highest level,
and the place of the sign.
"""

from normalize_ckpt.kernels.formulas.floats import e4m3, number, rounded
from normalize_ckpt.kernels.formulas.primitives import (
    Value,
    as_bits,
    as_float,
    divide,
    f32,
    i32,
    level_f32,
    real,
    u8,
    where,
)
from normalize_ckpt.kernels.formulas.tiled import scale


def whole(x: Value) -> Value:
    """The nearest integer: beside 1.5 x 2 ** 23, a float32 has no room for a fraction."""
    return x + real(3 << 22) - real(3 << 22)


def binade(x: Value, least: Value) -> Value:
    """The bits of the power of two at or below `x`. Subnormal levels count with the least."""
    exponent = as_bits(x) & 0x7F800000
    return where(exponent > least << 23, exponent, least << 23)


def on_grid(x: Value, mantissa: Value, low: Value, high: Value, sign: Value) -> Value:
    """The level that is nearest to `x`, with ties to even, and a number whose low byte is its code.

    It adds a float whose last bit is worth one step of the grid, so that the addition rounds.
    """
    if mantissa == 0:
        code = as_bits(x + real((3 << 22) + sign))
        code = where(code > 0x4B400000 + sign + low, code, 0x4B400000 + sign + low)
        code = where(code < 0x4B400000 + sign + high, code, 0x4B400000 + sign + high)
        level = as_float(code) - real((3 << 22) + sign)
    else:
        size = as_bits(x) & 0x7FFFFFFF
        size = as_float(where(size < high, size, high))
        # Its low byte takes the exponent's bias out of the code.
        shift = binade(size, low) + (23 - mantissa << 23 | mantissa - 23 - low << mantissa & 255)
        total = size + as_float(shift)
        code = as_bits(total) + (shift >> 23 - mantissa) | (as_bits(x) >> 31 & 1) << sign
        level = as_float(as_bits(total - as_float(shift)) | as_bits(x) & -0x80000000)
    return code, level


# values[rows, columns]  scales[tiles down, tiles across]
def nearest(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: those of `tiled`, the values' kind, a grid.

    The terms are the squares of the value and of its error.
    """
    x = number(parts[0], item[0] * sizes[1] + item[1] * 16 + lane, sizes[5])
    step = scale(parts, sizes, item)
    code, level = on_grid(x * divide(real(1), step), sizes[6], sizes[7], sizes[8], sizes[9])
    error = level * step - x
    return code, (x * x, error * error)


def dither(index: Value, key: Value) -> Value:
    """Uniform between -0.5 and 0.5, from MurmurHash3's finalizer."""
    mixed = index * -1640531535 + key
    mixed = (mixed ^ mixed >> 16 & 0xFFFF) * -2048144789
    mixed = (mixed ^ mixed >> 13 & 0x7FFFF) * -1028477387
    return (real(mixed >> 9) + real(0.5)) * real(2**-23)


# float32 values: merged, unmerged, those of level 0, those of level 1
# int32: the index of the band's first value, a key
def stochastic(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Rounds up or down at random, so that the mean is the merged value. Constants: a grid.

    Further terms are the change's square, its product with the error, and 1 if it was clipped.
    """
    index = item[0] * sizes[1] + item[1] * 16 + lane
    after, before, origin = f32(parts[0], index), f32(parts[1], index), f32(parts[2], index)
    step, change = f32(parts[3], index) - origin, after - before
    x = divide(where(change == 0, before, after) - origin, step)
    x = where(step == 0, step, x)
    spacing = real(1)
    if sizes[2] != 0:
        spacing = as_float(binade(x, sizes[3]) - (sizes[2] << 23))
    luck = dither(index + i32(parts[4], 0), i32(parts[4], 1))
    drawn = where(change == 0, x, whole(divide(x, spacing) + luck) * spacing)
    code, level = on_grid(drawn, sizes[2], sizes[3], sizes[4], sizes[5])
    error, clipped = level * step + origin - after, (level != drawn) | (step == 0)
    count = real(where(clipped & (change != 0), 1, 0))
    return code, (after * after, error * error, change * change, error * change, count)


def as_bfloat16(x: Value) -> Value:
    return as_float(rounded(x, 0) << 16)


# Scales are made from the largest magnitudes float32[blocks], and the global scale float32[1].
# They are rounded where llm-compressor rounds them for a bfloat16 weight, so that the two agree.
def float_scale(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: the scales' kind, twice the level that the largest magnitude gets."""
    step = divide(f32(parts[0], item * 16 + lane), real(sizes[3] / 2))
    if sizes[2] == 0:  # a block of zeros gets the type's epsilon
        step = where(step > real(2**-126), step, real(2**-7))
    elif sizes[2] == 1:
        step = where(rounded(step, 1) != 0, step, real(2**-10))
    return step


def mxfp4_scale(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """The power of two that puts the largest magnitude between 3.5 and 7."""
    exponent = (as_bits(f32(parts[0], item * 16 + lane)) + (1 << 21) >> 23) - 2
    return where(exponent > 0, exponent, 0)


def nvfp4_scale(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    step = as_bfloat16(divide(f32(parts[0], item * 16 + lane), real(6))) * f32(parts[1], 0)
    code = on_grid(step, 3, 121, 0x43E00000, 7)[0] & 255
    return where(code > 0, code, 0x20)  # 0.125


def nvfp4_step(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """From the stored scales instead: what the level 1 stands for."""
    return divide(e4m3(u8(parts[0], item * 16 + lane)), f32(parts[1], 0))


def nvfp4_global_scale(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """It takes the largest scale to e4m3's largest, 448, unless the weights are all but zero."""
    largest = f32(parts[0], item * 16 + lane)
    factor = as_bfloat16(as_bfloat16(divide(real(1), largest)) * real(448 * 6))
    return where(largest > real(2**-100), factor, real(1))


# values float32[n]  largest magnitudes float32[n / 64]  levels float32[16]  midpoints float32[15]
def through_nf4(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """The value as bitsandbytes' NF4 holds it."""
    largest = f32(parts[1], item // 4)
    x, code = f32(parts[0], item * 16 + lane) * divide(real(1), largest), lane * 0 + item * 0
    for i in range(15):
        code = code + where(x > f32(parts[3], i), 1, 0)
    return level_f32(parts[2], code) * largest


# Words int32[n x bits / 32] are made from codes uint8[n]. The first constant is the bits of a code.
def four_nibbles(codes: Value) -> Value:
    pairs = codes & 0x000F000F | codes >> 4 & 0x00F000F0
    return (pairs | pairs >> 8) & 0xFFFF


def pack_nibbles(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """The low nibble comes first."""
    first, second = i32(parts[0], item * 16 + lane * 2), i32(parts[0], item * 16 + 1 + lane * 2)
    return four_nibbles(first) | four_nibbles(second) << 16


def pack_awq(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """A word's nibbles are codes 0 2 4 6 1 3 5 7."""
    first, second = i32(parts[0], item * 16 + lane * 2), i32(parts[0], item * 16 + 1 + lane * 2)
    even = (first | first >> 12) & 0xFF | ((second | second >> 12) & 0xFF) << 8
    odd = (first >> 8 | first >> 20) & 0xFF | ((second >> 8 | second >> 20) & 0xFF) << 8
    return even | odd << 16


def pack_gptq(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """A word has the codes of one column in several rows, the first in its low bits."""
    first, word = item[0] * (32 // sizes[2]) * sizes[1] + item[1] * 16, lane * 0 + item[0] * 0
    for i in range(32 // sizes[2]):
        word = word | u8(parts[0], first + i * sizes[1] + lane) << i * sizes[2]
    return word
