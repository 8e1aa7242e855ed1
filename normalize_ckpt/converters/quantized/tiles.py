"""Weights whose codes are row-major, with a scale for each tile: FP8, int8 and FP4."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from normalize_ckpt.converters.quantized.layers import Layer
from normalize_ckpt.dtypes import FLOATS, NUMBERS, DType
from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.packings import SCALES
from normalize_ckpt.mappings.schemes import ENDLESS as ENDLESS
from normalize_ckpt.mappings.schemes import ROW as ROW
from normalize_ckpt.tensors import Codec, Component, Computed, Tensor

WHOLE = (ENDLESS, ENDLESS)
MX, NV = (1, 32), (1, 16)
RUN = 16  # the kernels take one scale for this many values
Block = tuple[int, int]


class Tiles(NamedTuple):
    """A matrix of `shape`, cut into blocks. Those at the far edges may be partial."""

    shape: Shape
    block: Block
    scales: Tensor

    def codec(self, name: str, *constants: int) -> Codec:
        return Codec(name, (NUMBERS.index(self.scales.dtype), *self.block, *constants))

    def component(self, tensor: Tensor) -> Component:
        """For a tensor that has an element for each tile."""
        (height, width), columns = self.block, self.shape[1]
        return Component(tensor, 0 if height == ENDLESS else height * columns, -(-columns // width))

    def parts(self, codes: Tensor) -> tuple[Component, Component]:
        return Component(codes, self.shape[1], codes.shape[1]), self.component(self.scales)


def take_scales(layer: Layer, part: str) -> Tensor:
    """Scales of type uint8 are exponents."""
    scales = layer.take(part, SCALES)
    return replace(scales, dtype=DType.F8_E8M0) if scales.dtype is DType.U8 else scales


def tiles_of(layer: Layer, shape: Shape, scales: Tensor, blocks: Iterable[Block]) -> Tiles:
    """The one of `blocks` that fits. With partial blocks, shapes alone could not give it."""
    fitting = set()
    for height, width in blocks:
        down, across = -(-shape[0] // height), -(-shape[1] // width)
        flat = across == 1 and len(scales.shape) < 2 and scales.size == down
        if flat or scales.shape in ((down, across), (down, 1, across, 1)):
            fitting.add((height if down > 1 else ENDLESS, width if across > 1 else ENDLESS))
    if len(fitting) != 1:
        raise layer.refusal(
            f"its scales are {list(scales.shape)} and its weight is {list(shape)}, which fits "
            f"{'more than one block' if fitting else 'no block'} or group size in the config"
        )
    if (block := fitting.pop())[1] % RUN:
        raise layer.refusal(f"its blocks are {block[1]} wide, which is not a multiple of {RUN}")
    return Tiles(shape, block, scales)


def fp8(layer: Layer, codes: Tensor, scales: Tensor, blocks: Iterable[Block]) -> Computed:
    tiles = tiles_of(layer, codes.shape, scales, blocks)
    codec = tiles.codec("fp8", NUMBERS.index(codes.dtype))
    return layer.decoded(codes.shape, codec, *tiles.parts(codes))


def mxfp4(layer: Layer, part: str) -> Computed:
    return _fp4(layer, part, take_scales(layer, "weight_scale"), MX, "fp4")


def nvfp4(layer: Layer, part: str, second_scale: str, formula: str) -> Computed:
    """Tools disagree on whether the second scale multiplies or divides."""
    second = layer.require(layer.take(second_scale, [DType.F32]), second_scale, (1,), ())
    scales = layer.take("weight_scale", (DType.F8_E4M3, *FLOATS))
    return _fp4(layer, part, scales, NV, formula, Component(second))


def _fp4(
    layer: Layer, part: str, scales: Tensor, block: Block, formula: str, *rest: Component
) -> Computed:
    codes = layer.take(part, [DType.U8], 2)
    tiles = tiles_of(layer, (codes.shape[0], codes.shape[1] * 2), scales, [block])
    return layer.decoded(tiles.shape, tiles.codec(formula), *tiles.parts(codes), *rest)
