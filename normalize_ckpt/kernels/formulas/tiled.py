"""Row-major codes with a scale for each tile: the whole matrix, a row, a group or a block.

`item` is a row and a run of 16 values in it. The constants begin with the scales' kind and a
tile's rows and columns. The parts begin with the codes and scale[tiles down, tiles across].
"""

from normalize_ckpt.kernels.formulas.floats import e2m1, number
from normalize_ckpt.kernels.formulas.primitives import Value, at, divide, f32, i8, i32, real, u8
from normalize_ckpt.kernels.formulas.quantized import field


def across(sizes: Value) -> Value:
    return (sizes[1] + sizes[4] - 1) // sizes[4]


def group_of(sizes: Value, item: Value) -> Value:
    return item[1] // (sizes[4] // 16)


def tile(sizes: Value, item: Value, group: Value) -> Value:
    return item[0] // sizes[3] * across(sizes) + group


def scale(parts: Value, sizes: Value, item: Value) -> Value:
    return number(parts[1], tile(sizes, item, group_of(sizes, item)), sizes[2])


# codes[out, in], a byte each
def scaled(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """FP8 and int8. Further constant: the codes' kind."""
    code = number(parts[0], item[0] * sizes[1] + item[1] * 16 + lane, sizes[5])
    return code * scale(parts, sizes, item)


# weight int8[out, in]  SCB float32[out]
def bnb8(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    return scaled(parts, sizes, item, lane) * real(0.007874015718698502)  # 1/127, in float32


def four_bit_float(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    return e2m1(u8(parts[0], item[0] * (sizes[1] // 2) + item[1] * 8 + lane // 2) >> lane % 2 * 4)


# codes e2m1[out, in], low nibble first
def fp4(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    return four_bit_float(parts, sizes, item, lane) * scale(parts, sizes, item)


# as fp4, then a factor for the scales float32[1]
def fp4_multiplied(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    return four_bit_float(parts, sizes, item, lane) * (scale(parts, sizes, item) * f32(parts[2], 0))


# as fp4, then a divisor for the scales float32[1]
def fp4_divided(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    step = divide(scale(parts, sizes, item), f32(parts[2], 0))
    return four_bit_float(parts, sizes, item, lane) * step


def packed_code(parts: Value, sizes: Value, item: Value, lane: Value, bits: Value) -> Value:
    """Each row is a little-endian bit stream, filled up to whole int32."""
    run = at(parts[0], item[0] * ((sizes[1] * bits + 31) // 32 * 4) + item[1] * 2 * bits)
    window = u8(run, lane * bits // 8)
    if (bits & bits - 1) != 0:  # no power of two, so codes straddle bytes
        window = window | u8(run, lane * bits // 8 + 1) << 8
    return (window >> lane * bits % 8 & 2**bits - 1) - 2 ** (bits - 1)


# codes uint32[out, in x bits / 32], then offsets like the scales
def affine(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """MLX's. Further constant: a code's bits."""
    code = real(packed_code(parts, sizes, item, lane, sizes[5]) + 2 ** (sizes[5] - 1))
    place = tile(sizes, item, group_of(sizes, item))
    return code * number(parts[1], place, sizes[2]) + number(parts[2], place, sizes[2])


# codes int8[out, in], or int32[out, in x bits / 32] offset by half their range
# zeros int8 like the scales, or int32[out x bits / 32, groups] offset like the codes
def integer_in_group(parts: Value, sizes: Value, item: Value, lane: Value, group: Value) -> Value:
    if sizes[5] == 0:
        code = i8(parts[0], item[0] * sizes[1] + item[1] * 16 + lane)
    else:
        code = packed_code(parts, sizes, item, lane, sizes[5])
    if sizes[6] == 1:
        code = code - i8(parts[2], tile(sizes, item, group))
    elif sizes[6] == 2:
        zero = field(parts[2], group, across(sizes), item[0], sizes[5])
        code = code - (zero - 2 ** (sizes[5] - 1))
    return real(code) * number(parts[1], tile(sizes, item, group), sizes[2])


def integers(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Further constants: a packed code's bits, or 0; zeros that are none, int8 or packed (0-2)."""
    return integer_in_group(parts, sizes, item, lane, group_of(sizes, item))


# as integers, then g_idx int32[in]
def integers_indexed(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    return integer_in_group(parts, sizes, item, lane, i32(parts[3], item[1] * 16 + lane))
