"""GPTQ and AWQ, against auto-round's quantizer and decoders, and vLLM's loader."""

import json
from functools import partial
from importlib import import_module

import pytest
import torch
import transformers

from normalize_ckpt import convert
from tests.support import quantized
from tests.support.judge import RejectedError
from tests.support.models import (
    SIZES,
    TOKENS,
    assert_same_tensors,
    distance,
    edit_json,
    edit_tensors,
    load,
    logits,
    randomize,
    read_json,
    tensors_in,
    tiny,
)
from tests.support.quantizers import assert_decodes, save_auto_round

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
Q_PROJ = "model.layers.0.self_attn.q_proj"


def codes(report):
    return [finding.code for finding in report.findings]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    ("form", "library"), [("gptq", "qlinear_torch_zp"), ("gptq_v2", "qlinear_torch")]
)
@pytest.mark.one_in(2)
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
    assert_decodes(tmp_path / "in", out, {f"{m}.weight": reference(p) for m, p in layers.items()})


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "awq"},
        {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"},
    ],
)
def test_awq(tmp_path, out, settings):
    from auto_round.export.export_to_awq.utils import dequantize_gemm

    def reference(parts):
        return dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, 32).T

    source = tmp_path / "in"
    layers = quantized.save_quantized(source, quantized.awq, settings)
    assert_decodes(source, out, {f"{m}.weight": reference(p) for m, p in layers.items()})


@pytest.mark.parametrize(
    ("form", "sym"), [("auto_awq", False), ("auto_round", True), ("auto_round:gptqmodel", False)]
)
@pytest.mark.one_in(3)
def test_what_auto_round_exports_is_what_it_rounded_to(tmp_path, out, form, sym):
    """Among 4-bit layers, one is left plain."""
    model, plain = tiny(dtype=torch.float16, num_hidden_layers=1), {Q_PROJ: {"bits": 16}}
    rounded = save_auto_round(tmp_path / "in", model, form, sym=sym, layer_config=plain)
    assert {f"{Q_PROJ}.weight", "model.layers.0.mlp.up_proj.qweight"} < set(
        tensors_in(tmp_path / "in")
    )
    convert(tmp_path / "in", out, dequantize=True, dtype="float32")
    torch.testing.assert_close(tensors_in(out), rounded, rtol=0, atol=0)  # it keeps a zero's sign


def test_a_gptq_qwen2_moe_becomes_a_16_bit_folder_that_vllm_runs_at_tp_2(vllm, tmp_path, out):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    sizes = SIZES | experts | {"shared_expert_intermediate_size": 128, "num_hidden_layers": 1}
    torch.manual_seed(0)
    model = transformers.Qwen2MoeForCausalLM(transformers.Qwen2MoeConfig(**sizes))
    randomize(model.named_parameters())
    source, expert = tmp_path / "in", "model.layers.0.mlp.experts.3.down_proj"
    rounded = save_auto_round(source, model, "auto_gptq")
    edit_tensors(  # on a CPU it leaves the plain tensors in float32
        source / "model.safetensors",
        lambda tensors: {n: t.half() if t.is_floating_point() else t for n, t in tensors.items()},
    )
    assert tensors_in(source)[f"{expert}.qweight"].dtype == torch.int32

    report = convert(source, out, dequantize=True, tp=2, layout="hf")
    weights = tensors_in(out)
    assert "dequantized" in codes(report)
    assert "quantization_config" not in read_json(out / "config.json")
    assert {weight.dtype for weight in weights.values()} == {torch.float16}
    assert torch.equal(weights[f"{expert}.weight"], rounded[f"{expert}.weight"].half())
    assert "tensor-parallel-size: 2" in (out / "vllm.yaml").read_text()
    assert distance(vllm.serve(out, tokens=TOKENS), logits(load(out))) < 0.01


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


def flagged(folder, **settings):
    settings = GPTQ | {"sym": True, "desc_act": True} | settings
    quantized.save_quantized(folder, quantized.gptq, settings)
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    return folder


def test_desc_act_is_cleared_where_every_g_idx_is_in_order(vllm, tmp_path, out):
    source = flagged(tmp_path / "in", dynamic={"+:.*up_proj": {"desc_act": True}})
    assert "desc-act-cleared" in codes(convert(source, out))
    cleared = read_json(out / "config.json")["quantization_config"]
    assert cleared["desc_act"] is cleared["dynamic"]["+:.*up_proj"]["desc_act"] is False
    assert read_json(out / "quantize_config.json") == cleared
    assert_same_tensors(tensors_in(out), tensors_in(source))
    vllm.serve(out)
    edit_json(out / "config.json", quantization_config=cleared | {"desc_act": True})
    with pytest.raises(RejectedError, match="desc_act"):
        vllm.serve(out)


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t["model.layers.1.mlp.up_proj.g_idx"][31:33].copy_(torch.tensor([1, 0])),
        lambda t: t.pop("model.layers.1.mlp.up_proj.g_idx"),
    ],
)
def test_desc_act_stays_if_one_layer_may_need_it(tmp_path, out, change):
    edit_tensors(flagged(tmp_path / "in") / "model.safetensors", change)
    assert "desc-act-cleared" not in codes(convert(tmp_path / "in", out, target="hf"))
    assert read_json(out / "config.json")["quantization_config"]["desc_act"] is True


@pytest.mark.parametrize(("form", "warned"), [("gptq", True), ("gptq_v2", False)])
def test_asymmetric_version_1_gets_a_warning(tmp_path, out, form, warned):
    settings = GPTQ | {"sym": False, "checkpoint_format": form, "meta": {"v2": False}}
    quantized.save_quantized(tmp_path / "in", quantized.gptq, settings)
    assert ("gptq-zero-points" in codes(convert(tmp_path / "in", out, dequantize=True))) == warned


@pytest.mark.parametrize(
    ("change", "settings", "words"),
    [
        (lambda t: t[f"{Q_PROJ}.g_idx"].fill_(4), {}, [Q_PROJ, "g_idx", "model.safetensors"]),
        (lambda t: t.pop(f"{Q_PROJ}.g_idx"), {"desc_act": True}, [Q_PROJ, "no g_idx"]),
        (lambda t: t.pop(f"{Q_PROJ}.qzeros"), {}, [Q_PROJ, "no qzeros"]),
        (lambda t: t.update({f"{Q_PROJ}.scales": torch.ones(4, 96)}), {}, [Q_PROJ, "bits"]),
        (lambda t: t.update({f"{Q_PROJ}.shift": torch.ones(4)}), {}, [Q_PROJ, "shift"]),
        (lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(4)}), {}, ["act.scales"]),
        (lambda t: None, {"checkpoint_format": "marlin"}, ["marlin"]),
        (lambda t: None, {"rotation": "hadamard"}, ["rotation"]),
        (lambda t: None, {"quant_method": "auto-round"}, ["auto-round"]),
        (lambda t: None, {"quant_method": "awq", "version": "gemv"}, ["gemv"]),
        (lambda t: None, {"quant_method": "awq", "bits": 8}, ["4 bits"]),
    ],
)
def test_what_cannot_be_decoded_is_refused(tmp_path, refused, change, settings, words):
    quantized.save_quantized(tmp_path / "in", quantized.gptq, GPTQ | settings)
    edit_tensors(tmp_path / "in" / "model.safetensors", change)
    refused(tmp_path / "in", *words, dequantize=True)
