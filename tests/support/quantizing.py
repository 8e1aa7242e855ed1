"""compressed-tensors and llm-compressor as judges of --quantize."""

import torch

from tests.support.models import read_json, tensors_in

PRESETS = {
    "fp8": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "w8a8": "W8A8",
    "w8a16": "W8A16",
    "w4a16": "W4A16",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}
KEY = "quantization_config"
