"""Quantized safetensors. `sizes` is the band's rows and columns, then the codec's constants.

GPTQ, AWQ and gpt-oss store the weight transposed: `item` is a column of the band and `lane` a row.
"""

from normalize_ckpt.kernels.formulas.floats import e2m1, e8m0, number
from normalize_ckpt.kernels.formulas.primitives import Value, f32, i32, level_f32, real, u8, where


def field(words: Value, first: Value, step: Value, index: Value, bits: Value) -> Value:
    """Field `index` of a little-endian bit stream in words[first], words[first + step], ..."""
    if (bits & bits - 1) != 0:  # no power of two, so fields straddle words
        shift = index * bits % 32
        here = where(shift > 32 - bits, 32 - shift, bits)
        low = i32(words, first + index * bits // 32 * step) >> shift & (1 << here) - 1
        code = low | i32(words, first + (index * bits + bits - 1) // 32 * step) << here
    else:
        code = i32(words, first + index // (32 // bits) * step) >> index % (32 // bits) * bits
    return code & 2**bits - 1


# qweight int32[in x bits / 32, out]  qzeros int32[groups, out x bits / 32]  scales[groups, out]
# g_idx int32[in]. Version 1 of the format stores each zero less one.
def gptq_in_group(
    parts: Value, sizes: Value, rows: Value, item: Value, lane: Value, group: Value
) -> Value:
    zero = field(parts[1], group * (rows * sizes[2] // 32), 1, lane, sizes[2]) + sizes[4]
    code = field(parts[0], lane, rows, item, sizes[2])
    return number(parts[2], group * rows + lane, sizes[3]) * real(code - zero)


def gptq(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: bits, the scales' kind, what to add to a stored zero, the group size."""
    return gptq_in_group(parts, sizes, sizes[0], item, lane, item // sizes[5])


def gptq_indexed(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """With activation order, g_idx gives each input's group."""
    return gptq_in_group(parts, sizes, sizes[0], item, lane, i32(parts[3], item))


def gptq_as_stored(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """The weight's transpose, by row."""
    return gptq_in_group(parts, sizes, sizes[1], item[0], item[1] * 16 + lane, item[0] // sizes[5])


def gptq_indexed_as_stored(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    group = i32(parts[3], item[0])
    return gptq_in_group(parts, sizes, sizes[1], item[0], item[1] * 16 + lane, group)


def awq_field(words: Value, line: Value, rows: Value, lane: Value) -> Value:
    return i32(words, line * (rows // 8) + lane // 8) >> lane % 2 * 16 + lane % 8 // 2 * 4 & 15


# qweight int32[in, out / 8]  qzeros int32[groups, out / 8]  scales[groups, out]
# A word's nibbles are outputs 0 2 4 6 1 3 5 7.
def awq_in_rows(parts: Value, sizes: Value, rows: Value, item: Value, lane: Value) -> Value:
    group = item // sizes[3]
    code = awq_field(parts[0], item, rows, lane) - awq_field(parts[1], group, rows, lane)
    return number(parts[2], group * rows + lane, sizes[2]) * real(code)


def awq(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: the scales' kind, the group size."""
    return awq_in_rows(parts, sizes, sizes[0], item, lane)


def awq_as_stored(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    return awq_in_rows(parts, sizes, sizes[1], item[0], item[1] * 16 + lane)


def mapped_nibble(parts: Value, item: Value, lane: Value) -> Value:
    return level_f32(parts[1], u8(parts[0], item * 8 + lane // 2) >> 4 - lane % 2 * 4 & 15)


# weight uint8[n / 2], high nibble first  quant_map float32[16]  absmax float32[n / block]
def bnb4(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """NF4 and FP4. Constant: the block size."""
    return mapped_nibble(parts, item, lane) * f32(parts[2], item // (sizes[2] // 16))


# as bnb4 with a uint8 absmax, then nested_quant_map[256]  nested_absmax[blocks / nested]  offset
def bnb4_nested(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: the block size, the nested block size."""
    block = item // (sizes[2] // 16)
    absmax = f32(parts[3], u8(parts[2], block)) * f32(parts[4], block // sizes[3])
    return mapped_nibble(parts, item, lane) * (absmax + f32(parts[5], 0))


# blocks e2m1[out, in], low nibble first  scales e8m0[out, in / 32]
def fp4_transposed(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """gpt-oss, whose plain experts are [in, out]."""
    code = u8(parts[0], item * (sizes[0] // 2) + lane // 2) >> lane % 2 * 4
    return e2m1(code) * e8m0(u8(parts[1], item * (sizes[0] // 32) + lane // 32))
