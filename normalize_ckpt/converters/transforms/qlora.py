"""Rounds a 16-bit base to NF4 and back, which gives the weights that QLoRA trained against."""

import re
from array import array
from itertools import pairwise

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError, UsageError
from normalize_ckpt.findings import count
from normalize_ckpt.mappings.names import is_conv1d
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import (
    Codec,
    Component,
    Computed,
    Encoded,
    Encoding,
    Packed,
    Scaling,
    Tensor,
    cast,
    constant,
    recipes,
    reshaped,
    transposed,
)

BLOCK = 64
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)  # fmt: skip
TABLES = [
    Component(constant(DType.F32, (len(table),), array("f", table).tobytes()))
    for table in (LEVELS, [(low + high) / 2 for low, high in pairwise(LEVELS)])
]
# The matrices that are no nn.Linear in transformers 5, or that it spares as the model's head.
SPARED = re.compile(
    r"(.*\.)?(\w*embed(ding)?s?|embed_\w+|w[tp]e|shared|relative_attention_bias|gate|router"
    r"|lm_head|output_layer|score|classifier|experts\.\d+\.\w+)\.weight"
)


def round_through_nf4(model: Model, has_adapter: bool) -> None:
    if not has_adapter:
        raise UsageError("--qlora needs an adapter", "give one as the source, or to --lora")
    if model.packed or any(any(recipes(weight)) for weight in model.weights.values()):
        message = f"--qlora needs a 16-bit base, and {model.path} is quantized"
        raise InputError(message, "leave out --qlora, and pass --dequantize", "quantize-unfit")
    names = [
        name
        for name, w in model.weights.items()
        if name.endswith(".weight") and not SPARED.fullmatch(name)
        if len(w.shape) == 2 and w.dtype in FLOATS and not w.size % BLOCK
    ]
    for name in names:
        weight, turn = model.weights[name], is_conv1d(model, name.removesuffix(".weight"))
        own = _rounded(name, transposed(weight) if turn else weight)
        model.weights[name] = transposed(own) if turn else own
    message = f"quantized {count(len(names), 'weight')} of the base to NF4 and back, as in QLoRA"
    model.log.note("base-rounded", message, names)


def _rounded(name: str, weight: Tensor) -> Tensor:
    values, blocks = cast(weight, DType.F32), weight.size // BLOCK
    same = Codec("plain", (FLOATS.index(DType.F32),))
    rows = reshaped(values, (blocks, BLOCK))
    encoding = Encoding(name, (rows,), same, BLOCK, scaling=Scaling(same, DType.F32, (1, BLOCK)))
    largest = Component(Encoded(DType.F32, (blocks, 1), encoding, "scales"), BLOCK, 1)
    packed = Packed(Codec("through_nf4"), (Component(values, 1, 1), largest, *TABLES))
    return Computed(weight.dtype, weight.shape, packed)
