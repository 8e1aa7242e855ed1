"""The quantization schemes that run only on some GPUs, held against the engine."""

import pytest

from normalize_ckpt import check, convert
from normalize_ckpt.converters.hf.reader import read_hf
from normalize_ckpt.engines.vllm import probe_client
from normalize_ckpt.mappings.gpus import ARCHS
from normalize_ckpt.mappings.release import parse_version
from normalize_ckpt.mappings.vllm.kernels import missing_kernel
from normalize_ckpt.parallel import Parallel
from tests.support import judge, packed
from tests.support.judge import NEWEST, SLOW, python_of
from tests.support.models import codes

QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_dynamic": False}
FLOAT8 = packed.TOKEN | {"type": "float", "num_bits": 8}
MIXED = {"quantized_layers": {"model.layers.0.mlp.down_proj": {"quant_algo": "FP8"}}}
SCHEMES = {
    "w4a8": packed.compressed("pack", "int", 4, "group", FLOAT8, group_size=128),
    "w8a8-fp8": packed.FORMS["ct-fp8-channel"][1],
    "quark": {
        "quant_method": "quark",
        "global_quant_config": {"weight": QUARK_FP8, "input_tensors": QUARK_FP8},
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
        "exclude": ["lm_head"],
        "layer_quant_config": {},
        "layer_type_quant_config": {},
    },
    "mxfp4": {"quant_method": "mxfp4"},
    **{
        algorithm: {"quant_method": "modelopt", "quant_algo": algorithm} | more
        for algorithm, more in {
            "FP8": {},
            "FP8_PER_CHANNEL_PER_TOKEN": {},
            "FP8_PB_WO": {},
            "NVFP4": {"group_size": 16},
            "MIXED_PRECISION": MIXED,
        }.items()
    },
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return packed.save_plain(tmp_path_factory.mktemp("plain") / "llama", "llama")


@SLOW
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_engine_refuses_the_gpus_that_the_table_does(release, plain, scheme):
    """The engine gets no weights, so on a GPU that it accepts it fails later, in other words."""
    settings, series = SCHEMES[scheme], parse_version(release)[:2]
    model, install = read_hf(plain, "source", None), probe_client.find_install(python_of(release))
    model.config["quantization_config"] = settings
    for gpu in ARCHS:
        why = probe_client.ask(
            install, probe_client.Question(model, {}, "auto", Parallel(), gpu)
        ).why
        refused = "for the current GPU" in why or "compatible scheme was found" in why
        assert refused == bool(missing_kernel(settings, series, gpu)), (gpu, why)


def test_the_wheel_has_cutlass_int8_kernels_only_before_blackwell(vllm):
    [library] = judge.PYTHON.parents[1].glob("lib/*/site-packages/vllm/_C_stable_libtorch*.so")
    binary, settings = library.read_bytes(), packed.FORMS["w8a8"][1]
    for gpu in ("sm90", "sm100", "sm120"):
        assert f"cutlass_scaled_mm_{gpu}_fp8".encode() in binary
        compiled = f"cutlass_scaled_mm_{gpu}_int8".encode() in binary
        assert compiled == (not missing_kernel(settings, parse_version(NEWEST)[:2], gpu))


def test_a_missing_kernel_fails_check_and_is_a_warning_of_convert(tmp_path, out):
    source = packed.quantize(packed.save_plain(tmp_path / "in", "llama"), "w8a8")
    report = convert(source, out, tp=2, engine_version=NEWEST, gpu_arch="b300")
    assert (report.layout, "gpu-unsupported" in codes(report)) == ("ranks", True)
    for folder in (source, out):
        for gpu, expected in ((None, []), ("l4", []), ("rtx5090", ["gpu-unsupported"])):
            assert [found.code for found in check(folder, gpu_arch=gpu).findings] == expected
    report = convert(source, tmp_path / "plain", dequantize=True, gpu_arch="b300")
    assert "gpu-unsupported" not in codes(report)


@pytest.mark.parametrize("groups", [[], {"a": 1}, {"a": {"weights": 1, "input_activations": {}}}])
def test_malformed_settings_are_left_to_other_rules(groups):
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert missing_kernel(settings | {"global_quant_config": groups}, (0, 35), "sm120") is None
