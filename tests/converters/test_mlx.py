"""Models as mlx-lm saves them, judged by their originals and by MLX's own decoder and logits."""

import pytest
import torch

from normalize_ckpt import check, convert, diff, inspect
from normalize_ckpt.mappings import mlx
from tests.support import writers
from tests.support.findings import refusal
from tests.support.models import (
    codes,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    read_json,
    tensors_in,
    with_tokenizer,
)

slow = pytest.mark.slow
OFTEN = ("llama-tied", "mixtral", "deepseek-v3", "gpt-oss", "qwen3_5_moe")
KINDS = [kind if kind in OFTEN else pytest.param(kind, marks=slow) for kind in writers.MLX_KINDS]


@pytest.mark.parametrize("kind", KINDS)
def test_a_plain_model_gets_its_original_tensors_back(kind, tmp_path, out):
    """In float32, so that adding 1 to a norm loses nothing."""
    original = writers.save_for_mlx(tmp_path / "original", kind)
    convert(writers.mlx_convert(original, tmp_path / "mlx"), out, target="hf")
    nested = "text_config" in read_json(original / "config.json")
    convert(original, expected := tmp_path / "expected", target="hf", text_only=nested)
    ours = {name.removeprefix("transformer."): t for name, t in tensors_in(out).items()}
    theirs = tensors_in(expected)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    types = (read_json(folder / "config.json")["model_type"] for folder in (original, out))
    assert next(types) in (*mlx.ALIKE, *mlx.CHANGED, *mlx.WRAPPERS)
    assert next(types) == read_json(expected / "config.json")["model_type"]


def test_each_family_that_is_read_is_tested():
    tested = {writers.model_type_of(kind) for kind in writers.MLX_KINDS}
    within = {
        "kimi_k2",
        "llama4_text",
        "qwen3_5_text",
        "qwen3_5_moe_text",
    }  # other names for tested ones
    assert tested | within == {*mlx.ALIKE, *mlx.CHANGED, *mlx.WRAPPERS}


@pytest.fixture
def quantized(base, tmp_path):
    return writers.mlx_convert(writers.readable(base), tmp_path / "mlx", 64, 4)


def decoded_by_mlx(folder):
    """From float32 scales, with which MLX rounds only once."""
    mx, (model, _) = writers.module("mlx.core"), writers.mlx_load(folder)
    weights = {}
    for name, layer in model.named_modules():
        if "scales" in layer:
            parts = (layer.weight, layer.scales, layer.get("biases"), layer.group_size, layer.bits)
            weights[f"{name}.weight"] = mx.dequantize(*parts, layer.mode, dtype=mx.float32)
    return {name: writers.to_torch(weight) for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("mode", "group", "bits"),
    [
        *(("affine", group, bits) for group, bits in ((64, 4), (32, 3), (128, 6))),
        *(pytest.param("affine", 32, bits, marks=slow) for bits in (2, 5, 8)),
        ("mxfp4", 32, 4),
        ("nvfp4", 16, 4),
        ("mxfp8", 32, 8),
    ],
)
def test_each_quantization_is_decoded_as_mlx_does(base, tmp_path, out, mode, group, bits):
    source = writers.mlx_convert(writers.readable(base), tmp_path / "mlx", group, bits, mode=mode)
    assert "mlx-quantized" in codes(convert(source, out, dtype="float32"))
    ours, theirs = tensors_in(out), decoded_by_mlx(source)
    assert len(theirs) >= 14
    assert [name for name in theirs if not torch.equal(ours[name], theirs[name])] == []
    assert not read_json(out / "config.json").keys() & {"quantization", "quantization_config"}


@pytest.mark.parametrize(
    "kind",
    ["qwen3-moe", *(pytest.param(k, marks=slow) for k in ("deepseek-v3", "qwen3-next", "gpt-oss"))],
)
def test_layers_quantized_in_several_ways_give_the_logits_of_mlx(kind, tmp_path, out):
    def choice(path, _):
        return {"group_size": 32, "bits": 6} if "down" in path else "q_proj" not in path

    original = writers.save_for_mlx(tmp_path / "original", kind)
    source = writers.mlx_convert(original, tmp_path / "mlx", 64, 4, quant_predicate=choice)
    convert(source, out, dtype="float32")
    assert distance(logits(load(out)), writers.mlx_logits(writers.mlx_load(source)[0])) < 1e-4


def test_each_command_takes_it(quantized, repaired):
    description = inspect(quantized)
    assert (description.format, description.settings["bits"]) == ("an MLX model", 4)
    with_tokenizer(quantized)
    assert diff(quantized, repaired(quantized, "mlx-quantized")).ok


def test_lost_settings_are_asked_for(quantized, out):
    edit_json(quantized / "config.json", quantization=..., quantization_config=...)
    for options in ({}, {"dequantize": True}, {"target": "hf"}, {"tp": 2}):
        assert refusal(quantized, out, **options)[0] == "mlx-quantized"
    convert(quantized, out, target="hf", allow=["mlx-quantized"])
    assert tensors_in(out).keys() == tensors_in(quantized).keys()


@pytest.mark.parametrize(
    "settings", [{"group_size": 48}, {"group_size": "64"}, {"mode": "ternary"}, {"rotate": True}]
)
def test_settings_that_do_not_fit_are_refused(quantized, out, settings):
    edit_json(quantized / "config.json", quantization={"group_size": 64, "bits": 4} | settings)
    assert refusal(quantized, out)[0] == "undecodable"


@pytest.mark.parametrize("group", [32, 128])
def test_a_wrong_group_that_implies_other_bits_is_refused(quantized, out, group):
    edit_json(quantized / "config.json", quantization={"group_size": group, "bits": 4})
    assert refusal(quantized, out)[0] == "shape-wrong"


def test_a_lost_part_is_named(quantized, refused):
    edit_tensors(quantized / "model.safetensors", lambda t: t.__delitem__("lm_head.biases"))
    refused(quantized, "lm_head", "biases")


def test_another_family_is_refused_by_name(quantized, out):
    edit_json(quantized / "config.json", model_type="ergo", architectures=["ErgoForCausalLM"])
    assert refusal(quantized, out, target="hf") == ("family-unread", {"ergo"})
    assert "family-unread" in codes(convert(quantized, out, target="hf", allow=["family-unread"]))


def test_another_family_whose_names_changed_cannot_be_allowed(tmp_path, out):
    source = writers.mlx_convert(writers.save_for_mlx(tmp_path / "in", "mixtral"), tmp_path / "mlx")
    edit_json(source / "config.json", model_type="phimoe", architectures=["PhimoeForCausalLM"])
    assert refusal(source, out, allow=["family-unread"]) == ("family-unread", {"phimoe"})
    assert "family-unread" in [finding.code for finding in check(source).findings]


@slow
def test_a_tower_as_mlx_vlm_keeps_it_is_left_out_only_on_request(tmp_path, out):
    source = writers.mlx_convert(writers.save_for_mlx(tmp_path / "in", "mistral3"), tmp_path / "m")
    mx, file = writers.module("mlx.core"), str(source / "model.safetensors")
    tensors = mx.load(file) | {"vision_tower.patch_conv.weight": mx.ones((4, 2, 2, 3))}
    mx.eval(tensors)
    mx.save_safetensors(file, tensors, {"format": "mlx"})
    (source / "model.safetensors.index.json").unlink()
    assert refusal(source, out)[0] == "tower-unread"
    assert "tower-dropped" in codes(convert(source, out, text_only=True))
