"""Checkpoints that compressed-tensors made, against its own decompression."""

import shutil

import pytest
import torch

from tests.support.models import edit_json, edit_tensors, read_json
from tests.support.quantizers import assert_decodes, save_compressed

DOWN = "model.layers.0.mlp.down_proj"


def weights(bits, strategy, **more):
    return {"weights": {"num_bits": bits, "strategy": strategy} | more}


def naive(*arguments, **more):
    return weights(*arguments, **more) | {"format": "naive-quantized"}


GROUPS = {"strategy": "group", "group_size": 32}
ASYMMETRIC = weights(4, **GROUPS, symmetric=False)
# The MLP's width comes first. 171 leaves rows, words and blocks partly filled.
CASES = {
    "pack W4A16": (256, "W4A16"),
    "pack W4A16 asymmetric": (256, "W4A16_ASYM"),
    "pack 8 bits by channel": (171, weights(8, "channel", symmetric=False)),
    "pack 1 bit by group": (192, weights(1, **GROUPS)),
    "pack 2 bits by tensor": (171, weights(2, "tensor", symmetric=False)),
    "pack 3 bits by channel": (171, weights(3, "channel", symmetric=False)),
    "pack 7 bits by group": (192, weights(7, **GROUPS, symmetric=False)),
    "int W8A8": (171, "W8A8"),
    "naive int4 asymmetric": (192, naive(4, **GROUPS, symmetric=False)),
    "naive int8 by block": (171, naive(8, "block", block_structure=[48, 80], symmetric=False)),
    "float by tensor, static": (171, "FP8"),
    "float by channel": (171, "FP8_DYNAMIC"),
    "float by block": (171, "FP8_BLOCK"),
    "MXFP8": (192, "MXFP8A16"),
    "MXFP4": (192, "MXFP4"),
    "NVFP4": (176, "NVFP4"),
    "mixed": (
        192,
        "FP8_DYNAMIC",
        ASYMMETRIC | {"targets": ["re:.*up_proj"]},
        weights(8, "group", group_size=64) | {"targets": [DOWN]},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_the_library(tmp_path, out, case):
    """It decodes the FP4 and MX formats only to bfloat16."""
    width, *schemes = CASES[case]
    dtype = "bfloat16" if case[:2] in ("MX", "NV") or "W4A16" in case else "float32"
    source = tmp_path / "in"
    expected = save_compressed(
        source, *schemes, dtype=getattr(torch, dtype), intermediate_size=width
    )
    assert_decodes(source, out, expected, dtype)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compressed")
    return folder, save_compressed(folder, ASYMMETRIC)


@pytest.fixture
def source(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "in")


def edit_settings(folder, scheme=None, **changes):
    settings = read_json(folder / "config.json")["quantization_config"] | changes
    settings["config_groups"]["group_0"]["weights"] |= scheme or {}
    edit_json(folder / "config.json", quantization_config=settings)


def test_activation_order(saved, source, out):
    """The library no longer writes it. Moving a layer's columns must move those of its weight."""
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    expected = {}

    def shuffle(tensors):
        for name, weight in saved[1].items():
            order = torch.randperm(weight.shape[1])
            codes = unpack_from_int32(tensors[f"{name}_packed"], 4, weight.shape)
            tensors[f"{name}_packed"] = pack_to_int32(codes[:, order], 4)
            tensors[f"{name}_g_idx"], expected[name] = (order // 32).int(), weight[:, order]

    edit_tensors(source / "model.safetensors", shuffle)
    edit_settings(source, {"actorder": "group"})
    assert_decodes(source, out, expected)


def test_the_forms_of_early_versions(saved, source, out):
    """Zero points that are not packed, a g_idx that was never set, and another config key."""
    from compressed_tensors.compressors import unpack_from_int32

    def age(tensors):
        zeros, shape = tensors[f"{DOWN}.weight_zero_point"], tensors[f"{DOWN}.weight_scale"].shape
        tensors[f"{DOWN}.weight_zero_point"] = unpack_from_int32(zeros, 4, shape, 0).contiguous()
        tensors[f"{DOWN}.weight_g_idx"] = torch.full([192], -1, dtype=torch.int32)

    edit_tensors(source / "model.safetensors", age)
    edit_settings(source, sparsity_config={"format": "dense", "global_sparsity": 0.1})
    settings = read_json(source / "config.json")["quantization_config"]
    edit_json(source / "config.json", quantization_config=..., compression_config=settings)
    assert_decodes(source, out, saved[1])


@pytest.mark.parametrize(
    ("scheme", "settings", "words"),
    [
        ({}, {"transform_config": {"config_groups": {"u": {}}}}, ["transform_config"]),
        ({}, {"sparsity_config": {"format": "sparse-24-bitmask"}}, ["sparsity_config"]),
        ({}, {"format": "marlin-24"}, ["marlin-24"]),
        ({"type": "codebook"}, {}, ["codebook"]),
        ({"dither": 3}, {}, ["dither"]),
        ({"num_bits": [4]}, {}, ["[4]-bit"]),
        ({"group_size": "many"}, {}, ["strategy"]),
        ({"num_bits": 8}, {}, ["_proj", "weight_packed"]),
        ({"group_size": 64}, {}, ["_proj", "no block"]),
        ({"symmetric": True}, {}, ["_proj", "weight_zero_point"]),
        ({"actorder": "group"}, {}, ["_proj", "no weight_g_idx"]),
    ],
)
def test_settings_that_are_unknown_or_untrue_are_refused(source, refused, scheme, settings, words):
    edit_settings(source, scheme, **settings)
    refused(source, *words, dequantize=True)


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("weight_zero_point", None, "no weight_zero_point"),
        ("weight_zero_point", torch.zeros(15, 6, dtype=torch.int32), "[15, 6]"),
        ("weight_shape", torch.tensor([128, -192]), "weight_packed"),
        ("weight_g_idx", torch.full([192], 6, dtype=torch.int32), "weight_g_idx"),
        ("weight_packed", torch.ones(128, 192), "uncompressed"),
    ],
)
def test_a_damaged_layer_is_refused(source, refused, part, value, words):
    def damage(tensors):
        return {n: t for n, t in (tensors | {f"{DOWN}.{part}": value}).items() if t is not None}

    edit_tensors(source / "model.safetensors", damage)
    refused(source, "model.safetensors", DOWN, words, dequantize=True)
