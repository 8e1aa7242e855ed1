"""Random bands of every codec, shared by the kernel tests and the kernel benchmarks."""

import gguf
import numpy as np
import torch

from normalize_ckpt.converters.quantized.tiles import ROW
from normalize_ckpt.dtypes import FLOATS, NUMBERS, DType
from normalize_ckpt.kernels.device import Band, Update, plain
from normalize_ckpt.kernels.formulas import FORMULAS
from normalize_ckpt.tensors import Codec

GGML = [name for name in FORMULAS if name in gguf.GGMLQuantizationType.__members__]
F16 = FLOATS.index(DType.F16)


def raw(array):
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def noise(rng, nbytes):
    return np.frombuffer(rng.bytes(nbytes), np.uint8).copy()


def uniform(rng, *shape, low=-0.04, high=0.04):
    return rng.random(shape, np.float32) * np.float32(high - low) + np.float32(low)


def scales(rng, count, dtype=np.float32):
    return raw(uniform(rng, count, low=0.001, high=0.02).astype(dtype))


def stored(values, dtype):
    if dtype is DType.BF16:
        return raw((values.view(np.uint32) >> 16).astype(np.uint16))
    return raw(values.astype(dtype.label))


def floats(dtype):
    return lambda rng, rows, cols: (plain(dtype), [stored(uniform(rng, rows, cols), dtype)])


def blocks(name):
    """Any bytes at all, so that the scales include NaN, infinity and subnormals."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    return lambda rng, rows, cols: (Codec(name), [noise(rng, rows * cols // values * size)])


def grouped(rng, rows, cols, bits):
    groups = cols // 128
    packed = [noise(rng, lines * rows * bits // 8) for lines in (cols, groups)]
    return [*packed, scales(rng, groups * rows, np.float16)]


def gptq(bits):
    return lambda rng, *shape: (Codec("gptq", (bits, F16, 1, 128)), grouped(rng, *shape, bits))


def gptq_indexed(rng, rows, cols):
    order = group_order(rng, rows, cols)
    return Codec("gptq_indexed", (4, F16, 0)), [*grouped(rng, rows, cols, 4), order]


def awq(rng, rows, cols):
    return Codec("awq", (F16, 128)), grouped(rng, rows, cols, 4)


def bnb4(rng, rows, cols):
    parts = [noise(rng, rows * cols // 2), raw(uniform(rng, 16)), scales(rng, rows * cols // 64)]
    return Codec("bnb4", (64,)), parts


def bnb4_nested(rng, rows, cols):
    count = rows * cols // 64
    nested = [noise(rng, count), raw(uniform(rng, 256)), scales(rng, -(-count // 256))]
    return Codec("bnb4_nested", (64, 256)), [*bnb4(rng, rows, cols)[1][:2], *nested, scales(rng, 1)]


def tiled(formula, code_bits, scale_type, block, *constants, rest=()):
    """`rest` are functions of (rng, rows, cols) that give the parts after the scales."""

    def make(rng, rows, cols):
        count = -(-rows // block[0]) * -(-cols // block[1])
        steps = noise(rng, count) if scale_type.size == 1 else scales(rng, count, scale_type.label)
        codec = Codec(formula, (NUMBERS.index(scale_type), *block, *constants))
        codes = noise(rng, rows * cols * code_bits // 8)
        return codec, [codes, steps, *(part(rng, rows, cols) for part in rest)]

    return make


def zero_points(rng, rows, cols):
    """Enough for groups of 128 at any width."""
    return noise(rng, (rows + 32) * -(-cols // 128))


def group_order(rng, rows, cols):
    return raw(rng.permutation(np.arange(cols, dtype=np.int32) // 128))


def second_scale(rng, rows, cols):
    return scales(rng, 1)


def offsets(rng, rows, cols):
    return scales(rng, rows * cols // 64, "float16")


def packed_integers(bits, zeros, formula="integers"):
    return tiled(formula, bits, DType.F16, (1, 128), bits, zeros, rest=[zero_points, group_order])


def gpt_oss(rng, rows, cols):
    return Codec("fp4_transposed"), [noise(rng, rows * cols // 2), noise(rng, rows * cols // 32)]


SOURCES = {
    **{dtype.name: floats(dtype) for dtype in FLOATS},
    **{name: blocks(name) for name in GGML},
    **{f"GPTQ-{bits}": gptq(bits) for bits in (2, 3, 4, 8)},
    "GPTQ-4 act-order": gptq_indexed,
    "AWQ": awq,
    "NF4": bnb4,
    "NF4 nested": bnb4_nested,
    "bitsandbytes int8": tiled("bnb8", 8, DType.F32, ROW, NUMBERS.index(DType.I8)),
    "FP8": tiled("fp8", 8, DType.F32, (128, 128), NUMBERS.index(DType.F8_E4M3)),
    "MXFP8 e5m2": tiled("fp8", 8, DType.F8_E8M0, (1, 32), NUMBERS.index(DType.F8_E5M2)),
    "int8 asymmetric": tiled("integers", 8, DType.F32, ROW, 0, 1, rest=[zero_points]),
    "int4": packed_integers(4, 0),
    "int4 act-order": packed_integers(4, 2, "integers_indexed"),
    "int5 asymmetric": packed_integers(5, 2),
    "MLX 4-bit": tiled("affine", 4, DType.F16, (1, 64), 4, rest=[offsets]),
    "MXFP4 by row": tiled("fp4", 4, DType.F8_E8M0, (1, 32)),
    "MXFP4 of gpt-oss": gpt_oss,
    "NVFP4 divided": tiled("fp4_divided", 4, DType.F8_E4M3, (1, 16), rest=[second_scale]),
    "NVFP4 multiplied": tiled("fp4_multiplied", 4, DType.F8_E4M3, (1, 16), rest=[second_scale]),
}


def update(rng, rows, cols, rank, dora=False):
    magnitude = uniform(rng, rows, low=0.5, high=2) if dora else None
    return Update(uniform(rng, rank, cols), uniform(rng, rows, rank), 1.7, magnitude)


def band(source, rows, cols, dtype=DType.BF16, ranks=(), dora=False):
    rng = np.random.default_rng(0)
    codec, parts = SOURCES[source](rng, rows, cols)
    updates = [update(rng, rows, cols, rank, dora) for rank in ranks]
    return Band(codec, parts, rows * cols, cols, dtype, updates)


def rounding_cases(dtype):
    """float32 values at and beside every tie of both 16-bit types, less those that overflow."""
    ties = np.arange(1 << 20, dtype=np.uint32) << 12
    values = np.concatenate([ties - 1, ties, ties + 1]).view(np.float32)
    if dtype is DType.F16:
        with np.errstate(invalid="ignore"):
            values = values[~np.isfinite(values) | (np.abs(values) < 65520)]
    return values


def tensor(data, dtype):
    return torch.from_numpy(data).view(getattr(torch, dtype.label))


def assert_same_bits(ours, expected):
    """Signed zeros count. Any NaN may stand for any other."""
    assert (ours.dtype, ours.shape) == (expected.dtype, expected.shape)
    assert torch.equal(ours.isnan(), expected.isnan())
    a, b = (t[~t.isnan()].view(torch.uint8) for t in (ours, expected))
    assert torch.equal(a, b)
