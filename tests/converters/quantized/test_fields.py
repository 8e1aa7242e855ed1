"""Every setting is known or reported, whether the weights are decoded or stay quantized."""

import json

import pytest
import transformers

from normalize_ckpt import check, convert
from normalize_ckpt.converters.quantized.fields import unknown_fields
from tests.support import packed
from tests.support.findings import planned, refusal, subjects
from tests.support.models import edit_json

KEY = "quantization_config"
GPTQ, W4A16 = packed.FORMS["gptq"][1], packed.FORMS["w4a16"][1]
WEIGHTS = "config_groups.group_0.weights"
SPEC = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "observer_cls": "PerTensorMinMaxObserver"}


def w4a16(**more):
    return packed.compressed("pack", "int", 4, "group", group_size=64, **more)


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ | {"pack_dtype": "int32", "method": "gptq", "format": "gptq", "rotation": None},
        GPTQ
        | {"meta": {"quantizer": ["gptqmodel:7.3.4"], "fallback": {"strategy": "rtn"}, "by": 1}},
        GPTQ | {"dynamic": {"-:.*gate$": {}, "+:.*up_proj": {"bits": 8, "mse": 2.0}}},
        {"quant_method": "modelopt", "quantized_layers": {"a.b": {"quant_algo": "NVFP4"}}},
        {"quant_method": "modelopt", "kv_cache_scheme": "NVFP4", "producer": {"name": "modelopt"}},
        {"quant_method": "fp8", "fmt": "float8_e4m3fn", "scale_fmt": "ue8m0"},
        {
            "quant_method": "quark",
            "global_quant_config": {"weight": SPEC, "input_tensors": [SPEC, SPEC]},
            "export": {"pack_method": "reorder", "weight_format": "real_quantized"},
            "quant_mode": "eager_mode",
            "version": "0.10+db671e3",
        },
        W4A16 | {"format": "fakequant", "transformers_version": "4.57.1"},
        {"quant_method": "higgs", "hadamard_size": 512},
    ],
)
def test_what_quantizers_write_is_known(settings):
    assert unknown_fields(settings) == []


def test_what_the_libraries_serialize_is_known():
    from compressed_tensors.quantization import quant_scheme

    configs = [
        transformers.GPTQConfig(4, dataset="c4"),
        transformers.AwqConfig(),
        transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True),
        transformers.BitsAndBytesConfig(load_in_8bit=True),
        transformers.FineGrainedFP8Config(),
        transformers.FbgemmFp8Config(),
        transformers.Mxfp4Config(),
    ]
    records = [json.loads(config.to_json_string(use_diff=False)) for config in configs]
    for name in (name for name in quant_scheme.PRESET_SCHEMES if "LUT" not in name):
        group = quant_scheme.preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json")
        records.append(W4A16 | {"config_groups": {name: group}})
    assert [field for record in records for field in unknown_fields(record)] == []


@pytest.mark.parametrize(
    ("form", "settings", "field"),
    [
        ("gptq", {"outlier_columns": 8}, "outlier_columns"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype=int16"),
        ("gptq", {"dynamic": {"-:x": {"shift": 2}}}, "dynamic.-:x.shift"),
        ("fp8-block", {"activation_shift": 0.5}, "activation_shift"),
        ("fp8-block", {"scale_axis": 0}, "scale_axis"),
        ("fp8-block", {"scale_fmt": "log2"}, "scale_fmt=log2"),
        ("w4a16", w4a16(actorder="blocks"), f"{WEIGHTS}.actorder=blocks"),
    ],
)
def test_an_unknown_key_or_value_is_named(llama, out, form, settings, field):
    packed.quantize(llama, form, **settings)
    assert subjects(check(llama).findings)["quantization-unknown"] == {field}
    assert planned(llama, out)["quantization-unknown"] == {field}
    assert refusal(llama, out, dequantize=True) == ("undecodable", {field})
    assert "dequantized" in planned(llama, out, dequantize=True, allow=["undecodable"])


@pytest.mark.parametrize("options", [{}, {"target": "hf"}, {"tp": 2, "engine_version": "0.35"}])
@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"rotation": "random"}, "rotation"),
        ({"spinquant_config": {"r4": True}}, "spinquant_config"),
        ({"meta": {"online_hadamard": True}}, "meta.online_hadamard"),
    ],
)
def test_a_transform_that_the_engine_ignores_is_refused(llama, out, settings, field, options):
    packed.quantize(llama, "gptq", **settings)
    assert refusal(llama, out, **options) == ("transform-ignored", {field})
    assert "transform-ignored" in planned(llama, out, allow=["transform-ignored"], **options)


def test_a_rotation_that_only_the_side_file_has(llama):
    assert not check(packed.quantize(llama, "gptq", rotation=None)).findings
    (llama / "quantize_config.json").write_text(json.dumps(GPTQ | {"rotation": "hadamard"}))
    assert subjects(check(llama).findings) == {"transform-ignored": {"rotation"}}


def test_rank_files_are_judged_too(llama, out):
    packed.quantize(llama, "gptq", rotation="hadamard")
    convert(llama, out, layout="ranks", engine_version="0.35", allow=["transform-ignored"])
    assert subjects(check(out).findings) == {"transform-ignored": {"rotation"}}


def test_a_model_that_mlx_saved_unquantized_is_ordinary(llama):
    edit_json(llama / "config.json", quantization={"group_size": 64, "bits": 4})
    assert not check(llama).findings


@pytest.mark.parametrize("dequantize", [False, True])
def test_an_unknown_key_that_is_false_is_a_note(llama, out, dequantize):
    packed.quantize(llama, "awq", use_outliers=False, outliers=None, do_fuse=False)
    found = planned(llama, out, dequantize=dequantize)
    assert found["quantization-setting-ignored"] == {"use_outliers"}
    assert check(llama).ok
