"""--dequantize, against the decoders of auto-round, bitsandbytes and compressed-tensors."""

from functools import partial
from importlib import import_module

import pytest
import torch
import transformers

from normalize_ckpt import convert
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.pipeline import evaluate
from tests.support import quantized
from tests.support.adapters import adapted
from tests.support.models import (
    assert_same_tensors,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    read_json,
    save_tiny,
    tensors_in,
)

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True, params=["whole", "in bands"])
def bands(request, monkeypatch):
    if request.param == "in bands":
        monkeypatch.setattr(Cpu, "band_bytes", 5000)
        monkeypatch.setattr(evaluate, "PANEL_BYTES", 5000)


def assert_decodes(source, out, layers, reference):
    convert(source, out, dequantize=True, dtype="float32")
    ours = tensors_in(out)
    for module, parts in layers.items():
        assert torch.equal(ours[f"{module}.weight"], reference(parts)), module
    assert "quantization_config" not in read_json(out / "config.json")
    load(out)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("form", "library"), [("gptq", "qlinear_torch_zp"), ("gptq_v2", "qlinear_torch")]
)
def test_gptq(tmp_path, out, form, library, bits, shuffled):
    def reference(parts):
        inputs, outputs = len(parts["g_idx"]), parts["scales"].shape[1]
        kind = import_module(f"auto_round_extension.torch.{library}").QuantLinear
        layer = kind(bits, 32, inputs, outputs, False)
        for name, tensor in parts.items():
            if shuffled or name != "g_idx":
                setattr(layer, name, tensor.float() if name == "scales" else tensor)
        return layer(torch.eye(inputs)).T

    settings = GPTQ | {"checkpoint_format": form, "desc_act": shuffled}
    pack = partial(quantized.gptq, bits=bits, shuffled=shuffled)
    # Given a g_idx, the reference cannot have more outputs than inputs.
    width = 128 if shuffled else 192
    layers = quantized.save_quantized(tmp_path / "in", pack, settings, intermediate_size=width)
    assert_decodes(tmp_path / "in", out, layers, reference)


def test_awq(tmp_path, out):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    def reference(parts):
        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32).T

    layers = quantized.save_quantized(tmp_path / "in", quantized.awq, {"quant_method": "awq"})
    assert_decodes(tmp_path / "in", out, layers, reference)


@pytest.mark.parametrize(
    ("strategy", "block", "name"),
    [
        ("block", [48, 80], "weight_scale_inv"),
        ("channel", [1, 999], "weight_scale"),
        ("tensor", [999, 999], "weight_scale"),
    ],
)
def test_fp8(tmp_path, out, strategy, block, name):
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    structure = block if strategy == "block" else None
    scheme = QuantizationArgs(type="float", strategy=strategy, block_structure=structure)
    settings = {"quant_method": "fp8", "weight_block_size": structure}
    pack = partial(quantized.fp8, block=block, name=name)
    layers = quantized.save_quantized(tmp_path / "in", pack, settings)
    assert_decodes(
        tmp_path / "in", out, layers, lambda p: dequantize(p["weight"], p[name], args=scheme)
    )


def save_bnb(folder, kind="llama", **settings):
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_tiny(folder.with_name("plain"), kind),
        quantization_config=config,
        device_map="cpu",
        dtype="float32",
    )
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("storage", ["uint8", "bfloat16"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_bitsandbytes(tmp_path, out, kind, nested, storage):
    from bitsandbytes.functional import dequantize_4bit

    settings = {"quant_type": kind, "use_double_quant": nested, "quant_storage": storage}
    model = save_bnb(tmp_path / "in", **{f"bnb_4bit_{key}": v for key, v in settings.items()})
    layers = {name: m.weight for name, m in model.named_modules() if name.endswith("_proj")}
    assert_decodes(tmp_path / "in", out, layers, lambda w: dequantize_4bit(w.data, w.quant_state))


def test_a_quantized_conv1d_is_turned_back(tmp_path, out):
    expected = logits(save_bnb(tmp_path / "in", "gpt2", bnb_4bit_quant_type="nf4").train(False))
    convert(tmp_path / "in", out, dequantize=True)
    assert distance(logits(load(out)), expected) < 0.02


def test_qlora(tmp_path, out, refused):
    live = adapted(save_bnb(tmp_path / "in", bnb_4bit_quant_type="nf4"), tmp_path / "adapter")
    refused(tmp_path / "adapter", "--dequantize", base=tmp_path / "in")
    convert(tmp_path / "adapter", out, base=tmp_path / "in", dequantize=True)
    assert distance(logits(load(out)), logits(live.train())) < 1e-4


def test_without_the_flag_packed_tensors_stay_bit_for_bit(tmp_path, out, refused):
    source = tmp_path / "in"
    quantized.save_quantized(source, quantized.gptq, GPTQ)
    refused(source, "--dequantize", tp=2, layout="ranks")
    assert convert(source, out, tp=2, dtype="float32").layout == "hf"
    before = tensors_in(source)
    assert_same_tensors(
        tensors_in(out), {n: t if "_proj" in n else t.float() for n, t in before.items()}
    )
    assert read_json(out / "config.json")["quantization_config"] == GPTQ


def test_vllm_serves_an_old_autogptq_folder(vllm, tmp_path, out):
    """Its settings are in a file of their own, and every layer has a bias of zeros."""
    source = tmp_path / "in"
    quantized.save_quantized(
        source, lambda w: quantized.gptq(w) | {"bias": torch.zeros(len(w))}, ...
    )
    (source / "quantize_config.json").write_text('{"bits": 4, "group_size": 32}')
    convert(source, tmp_path / "hf", dequantize=True)
    convert(source, out, dequantize=True, tp=2)
    vllm.serve(out, against=tmp_path / "hf")
    assert not (out / "quantize_config.json").exists()


def test_a_config_that_outlived_its_quantization(base, out):
    edit_json(base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    convert(base, out)
    assert "quantization_config" not in read_json(out / "config.json")


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda t: t[f"{Q_PROJ}.g_idx"].fill_(4), {}, [Q_PROJ, "g_idx"]),
        (lambda t: t.pop(f"{Q_PROJ}.g_idx"), {"desc_act": True}, [Q_PROJ, "no g_idx"]),
        (lambda t: t.pop(f"{Q_PROJ}.qzeros"), {}, [Q_PROJ, "no qzeros"]),
        (lambda t: t.update({f"{Q_PROJ}.scales": torch.ones(4, 96)}), {}, [Q_PROJ, "bits"]),
        (lambda t: t.update({f"{Q_PROJ}.shift": torch.ones(4)}), {}, [Q_PROJ, "shift"]),
        (lambda t: None, {"checkpoint_format": "marlin"}, ["marlin"]),
        (lambda t: None, {"quant_method": "auto-round"}, ["auto-round"]),
        (lambda t: None, {"quant_method": "awq", "version": "gemv"}, ["gemv"]),
    ],
)
def test_what_cannot_be_decoded_is_refused(tmp_path, refused, change, settings, words):
    quantized.save_quantized(tmp_path / "in", quantized.gptq, GPTQ | settings)
    edit_tensors(tmp_path / "in" / "model.safetensors", change)
    refused(tmp_path / "in", *words, dequantize=True)
