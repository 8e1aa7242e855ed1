"""The quantization methods that can be decoded, by the config's `quant_method`."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from normalize_ckpt.converters.quantized import (
    bitsandbytes,
    compressed_tensors,
    fp8,
    gpt_oss,
    gptq,
    modelopt,
)
from normalize_ckpt.converters.quantized.layers import Reader
from normalize_ckpt.model import Config


class QuantMethod(NamedTuple):
    """`reader` checks the settings, and gives the function that reads a layer under them.

    With `activations`, a checkpoint may hold scales for those. `covers_weights` is false for
    settings that quantize nothing else.
    """

    reader: Callable[[Config], Reader]
    activations: bool = False
    covers_weights: Callable[[Config], object] = bool


FP8 = QuantMethod(lambda _: fp8.read, activations=True)
COMPRESSED = QuantMethod(compressed_tensors.reader, True, compressed_tensors.weight_groups)
MODELOPT = QuantMethod(modelopt.reader, True, modelopt.algorithms)
METHODS = {
    **dict.fromkeys(gptq.FIELDS, QuantMethod(gptq.reader)),
    "bitsandbytes": QuantMethod(lambda _: bitsandbytes.read),
    **dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8"), FP8),
    "mxfp4": QuantMethod(lambda _: gpt_oss.read),
    "compressed-tensors": COMPRESSED,
    **dict.fromkeys(("modelopt", "modelopt_fp4"), MODELOPT),
}
# For a config that has lost its settings: the parts that give a method away.
SIGNS = {
    **dict.fromkeys((*bitsandbytes.STATES, "SCB"), "bitsandbytes"),
    **dict.fromkeys(("weight_scale", "weight_scale_inv"), "fp8"),
    "weight_blocks": "mxfp4",
}


def evident_method(parts: Collection[str]) -> str:
    return next((method for part, method in SIGNS.items() if part in parts), "not given")
