"""Quantized rank files as a source."""

import shutil

import pytest

from normalize_ckpt import check, convert, diff
from tests.support import packed
from tests.support.models import assert_same_tensors, tensors_in, with_tokenizer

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
    kept = {name: t for name, t in tensors_in(source).items() if not name.endswith("g_idx")}
    assert_same_tensors(tensors_in(out), kept)
    assert diff(source, two).ok  # which decodes both


def test_scales_that_were_rounded_are_refused(quantized, tmp_path, refused):
    two = convert(quantized("llama", "awq"), tmp_path / "two", tp=2, **RANKS).destination
    refused(two, "scales cannot be had back", "rounded to bfloat16")
