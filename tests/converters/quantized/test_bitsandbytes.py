"""Checkpoints that transformers quantized with bitsandbytes, against that library's decoders."""

import pytest

from normalize_ckpt import convert
from tests.support.adapters import adapted
from tests.support.models import distance, edit_json, edit_tensors, load, logits
from tests.support.quantizers import assert_decodes, save_bnb

Q_PROJ = "model.layers.0.self_attn.q_proj"


def projections(model):
    return {name: w for name, w in model.named_parameters() if name.endswith("_proj.weight")}


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_four_bits(tmp_path, out, kind, nested, storage):
    from bitsandbytes.functional import dequantize_4bit

    settings = {"quant_type": kind, "use_double_quant": nested, "quant_storage": storage}
    model = save_bnb(tmp_path / "in", **{f"bnb_4bit_{key}": v for key, v in settings.items()})
    expected = {n: dequantize_4bit(w.data, w.quant_state) for n, w in projections(model).items()}
    # FP4's second zero is positive in the saved table, and negative in its kernel without AVX-512.
    assert_decodes(tmp_path / "in", out, {name: w + 0.0 for name, w in expected.items()})


def test_int8_with_ragged_rows_and_a_plain_layer(tmp_path, out):
    from bitsandbytes.functional import int8_vectorwise_dequant

    settings = {"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head", Q_PROJ]}
    weights = projections(save_bnb(tmp_path / "in", changes={"intermediate_size": 171}, **settings))
    expected = {f"{Q_PROJ}.weight": weights.pop(f"{Q_PROJ}.weight")}
    expected |= {name: int8_vectorwise_dequant(w.data, w.SCB) for name, w in weights.items()}
    assert_decodes(tmp_path / "in", out, expected)


def test_int8_in_a_gpus_own_order_is_refused(tmp_path, refused):
    save_bnb(tmp_path / "in", load_in_8bit=True)
    edit_tensors(tmp_path / "in/model.safetensors", lambda t: t[f"{Q_PROJ}.weight_format"].fill_(2))
    refused(tmp_path / "in", Q_PROJ, "weight_format", dequantize=True)


def test_without_its_settings_the_advice_works(tmp_path, out, refused):
    save_bnb(tmp_path / "in", load_in_8bit=True)
    edit_json(tmp_path / "in" / "config.json", quantization_config=...)
    refused(tmp_path / "in", "no quantization_config", "pass --dequantize")
    convert(tmp_path / "in", out, dequantize=True)
    assert distance(logits(load(out)), logits(load(tmp_path / "plain"))) < 0.05


def test_a_quantized_conv1d_is_turned_back(tmp_path, out):
    expected = logits(save_bnb(tmp_path / "in", "gpt2", bnb_4bit_quant_type="nf4").train(False))
    convert(tmp_path / "in", out, dequantize=True)
    assert distance(logits(load(out)), expected) < 0.02


def test_qlora(tmp_path, out, refused):
    live = adapted(save_bnb(tmp_path / "in", bnb_4bit_quant_type="nf4"), tmp_path / "adapter")
    refused(tmp_path / "adapter", "--dequantize", base=tmp_path / "in")
    convert(tmp_path / "adapter", out, base=tmp_path / "in", dequantize=True)
    assert distance(logits(load(out)), logits(live.train())) < 1e-4
