"""FP8 as DeepSeek, transformers, AutoFP8 and FBGEMM store it."""

from normalize_ckpt.converters.quantized import tiles
from normalize_ckpt.converters.quantized.layers import Layer, expert
from normalize_ckpt.mappings.packings import FP8, block_of
from normalize_ckpt.tensors import Tensor, joined


def read(layer: Layer) -> Tensor:
    """Every name of the scales is a factor, `weight_scale_inv` too."""
    declared = block_of(layer.settings.get("weight_block_size"))
    blocks = [block for block in (declared, tiles.WHOLE, tiles.ROW) if block]
    codes = layer.take("weight", FP8, 2, 3)
    if len(codes.shape) == 2:
        part = layer.first_of("weight_scale", "weight_scale_inv", "scale")
        return tiles.fp8(layer, codes, tiles.take_scales(layer, part), blocks)
    # Not `weight_scale`: FBGEMM lays the scales of fused experts along the other axis.
    scales = tiles.take_scales(layer, "weight_scale_inv")
    layer.require(scales, "weight_scale_inv", (codes.shape[0], *scales.shape[1:]))
    pairs = ([expert(t, e, t.shape[1:]) for t in (codes, scales)] for e in range(codes.shape[0]))
    return joined([tiles.fp8(layer, c, s, blocks) for c, s in pairs], codes.shape)
