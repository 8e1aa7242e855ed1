"""NVIDIA ModelOpt's exports: NVFP4 and FP8, which one checkpoint may mix."""

from functools import partial

from normalize_ckpt.converters.quantized import tiles
from normalize_ckpt.converters.quantized.layers import Layer, Reader, UnsupportedError
from normalize_ckpt.mappings.packings import FP8
from normalize_ckpt.model import Config
from normalize_ckpt.tensors import Tensor

# Each algorithm, and the blocks that its FP8 scales serve.
ALGORITHMS: dict[str, list[tiles.Block]] = {
    "FP8": [tiles.WHOLE],
    "FP8_PER_CHANNEL_PER_TOKEN": [tiles.ROW],
    "FP8_PB_WO": [(128, 128)],
    "MXFP8": [tiles.MX],
    "NVFP4": [],
    "W4A16_NVFP4": [],
}


def algorithms(settings: Config) -> set[str]:
    """A mixed checkpoint lists its modules under an engine's names, so tensors tell them apart."""
    listed = settings.get("quantized_layers")
    entries = listed.values() if isinstance(listed, dict) and listed else [settings]
    names = (entry.get("quant_algo") for entry in entries if isinstance(entry, dict))
    return {str(name).upper() for name in names if name}


def reader(settings: Config) -> Reader:
    used = algorithms(settings)
    if unknown := sorted(used - ALGORITHMS.keys()):
        raise UnsupportedError(f"ModelOpt's algorithm {unknown[0]} is not supported")
    return partial(_read, blocks=[block for name in used for block in ALGORITHMS[name]])


def _read(layer: Layer, blocks: list[tiles.Block]) -> Tensor:
    if "weight_scale_2" in layer.parts:
        return tiles.nvfp4(layer, "weight", "weight_scale_2", "fp4_multiplied")
    codes = layer.take("weight", FP8, 2)
    return tiles.fp8(layer, codes, tiles.take_scales(layer, "weight_scale"), blocks)
