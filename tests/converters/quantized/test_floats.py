"""FP8, gpt-oss's MXFP4 and ModelOpt's exports, against transformers and compressed-tensors."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from normalize_ckpt import convert
from normalize_ckpt.mappings import vendors
from tests.support import quantized
from tests.support.adapters import adapted, lora
from tests.support.models import distance, edit_json, edit_tensors, load, logits, tiny
from tests.support.quantizers import assert_decodes

Q_PROJ = "model.layers.0.self_attn.q_proj"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def times_scales(codes, scales, block):
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme = QuantizationArgs(type="float", strategy="block", block_structure=block)
    return dequantize(codes.float(), scales.float(), args=scheme)


@pytest.mark.parametrize(
    ("method", "block", "name", "shape", "codes"),
    [
        ("fp8", [48, 80], "weight_scale_inv", None, torch.float8_e4m3fn),
        ("fp8", [48, 80], "scale", None, torch.float8_e5m2),
        ("fbgemm_fp8", [1, 999], "weight_scale", None, torch.float8_e4m3fn),
        ("fp8", [1, 999], "weight_scale", [-1], torch.float8_e4m3fn),
        ("fp8", [999, 999], "weight_scale", [], torch.float8_e5m2),
    ],
)
def test_fp8(tmp_path, out, method, block, name, shape, codes):
    def pack(weight):
        parts = quantized.fp8(weight, block, name)
        parts["weight"] = parts["weight"].to(codes)
        expected.append(times_scales(parts["weight"], parts[name], block))
        return parts | ({} if shape is None else {name: parts[name].reshape(shape)})

    expected = []
    settings = {"quant_method": method, "weight_block_size": block if 999 not in block else None}
    layers = quantized.save_quantized(tmp_path / "in", pack, settings, intermediate_size=171)
    names = [f"{module}.weight" for module in layers]
    report = assert_decodes(tmp_path / "in", out, dict(zip(names, expected, strict=True)))
    dropped = next(f.subjects for f in report.findings if f.code == "scales-dropped")
    assert set(dropped) == {f"{module}.input_scale" for module in layers}


def save_fused(folder, kind, pack, settings, **changes):
    """`pack` gives, for a tensor's name and values, what is stored and what that stands for."""
    expected = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith((*EXPERTS, "o_proj.weight"))]:
            stored, expected[name] = pack(name, tensors.pop(name))
            tensors |= stored

    model = tiny(kind, num_hidden_layers=1, **changes)
    model.save_pretrained(folder, save_original_format=False)
    edit_tensors(folder / "model.safetensors", quantize)
    edit_json(folder / "config.json", quantization_config=settings)
    return expected


def save_fp8_experts(folder, method="fp8", scale_fmt="float", block=(16, 16)):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scale_fmt)
    quantizer = SimpleNamespace(quantization_config=config)

    def pack(name, weight):
        stored = Fp8Quantize(quantizer).convert({name: weight})
        return stored, Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)

    return save_fused(folder, "qwen3-moe", pack, config.to_dict() | {"quant_method": method})


def save_gpt_oss(folder):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name, weight):
        if weight.ndim == 2:
            return {name: weight}, weight.float()
        shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(118, 123, shape, dtype=torch.uint8)
        plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, plain

    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    return save_fused(folder, "gpt-oss", pack, settings, intermediate_size=96)


FUSED = {
    "FP8": save_fp8_experts,
    "FP8 with e8m0 scales": partial(
        save_fp8_experts, method="mxfp8", scale_fmt="ue8m0", block=(1, 16)
    ),
    "gpt-oss": save_gpt_oss,
}


@pytest.mark.parametrize("case", FUSED)
def test_fused_experts(monkeypatch, tmp_path, out, case):
    monkeypatch.setattr(vendors, "EXPERTS", {})  # so that they stay fused, as the references are
    monkeypatch.setattr("normalize_ckpt.converters.repairs.weights.family_of", lambda _: None)
    assert_decodes(tmp_path / "in", out, FUSED[case](tmp_path / "in"))


@pytest.mark.parametrize("case", ["FP8", "gpt-oss"])
def test_an_adapter_merges_onto_fused_experts(tmp_path, out, case):
    source, options = tmp_path / "in", {"dequantize": True, "dtype": "float32"}
    FUSED[case](source)
    convert(source, tmp_path / "plain", **options)
    config = lora(target_modules=["o_proj"], target_parameters=EXPERTS)
    live = adapted(load(tmp_path / "plain"), tmp_path / "adapter", config)
    convert(source, out, lora=[tmp_path / "adapter"], **options)
    assert distance(logits(load(out)), logits(live)) < 1e-5


def save_modelopt(folder, in_config):
    """NVFP4 in the MLP, and FP8 in blocks in the attention."""
    from compressed_tensors.compressors import unpack_fp4_from_uint8

    def pack(weight):
        rows, columns = weight.shape
        if 192 not in weight.shape:
            parts = quantized.fp8(weight, (128, 128), "weight_scale")
            expected.append(times_scales(parts["weight"], parts["weight_scale"], [128, 128]))
            return parts | {"weight_scale": parts["weight_scale"][:, None, :, None]}
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = (torch.rand(rows, columns // 16) * 448).to(torch.float8_e4m3fn)
        second = torch.rand(()) / 1e4
        values = unpack_fp4_from_uint8(codes, rows, columns)
        expected.append(times_scales(values, scales.float() * second, [1, 16]))
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": second}

    listed = {"model.layers.0.mlp": {"quant_algo": "NVFP4"}, Q_PROJ: {"quant_algo": "fp8_pb_wo"}}
    expected, settings = [], {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    record = {"producer": {"name": "modelopt"}, "quantization": settings}
    layers = quantized.save_quantized(folder, pack, settings if in_config else ...)
    (folder / "hf_quant_config.json").write_text(json.dumps(record))
    return dict(zip((f"{module}.weight" for module in layers), expected, strict=True))


@pytest.mark.parametrize("in_config", [False, True])
def test_modelopt(tmp_path, out, in_config):
    assert_decodes(tmp_path / "in", out, save_modelopt(tmp_path / "in", in_config))
    assert not list(out.rglob("hf_quant_config.json"))


@pytest.mark.parametrize(
    ("settings", "part", "value", "words"),
    [
        ({}, "weight_scale_inv", torch.ones(3, 3), "no block"),
        ({}, "weight_scale_inv", torch.ones(1, 128), "no block"),
        ({"weight_block_size": [48, 72]}, "input_scale", torch.ones(()), "72 wide"),
        ({}, "weight", torch.ones(128, 64, dtype=torch.int8), "int8"),
        ({}, "pre_quant_scale", torch.ones(128), "pre_quant_scale"),
    ],
)
def test_fp8_that_is_not_understood_is_refused(tmp_path, refused, settings, part, value, words):
    source, settings = (
        tmp_path / "in",
        {"quant_method": "fp8", "weight_block_size": [48, 80]} | settings,
    )
    quantized.save_quantized(source, quantized.fp8, settings)
    edit_tensors(source / "model.safetensors", lambda t: t | {f"{Q_PROJ}.{part}": value})
    refused(source, "_proj", words, dequantize=True)


def test_an_unknown_modelopt_algorithm_is_refused(tmp_path, refused):
    settings = {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}
    quantized.save_quantized(tmp_path / "in", quantized.fp8, settings)
    refused(tmp_path / "in", "W4A8_AWQ", dequantize=True)
