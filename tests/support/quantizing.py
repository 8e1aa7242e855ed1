"""compressed-tensors and llm-compressor as judges of --quantize."""

import torch

from benchmarks.quantize import PRESETS as PRESETS
from tests.support import packed
from tests.support.models import read_json, tensors_in
from tests.support.vlms import MROPE

# Relative, in L2, on Gaussian weights.
ERRORS = {"fp8": 0.026, "fp8-block": 0.026, "w8a8": 0.007, "w8a16": 0.0065}
ERRORS |= {"w4a16": 0.11, "mxfp4": 0.112, "nvfp4": 0.095}
KEY = "quantization_config"
DELTA_NET = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
EXPERTS = {"moe_intermediate_size": 256}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 256}
ROPE = {
    "rope_parameters": MROPE | {"mrope_section": [8, 12, 12]},
    "tower": {"out_hidden_size": 256},
}
PARTIAL_ROPE = {
    "rope_parameters": MROPE | {"mrope_section": [4, 2, 2], "partial_rotary_factor": 0.25}
}
MAMBA = {"mamba_head_dim": 64, "ssm_state_size": 64}
GEMMA = {"global_head_dim": 128}
WIDER = {
    "qwen3-next": DELTA_NET | SHARED,
    "qwen3.5-text": DELTA_NET,
    "qwen3.5-moe-text": DELTA_NET | SHARED,
    "qwen3_5": DELTA_NET | ROPE | PARTIAL_ROPE,
    "qwen3_5_moe": DELTA_NET | SHARED | ROPE | PARTIAL_ROPE,
    "qwen3_vl": ROPE,
    "qwen3_vl_moe": ROPE | EXPERTS,
    "nemotron-h": MAMBA,
    "nemotron-3": MAMBA | EXPERTS | {"moe_shared_expert_intermediate_size": 256},
    "granite-4": {"shared_intermediate_size": 256},
    "granite-4-dense": {"shared_intermediate_size": 256},
    "glm-4.5": EXPERTS,
    "glm-4.7-flash": packed.LATENT,
    "glm-5": packed.LATENT | {"kv_lora_rank": 512},
    "deepseek-v3.2": packed.LATENT | {"kv_lora_rank": 512},
    "deepseek-v4": {"head_dim": 512, "q_lora_rank": 128, "o_lora_rank": 128},
    "kimi_k25": packed.LATENT,
    "llama4-text": {"intermediate_size_mlp": 256},
    "llama4": {"intermediate_size_mlp": 256},
    "gemma4-text": GEMMA | EXPERTS,
    "gemma4": GEMMA | EXPERTS,
    "gemma4-edge": GEMMA | {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 320},
}


def save_wide(folder, kind, **changes):
    """Half of each axis is whole groups and blocks."""
    return packed.save_plain(folder, kind, **WIDER.get(kind, {}) | changes)


def decompressed(folder):
    """Each quantized weight, as compressed-tensors decodes it under the folder's own config."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig.model_validate(read_json(folder / "config.json")[KEY])
    [scheme], tensors = config.config_groups.values(), tensors_in(folder)
    compressor, weights = BaseCompressor.get_value_from_registry(config.format), {}
    for module in (
        name.removesuffix("weight_scale") for name in tensors if name.endswith("t_scale")
    ):
        parts = {n.removeprefix(module): t for n, t in tensors.items() if n.startswith(module)}
        if parts["weight_scale"].dtype.itemsize == 2:  # or it would round the product
            parts["weight_scale"] = parts["weight_scale"].float()
        weights[f"{module}weight"] = compressor.decompress(parts, scheme)["weight"].float()
    return weights


def levels(tensors, name, scheme):
    """A weight's codes, as integers that count the steps of their grid."""
    from compressed_tensors.compressors import unpack_from_int32

    codes = tensors.get(f"{name}_packed", tensors.get(name))
    if codes.dtype == torch.int32:
        return unpack_from_int32(codes, int(scheme[1]), tensors[f"{name}_shape"].tolist()).int()
    if codes.dtype == torch.int8:
        return codes.int()
    sign, codes = 8 if "fp4" in scheme else 128, codes.view(torch.uint8).int()
    codes = torch.stack([codes & 15, codes >> 4], -1) if sign == 8 else codes
    return torch.where(codes < sign, codes, sign - codes)
