"""Quantized rank files as a source."""

import shutil

import pytest

from normalize_ckpt import check, convert, diff
from tests.support import packed
from tests.support.models import assert_same_tensors, codes, edit_json, tensors_in, with_tokenizer

RANKS = {"layout": "ranks", "engine_version": "0.35"}
CASES = [
    *(("llama", form) for form in ("gptq", "fp8-static", "w4a16-zeros", "ct-fp8-tensor")),
    *(("qwen3-moe", form) for form in ("awq", "fp8-block", "w4a16")),
]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    return {kind: packed.save_plain(root / kind, kind) for kind in ("llama", "qwen3-moe")}


@pytest.fixture
def quantized(plain, tmp_path):
    def saved(kind, form):
        return with_tokenizer(packed.quantize(shutil.copytree(plain[kind], tmp_path / "in"), form))

    return saved


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_components_come_back(quantized, tmp_path, out, kind, form):
    dtype = "float16" if form.startswith(("gptq", "awq")) else "auto"  # that of their scales
    source = convert(quantized(kind, form), tmp_path / "source", dtype=dtype).destination
    two = convert(source, tmp_path / "two", tp=2, **RANKS).destination
    assert check(two).ok
    assert not check(two, engine_version="0.34").skipped
    convert(convert(two, tmp_path / "other", pp=2, **RANKS).destination, out, target="hf")
    assert_same_tensors(tensors_in(out), tensors_in(source))
    assert diff(source, two).ok  # which decodes both


def test_scales_that_were_rounded_come_back_so(quantized, tmp_path, out):
    source = quantized("llama", "awq")
    two = convert(source, tmp_path / "two", tp=2, **RANKS)
    scales = {name for name in tensors_in(source) if name.endswith("scales")}
    assert {n for found in two.findings if found.code == "cast" for n in found.subjects} == scales
    assert "scales-rounded" in codes(convert(two.destination, out))
    served = {n: t.bfloat16().half() if n in scales else t for n, t in tensors_in(source).items()}
    assert_same_tensors(tensors_in(out), served)


def test_the_configs_dtype_spares_the_scales(quantized, tmp_path, out):
    source = quantized("llama", "awq")  # whose plain tensors are bfloat16
    edit_json(source / "config.json", dtype="float16")
    assert convert(source, tmp_path / "two", tp=2, **RANKS).dtype == "float16"
    assert "scales-rounded" not in codes(convert(tmp_path / "two", out))


def test_gptq_goes_to_a_release_that_needs_its_g_idx(quantized, tmp_path, out):
    source, older = quantized("llama", "gptq"), RANKS | {"engine_version": "0.28"}
    edit_json(source / "config.json", dtype="float16")
    convert(source, tmp_path / "direct", tp=2, **older)
    convert(source, tmp_path / "newer", tp=2, **RANKS)
    convert(tmp_path / "newer", tmp_path / "one", **older)
    convert(tmp_path / "one", out, tp=2, **older)
    for name in ("model-rank-0-part-0.safetensors", "model-rank-1-part-0.safetensors"):
        assert (out / name).read_bytes() == (tmp_path / "direct" / name).read_bytes()
