"""Whole jobs through the CUDA back end, and the choice of a device."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no wheel for this system")

from normalize_ckpt import EnvironmentFailure, convert, extras
from normalize_ckpt.kernels import cuda
from normalize_ckpt.pipeline.write import resources
from tests.support import quantized
from tests.support.adapters import adapted, lora
from tests.support.models import assert_same_tensors, load, save_tiny, tensors_in

ON_GPU = os.environ["TRITON_INTERPRET"] == "0"
pytestmark = pytest.mark.cuda


@pytest.fixture
def launches(monkeypatch):
    seen, launch = set(), cuda.Cuda.launch

    def spy(self, kernel, *rest):
        seen.add((kernel.step, kernel.codec.name))
        launch(self, kernel, *rest)

    monkeypatch.setattr(cuda.Cuda, "launch", spy)
    return seen


def on_both(source, folder, **options):
    for device in ("cpu", "cuda"):
        report = convert(source, folder / device, device=device, max_shard_size="200kB", **options)
    assert report.device == "cuda:0"
    return tensors_in(folder / "cuda"), tensors_in(folder / "cpu")


@pytest.mark.slow
def test_gguf(tmp_path, launches):
    assert_same_tensors(
        *on_both(quantized.save_gguf(tmp_path / "m.gguf", layers=1), tmp_path, tp=2)
    )
    assert launches == {("decode", "Q4_K"), ("decode", "Q6_K"), ("decode", "plain")}


@pytest.mark.parametrize(
    ("codec", "settings"),
    [
        pytest.param(*case, marks=() if ON_GPU else pytest.mark.slow)
        for case in [("gptq", {}), ("awq", {}), ("fp8", {"weight_block_size": [48, 80]})]
    ],
)
def test_two_adapters_onto_a_quantized_base(tmp_path, adapter, launches, codec, settings):
    source, dora = tmp_path / "in", tmp_path / "dora"
    quantized.save_quantized(source, getattr(quantized, codec), {"quant_method": codec} | settings)
    adapted(load(save_tiny(tmp_path / "plain")), dora, lora(use_dora=True))
    options = {"dequantize": True, "lora": [dora, (adapter, 0.5)], "dtype": "float32", "tp": 2}
    ours, expected = on_both(source, tmp_path, **options)
    assert {("decode", codec), ("merge", "plain"), ("rescale", "plain")} <= launches
    torch.testing.assert_close(ours, expected, **({"rtol": 0, "atol": 0} if ON_GPU else {}))


def slow_unless_on_gpu(quick, *others):
    return [quick, *(pytest.param(c, marks=() if ON_GPU else pytest.mark.slow) for c in others)]


@pytest.fixture
def small(tmp_path):
    return save_tiny(tmp_path / "small", num_hidden_layers=1, intermediate_size=128)


@pytest.mark.parametrize(
    "scheme", slow_unless_on_gpu("nvfp4", "fp8", "fp8-block", "w8a8", "w8a16", "w4a16", "mxfp4")
)
def test_quantizing(small, tmp_path, launches, scheme):
    options = {"quantize": scheme, "keep_precision": "*.self_attn"}
    reports = [convert(small, tmp_path / d, device=d, **options) for d in ("cpu", "cuda")]
    assert {("measure", "plain"), ("encode", "nearest")} <= launches
    assert_same_tensors(tensors_in(tmp_path / "cuda"), tensors_in(tmp_path / "cpu"))
    assert reports[1].rounding == reports[0].rounding


@pytest.mark.parametrize("codec", slow_unless_on_gpu("gptq", "awq", "fp8"))
def test_keeping_the_format(small, tmp_path, launches, codec):
    """At rank 1, the interpreter's order of summing does not show."""
    blocks = {"weight_block_size": [48, 80]} if codec == "fp8" else {}
    sizes, source = {"num_hidden_layers": 1, "intermediate_size": 128}, tmp_path / "in"
    settings = {"quant_method": codec} | blocks
    quantized.save_quantized(source, getattr(quantized, codec), settings, **sizes)
    adapted(load(small), tmp_path / "lora", lora(target_modules=["k_proj"], r=1, lora_alpha=1))
    options = {"quantize": "keep", "lora": tmp_path / "lora", "target": "hf"}
    assert_same_tensors(*on_both(source, tmp_path, **options))
    assert ("encode", "stochastic") in launches


def test_a_gpu_that_quantizes_wrongly_stops_the_job(monkeypatch, small, refused):
    download = cuda.Cuda.download

    def faulty(self, buffer, nbytes, name="result"):
        return download(self, buffer, nbytes, name) ^ (name == "scales")

    monkeypatch.setattr(cuda.Cuda, "download", faulty)
    refused(
        small, "disagree on quantizing", error=EnvironmentFailure, device="cuda", quantize="fp8"
    )


def test_a_gpu_that_computes_wrongly_stops_the_job(monkeypatch, adapter, refused):
    download = cuda.Cuda.download
    monkeypatch.setattr(cuda.Cuda, "download", lambda *given: download(*given) ^ 0x40)
    refused(adapter, "disagree", error=EnvironmentFailure, device="cuda")


@pytest.mark.parametrize(
    ("start_up", "driver", "chosen"), [(8, True, "cpu"), (0, True, "cuda:0"), (0, False, "cpu")]
)
def test_auto_takes_the_gpu_only_where_it_repays(
    monkeypatch, adapter, out, start_up, driver, chosen
):
    monkeypatch.setattr(resources, "GPU_START_SECONDS", start_up)
    monkeypatch.setattr(resources, "_has_driver", lambda: driver)
    assert convert(adapter, out, dry_run=True).device == chosen


def test_a_copy_never_takes_the_gpu(monkeypatch, base, out):
    monkeypatch.setattr(resources, "GPU_START_SECONDS", 0)
    monkeypatch.setattr(resources, "_has_driver", lambda: True)
    assert convert(base, out, tp=2).device == "cpu"


def test_cuda_without_a_gpu_exits_4_and_says_why(base, out):
    command = [sys.executable, "-m", "normalize_ckpt", base, out, "--device", "cuda"]
    hidden = {**os.environ, "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True, check=False)
    assert done.returncode == 4
    assert "without CUDA" in done.stderr or "finds 0 GPUs" in done.stderr
    assert not out.exists()


def test_cuda_without_the_extra_names_it(monkeypatch, base, refused):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    refused(base, "cuda extra", error=EnvironmentFailure, device="cuda")
