"""The CPU's kernels against gguf-py, libggml, torch and float64 arithmetic."""

import shutil

import gguf
import numpy as np
import pytest
import torch

from normalize_ckpt.dtypes import FLOATS, MODEL_DTYPES, NUMBERS, DType
from normalize_ckpt.formats.gguf import TYPES
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.device import Band, plain
from normalize_ckpt.kernels.formulas import ENCODERS, FORMULAS
from normalize_ckpt.tensors import Codec
from tests.support import bands, libggml, unavailable
from tests.support.bands import assert_same_bits, tensor


@pytest.fixture(params=[False, True], ids=["native", "generic"])
def cpu(request):
    return Cpu(generic=request.param)


def cast(cpu, values, source, dtype):
    return tensor(cpu.run(Band(plain(source), [bands.raw(values)], len(values), 1, dtype)), dtype)


def by_gguf_py(name, blocks):
    """It has no decoder for Q1_0, so it gets each such block as four of Q8_0."""
    if name == "Q1_0":
        scales, bits = np.hsplit(blocks.reshape(-1, 18), [2])
        codes = np.unpackbits(bits, bitorder="little").reshape(-1, 32) * 2 - 1
        name, blocks = "Q8_0", np.hstack([scales.repeat(4, 0), codes])
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])).flatten()


def test_every_block_type_has_a_kernel():
    ours = {kind.name: kind[1:] for kind in TYPES.values() if kind.values > 1}
    theirs = {kind.name: size for kind, size in gguf.GGML_QUANT_SIZES.items() if size[0] > 1}
    del theirs["Q8_1"], theirs["Q8_K"]  # for activations, while llama.cpp multiplies
    assert ours == theirs
    assert ours.keys() == set(bands.GGML)
    assert all(gguf.GGMLQuantizationType(n).name == kind.name for n, kind in TYPES.items())


def test_every_formula_has_a_random_band():
    """The encoders are tested in whole jobs."""
    found = {bands.band(name, 32, 256).codec.name for name in bands.SOURCES}
    assert found == FORMULAS.keys() - ENCODERS.keys()


@pytest.mark.parametrize("name", bands.GGML)
def test_block_decoders_equal_libggml(name):
    if not libggml.library():
        skip = unavailable if shutil.which("micromamba") else pytest.skip
        skip("libggml is not installed; `make test` installs it where there is micromamba")
    band = bands.band(name, 513, 1024, DType.F32)
    expected = np.empty(band.total, np.float32)
    libggml.decoder(name, band.parts[0], expected)()
    assert_same_bits(tensor(Cpu().run(band), DType.F32), torch.from_numpy(expected))


@pytest.mark.parametrize("name", [name for name in bands.SOURCES if name not in bands.GGML])
def test_other_decoders_need_no_special_instructions(name):
    band = bands.band(name, 64, 256)
    assert np.array_equal(Cpu(generic=True).run(band), Cpu().run(band))


def test_a_transposed_format_may_end_within_a_tile(cpu):
    whole = bands.band("GPTQ-8", 16, 128)
    expected = cpu.run(whole).view(np.uint16).reshape(16, 128)[:12, :100].copy()
    lines = (part.reshape(height, -1) for part, height in zip(whole.parts, (32, 1, 1), strict=True))
    parts = [bands.raw(line[:25, : line.shape[1] * 12 // 16]) for line in lines]
    corner = whole._replace(parts=parts, total=12 * 100, columns=100)
    assert np.array_equal(cpu.run(corner), bands.raw(expected))


@pytest.mark.parametrize("dtype", [DType.F8_E4M3, DType.F8_E5M2, DType.F8_E8M0, DType.I8])
def test_every_8_bit_value_widens_exactly(cpu, dtype):
    values = np.arange(256, dtype=np.uint8)
    band = Band(Codec("plain", (NUMBERS.index(dtype),)), [values], 256, 1, DType.F32)
    assert_same_bits(tensor(cpu.run(band), DType.F32), tensor(values, dtype).float())


@pytest.mark.parametrize("name", bands.GGML)
@pytest.mark.one_in(2)
def test_block_decoders_equal_gguf_py(cpu, name):
    band = bands.band(name, 513, 1024, DType.F32)
    expected = by_gguf_py(name, band.parts[0])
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
