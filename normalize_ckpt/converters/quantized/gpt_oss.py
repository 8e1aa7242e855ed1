"""MXFP4 as gpt-oss stores its fused experts."""

from normalize_ckpt.converters.quantized.layers import Layer, expert
from normalize_ckpt.dtypes import DType
from normalize_ckpt.tensors import Codec, Component, Tensor, joined


def read(layer: Layer) -> Tensor:
    """The blocks are [experts, out, in / 32, 16], and the plain weight is [experts, in, out]."""
    blocks = layer.take("weight_blocks", [DType.U8], 4)
    scales = layer.take("weight_scales", (DType.U8, DType.F8_E8M0), 3)
    experts, outputs, groups = scales.shape
    layer.require(blocks, "weight_blocks", (*scales.shape, 16))
    shape = (groups * 32, outputs)

    def decoded(e: int) -> Tensor:
        return layer.decoded(
            shape,
            Codec("fp4_transposed"),
            Component(expert(blocks, e, (outputs, groups * 16)), 2 * outputs, 1, by_column=True),
            Component(expert(scales, e, (outputs, groups)), 32 * outputs, 1, by_column=True),
        )

    return joined([decoded(e) for e in range(experts)], (experts, *shape))
