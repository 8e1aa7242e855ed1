"""Quantized safetensors. `sizes` is the band's rows and columns, then the codec's constants.

GPTQ and AWQ store the weight transposed: `item` is a column of the band and `lane` a row.
"""

from normalize_ckpt.kernels.formulas.floats import number
from normalize_ckpt.kernels.formulas.primitives import Value, f32, from_f16, i32, real, u8, where


def field(words: Value, first: Value, step: Value, index: Value, bits: Value) -> Value:
    """Field `index` of a little-endian bit stream in words[first], words[first + step], ..."""
    per_word = 32 // bits
    if bits == 3:  # the one width whose fields straddle words
        shift = index * 3 % 32
        here = where(shift > 29, 32 - shift, 3)
        low = i32(words, first + index * 3 // 32 * step) >> shift & (1 << here) - 1
        code = low | i32(words, first + (index * 3 + 2) // 32 * step) << here
    else:
        code = i32(words, first + index // per_word * step) >> index % per_word * bits
    return code & 2**bits - 1


# qweight int32[in x bits / 32, out]  qzeros int32[groups, out x bits / 32]  scales[groups, out]
# g_idx int32[in]. Version 1 of the format stores each zero less one.
def gptq_in_group(parts: Value, sizes: Value, item: Value, lane: Value, group: Value) -> Value:
    rows = sizes[0]
    zero = field(parts[1], group * (rows * sizes[2] // 32), 1, lane, sizes[2]) + sizes[4]
    code = field(parts[0], lane, rows, item, sizes[2])
    return number(parts[2], group * rows + lane, sizes[3]) * real(code - zero)


def gptq(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: bits, the scales' kind, what to add to a stored zero, the group size."""
    return gptq_in_group(parts, sizes, item, lane, item // sizes[5])


def gptq_indexed(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """With activation order, g_idx gives each input's group."""
    return gptq_in_group(parts, sizes, item, lane, i32(parts[3], item))


def awq_field(words: Value, line: Value, rows: Value, lane: Value) -> Value:
    return i32(words, line * (rows // 8) + lane // 8) >> lane % 2 * 16 + lane % 8 // 2 * 4 & 15


# qweight int32[in, out / 8]  qzeros int32[groups, out / 8]  scales[groups, out]
# A word's nibbles are outputs 0 2 4 6 1 3 5 7.
def awq(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: the scales' kind, the group size."""
    rows, group = sizes[0], item // sizes[3]
    code = awq_field(parts[0], item, rows, lane) - awq_field(parts[1], group, rows, lane)
    return number(parts[2], group * rows + lane, sizes[2]) * real(code)


def mapped_nibble(parts: Value, item: Value, lane: Value) -> Value:
    return f32(parts[1], u8(parts[0], item * 16 + lane // 2) >> 4 - lane % 2 * 4 & 15)


# weight uint8[n / 2], high nibble first  quant_map float32[16]  absmax float32[n / block]
def bnb4(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """NF4 and FP4. Constant: the block size."""
    return mapped_nibble(parts, item, lane) * f32(parts[2], item // (sizes[2] // 32))


# as bnb4 with a uint8 absmax, then nested_quant_map[256]  nested_absmax[blocks / nested]  offset
def bnb4_nested(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: the block size, the nested block size."""
    block = item // (sizes[2] // 32)
    absmax = f32(parts[3], u8(parts[2], block)) * f32(parts[4], block // sizes[3])
    return mapped_nibble(parts, item, lane) * (absmax + f32(parts[5], 0))


def e4m3(byte: Value) -> Value:
    """Its bits, moved into a float16, are 256 times too small. It has no infinity."""
    bits = (byte & 128) << 8 | (byte & 127) << 7
    return from_f16(where((byte & 127) == 127, 0x7E00, bits)) * real(256)


# weight e4m3[out, in]  scale[ceil(out / block rows), ceil(in / block columns)]
def fp8(parts: Value, sizes: Value, item: Value, lane: Value) -> Value:
    """Constants: the scales' kind, a block's rows and columns."""
    runs = sizes[1] // 16
    across = (sizes[1] + sizes[4] - 1) // sizes[4]
    tile = item // runs // sizes[3] * across + item % runs // (sizes[4] // 16)
    return e4m3(u8(parts[0], item * 16 + lane)) * number(parts[1], tile, sizes[2])
