"""--quantize keep, against PEFT's merge into the decoded base.

The decoders that read its output are held against each format's own library in this folder.
"""

from functools import partial

import pytest
import torch

from normalize_ckpt import check, convert
from normalize_ckpt.kernels.cpu import Cpu
from tests.converters.quantized.test_floats import (
    EXPERTS,
    save_fp8_experts,
    save_gpt_oss,
    save_modelopt,
)
from tests.support import packed, quantized
from tests.support.adapters import adapted, lora
from tests.support.findings import refusal, subjects
from tests.support.judge import NEWEST, SLOW
from tests.support.models import assert_same_tensors, edit_tensors, load, read_json, tensors_in
from tests.support.quantizers import save_bnb, save_compressed

TARGETS = ["q_proj", "down_proj"]
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def random_codes(pack, settings):
    return partial(quantized.save_quantized, pack=pack, settings=settings, num_hidden_layers=1)


def compressed(preset):
    return lambda folder: save_compressed(folder, preset, intermediate_size=256)


FORMATS = {
    "GPTQ": random_codes(quantized.gptq, GPTQ),
    "GPTQ at 8 bits": random_codes(partial(quantized.gptq, bits=8), GPTQ | {"bits": 8}),
    "GPTQ in activation order": random_codes(
        partial(quantized.gptq, shuffled=True), GPTQ | {"desc_act": True}
    ),
    "AWQ": random_codes(quantized.awq, GPTQ | {"quant_method": "awq"}),
    "GPTQ with DoRA": random_codes(quantized.gptq, GPTQ),
    "FP8": random_codes(quantized.fp8, {"quant_method": "fp8", "weight_block_size": [48, 80]}),
    "FP8 experts": save_fp8_experts,
    "gpt-oss": save_gpt_oss,
    "ModelOpt": partial(save_modelopt, in_config=True),
    **{
        preset: compressed(preset)
        for preset in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "MXFP4", "NVFP4")
    },
}
QUICK = ("GPTQ", "AWQ", "FP8", "gpt-oss", "W4A16_ASYM", "NVFP4")


def decoded(folder, **options):
    convert(folder, plain := folder.with_name(f"{folder.name}-plain"), dequantize=True, **options)
    return plain


def state(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


@pytest.mark.parametrize(
    "form", [f if f in QUICK else pytest.param(f, marks=pytest.mark.slow) for f in FORMATS]
)
def test_the_codes_move_by_the_change_on_average(monkeypatch, tmp_path, out, form):
    torch.manual_seed(0)
    FORMATS[form](base := tmp_path / "base")
    before = state(model := load(decoded(base, dtype="float32")))
    stacked = form in ("FP8 experts", "gpt-oss")
    config = lora(target_modules=["o_proj"], target_parameters=EXPERTS) if stacked else None
    config = config or lora(target_modules=TARGETS, use_dora=form.endswith("with DoRA"))
    config.lora_alpha = 1
    live = adapted(model, tmp_path / "adapter", config)
    for name, lengths in live.named_parameters():
        if "magnitude" in name:  # near the rows' own, or most values would be clipped
            weight = before[name.removeprefix("base_model.model.").split("lora_")[0] + "weight"]
            lengths.data *= 0.9 * weight.norm(dim=1)
    live.save_pretrained(tmp_path / "adapter")
    exact = state(live.merge_and_unload())
    options = {"lora": tmp_path / "adapter", "quantize": "keep", "target": "hf"}
    report = convert(base, out, **options)
    after = state(load(decoded(out, dtype="float32")))

    changed = [name for name in before if not torch.equal(before[name], exact[name])]
    assert all(torch.equal(after[name], before[name]) for name in before.keys() - changed)
    changed = [name for name in changed if form != "gpt-oss" or "experts" in name]
    wanted, moved = (
        torch.cat([(own[name] - before[name]).flatten() for name in changed]).double()
        for own in (exact, after)
    )
    kept = float(moved @ wanted / wanted.square().sum())
    noise = float((moved - kept * wanted).norm() / wanted.norm())
    assert 0.85 < kept < 1.05  # what is short of 1 was clipped
    assert (report.rounding.kept, report.rounding.noise) == pytest.approx((kept, noise), rel=0.01)
    assert report.rounding.clipped < 0.1

    convert(base, tmp_path / "copy", target="hf")
    old, new = tensors_in(tmp_path / "copy"), tensors_in(out)
    assert read_json(out / "config.json") == read_json(tmp_path / "copy" / "config.json")
    assert old.keys() == new.keys()
    touched = ("o_proj", "experts") if stacked else TARGETS
    codes = [n for n in old if n.endswith(("weight", "_packed", "_blocks", "_proj"))]
    same = old.keys() - {name for name in codes if any(word in name for word in touched)}
    assert_same_tensors(*({name: own[name] for name in same} for own in (new, old)))
    assert "format-kept" in subjects(report.findings)

    monkeypatch.setattr(Cpu, "band_bytes", 5000)
    convert(base, tmp_path / "bands", threads=3, max_shard_size="20kB", **options)
    assert_same_tensors(tensors_in(tmp_path / "bands"), new)


@pytest.fixture
def tuned(llama, tmp_path):
    adapted(load(llama), tmp_path / "adapter")
    return tmp_path / "adapter"


@SLOW
@pytest.mark.parametrize("form", ["gptq", "awq", "fp8-block", "w4a16", "w8a8"])
def test_rank_files_have_the_same_codes(vllm, llama, tuned, tmp_path, form):
    options = {"lora": tuned, "quantize": "keep", "tp": 2, "engine_version": NEWEST}
    packed.quantize(llama, form)
    for layout in ("hf", "ranks"):
        convert(llama, tmp_path / layout, layout=layout, **options)
    vllm.serve(tmp_path / "ranks", against=tmp_path / "hf")


def test_rows_that_the_adapter_leaves_keep_their_codes(llama, tuned, tmp_path, out):
    def halve(tensors):
        for name in (name for name in tensors if "lora_B" in name):
            tensors[name][::2] = 0

    edit_tensors(tuned / "adapter_model.safetensors", halve)
    convert(llama, base := tmp_path / "base", quantize="w4a16")
    convert(base, out, lora=tuned, quantize="keep")
    name = "model.layers.1.mlp.up_proj.weight_packed"
    old, new = tensors_in(base)[name], tensors_in(out)[name]
    assert torch.equal(old[::2], new[::2])
    assert (old[1::2] != new[1::2]).any(1).all()
    assert check(out, deep=True).ok


def test_a_change_beyond_the_scales_is_warned_of(llama, tuned, tmp_path, out):
    convert(llama, base := tmp_path / "base", quantize="w4a16")
    report = convert(base, out, lora=[(tuned, 30)], quantize="keep")
    assert "delta-rounded-away" in subjects(report.findings)
    assert report.rounding.clipped > 0.3


def test_what_cannot_stay_in_its_format_is_refused(adapter, base, tmp_path, out):
    options = {"lora": adapter, "quantize": "keep"}
    save_bnb(tmp_path / "nf4", bnb_4bit_quant_type="nf4")
    three_bits = partial(quantized.gptq, bits=3), GPTQ | {"bits": 3}
    quantized.save_quantized(tmp_path / "gptq", *three_bits)
    for source in (base, tmp_path / "nf4", tmp_path / "gptq"):
        assert refusal(source, out, **options)[0] == "quantize-unfit"
