"""The Triton kernels against the CPU's: under the interpreter, or on a GPU by `make test-gpu`."""

import os
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("triton", reason="Triton has no wheel for this system")

from normalize_ckpt.dtypes import MODEL_DTYPES, DType
from normalize_ckpt.errors import EnvironmentFailure
from normalize_ckpt.kernels import cuda
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.device import Band, plain
from normalize_ckpt.kernels.formulas import ENCODERS
from tests.support import bands

ON_GPU = os.environ["TRITON_INTERPRET"] == "0"
pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


# The interpreter is slow, and float32 hides no bit. Rounding has a test of its own.
@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32] if ON_GPU else [DType.F32])
@pytest.mark.parametrize("source", bands.SOURCES)
@pytest.mark.one_in(3)
def test_decoders_equal_the_cpus(source, dtype):
    band = bands.band(source, 1184 if ON_GPU else 160, 256, dtype)
    assert np.array_equal(cuda.Cuda().run(band), Cpu().run(band))


@pytest.mark.parametrize("source", ["FP8", "bitsandbytes int8", "MXFP4 by row"])
def test_rows_may_end_within_a_run(source):
    band = bands.band(source, 37, 170)
    assert np.array_equal(cuda.Cuda().run(band), Cpu().run(band))


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16])
def test_rounding_equals_the_cpus(dtype):
    values = bands.rounding_cases(dtype)[:: 1 if ON_GPU else 13]
    band = Band(plain(DType.F32), [bands.raw(values)], len(values), 1, dtype)
    assert np.array_equal(cuda.Cuda().run(band), Cpu().run(band))


@pytest.mark.parametrize("dtype", MODEL_DTYPES.values())
@pytest.mark.parametrize(
    ("source", "rows", "cols", "ranks", "dora"),
    [
        ("BF16", 70, 256, [16], False),
        ("F16", 1, 30, [1], False),
        ("F32", 33, 131, [5, 40], False),
        ("BF16", 9, 1100, [8], True),
        ("NF4 nested", 40, 128, [4, 4], True),
        ("GPTQ-4", 32, 128, [64], False),
    ],
)
@pytest.mark.one_in(2)
def test_merges_agree_with_the_cpus(source, rows, cols, ranks, dora, dtype):
    band = bands.band(source, rows, cols, dtype, ranks, dora)
    ours, reference = cuda.Cuda().run(band), Cpu().run(band)
    # A GPU sums in the CPU's order, with the same fused multiply-add. The interpreter does not.
    assert np.array_equal(ours, reference) if ON_GPU else cuda.agree(band, ours, reference)
    assert not cuda.agree(band, ours, Cpu().run(bands.band(source, rows, cols, dtype)))


def test_float16_overflow_is_reported_only_for_the_bands_own_values():
    device, values = cuda.Cuda(), np.ones(5000, np.float32)
    values[-1] = 65520
    band = Band(plain(DType.F32), [bands.raw(values)], 5000, 1, DType.F16)
    with pytest.raises(OverflowError):
        device.run(band)
    shorter = band._replace(parts=[bands.raw(values[:-1])], total=4999)
    assert device.run(shorter).view(np.float16).tolist() == [1] * 4999


@pytest.mark.parametrize("ranks", [[], [4]])
def test_a_kernel_that_computes_wrongly_is_not_trusted(monkeypatch, ranks):
    download = cuda.Cuda.download

    def faulty(self, buffer, nbytes):
        result = download(self, buffer, nbytes)
        result[11] ^= 0x80
        return result

    band, trusted = bands.band("F32", 8, 32, ranks=ranks), set()
    with monkeypatch.context() as patch:
        patch.setattr(cuda.Cuda, "download", faulty)
        with pytest.raises(EnvironmentFailure, match="disagree"):
            cuda.CheckedCuda(0, trusted).run(band)
    assert not trusted
    cuda.CheckedCuda(0, trusted).run(band)
    assert len(trusted) == 1


@pytest.mark.skipif(ON_GPU, reason="the other tests have compiled them for this GPU")
@pytest.mark.parametrize("which", ["90", "80", "90 encoders"])
@pytest.mark.slow
def test_every_kernel_compiles(which):
    command = [sys.executable, "-m", "tests.support.compile_triton", *which.split()]
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert len(done.stdout.splitlines()) >= len(ENCODERS if " " in which else bands.SOURCES) + 2
