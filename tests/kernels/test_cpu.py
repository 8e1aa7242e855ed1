"""The CPU's kernels against gguf-py, torch and float64 arithmetic."""

import gguf
import numpy as np
import pytest
import torch

from normalize_ckpt.dtypes import FLOATS, MODEL_DTYPES, DType
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.device import Band, plain
from tests.support import bands
from tests.support.bands import assert_same_bits, tensor


@pytest.fixture(params=[False, True], ids=["native", "generic"])
def cpu(request):
    return Cpu(generic=request.param)


def cast(cpu, values, source, dtype):
    return tensor(cpu.run(Band(plain(source), [bands.raw(values)], len(values), 1, dtype)), dtype)


@pytest.mark.parametrize("name", bands.GGML)
def test_block_decoders_equal_gguf_py(cpu, name):
    band = bands.band(name, 513, 1024, DType.F32)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(band.parts[0], gguf.GGMLQuantizationType[name])
    expected = torch.from_numpy(expected).flatten()
    assert_same_bits(tensor(cpu.run(band), DType.F32), expected)
    result = cpu.run(band._replace(dtype=DType.BF16))
    assert_same_bits(tensor(result, DType.BF16), expected.bfloat16())


@pytest.mark.parametrize("source", [DType.BF16, DType.F16])
def test_every_16_bit_value_widens_exactly(cpu, source):
    values = np.arange(1 << 16, dtype=np.uint16)
    expected = tensor(bands.raw(values), source).float()
    assert_same_bits(cast(cpu, values, source, DType.F32), expected)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16])
def test_rounding_equals_torch_on_every_tie(cpu, dtype):
    values = bands.rounding_cases(dtype)
    expected = torch.from_numpy(values).to(getattr(torch, dtype.label))
    assert_same_bits(cast(cpu, values, DType.F32, dtype), expected)


def test_float64_is_narrowed(cpu):
    values = np.random.default_rng(0).normal(size=77)
    assert_same_bits(cast(cpu, values, DType.F64, DType.F32), torch.from_numpy(values).float())


def test_float16_overflow_is_reported_only_for_the_bands_own_values(cpu):
    values = np.ones(50, np.float32)
    values[-1] = -65520
    with pytest.raises(OverflowError):
        cast(cpu, values, DType.F32, DType.F16)
    assert cast(cpu, values[:-1], DType.F32, DType.F16).tolist() == [1] * 49


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize(
    ("rows", "cols", "ranks"), [(1, 1, [1]), (7, 5, [3]), (13, 50, [16, 2]), (64, 256, [40])]
)
def test_merge_equals_float64_arithmetic(cpu, rows, cols, ranks, dora):
    band = bands.band("BF16", rows, cols, DType.F32, ranks, dora)
    expected = tensor(band.parts[0], DType.BF16).double().numpy().reshape(rows, cols)
    for down, up, scale, magnitude in band.updates:
        expected = expected + scale * up.astype(np.float64) @ down
        if dora:
            expected *= (magnitude / np.linalg.norm(expected, axis=1))[:, None]
    merged = tensor(cpu.run(band), DType.F32).clone()
    np.testing.assert_allclose(merged, expected.ravel(), atol=4e-7 * np.abs(expected).max())
    for dtype in FLOATS[:2]:  # and it is rounded only once
        rounded = tensor(cpu.run(band._replace(dtype=dtype)), dtype)
        assert_same_bits(rounded, merged.to(rounded.dtype))


@pytest.mark.parametrize("dtype", MODEL_DTYPES.values())
def test_merge_does_not_depend_on_where_a_band_is_cut(dtype):
    cpu, whole = Cpu(), bands.band("F32", 20, 40, dtype, [24])
    expected = cpu.run(whole).copy().reshape(20, -1)
    (update,) = whole.updates
    for top, bottom in [(0, 1), (1, 8), (8, 20)]:
        part = whole._replace(
            parts=[whole.parts[0][top * 160 : bottom * 160]],
            total=(bottom - top) * 40,
            updates=[update._replace(up=update.up[top:bottom])],
        )
        assert np.array_equal(cpu.run(part), expected[top:bottom].ravel())
