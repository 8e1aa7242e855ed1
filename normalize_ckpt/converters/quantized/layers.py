"""Finds the quantized weights, each with the tensors that make it up."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from pathlib import Path
from sys import intern
from typing import TypeVar

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.flat import Flat
from normalize_ckpt.formats.stored import read_bytes
from normalize_ckpt.layout import Shape
from normalize_ckpt.model import Config, Model
from normalize_ckpt.tensors import (
    Codec,
    Component,
    Computed,
    Packed,
    Stored,
    Supplied,
    Tensor,
    reshaped,
)

FUSED_PART = re.compile(r"(\w+?_proj)(_\w+)?")  # fused experts are parameters, not modules
MARKER = re.compile(r"qweight|SCB|weight_(packed|blocks|scale.*)|weight\.quant_state\..*")
PLAIN = (*FLOATS, DType.I64, DType.BOOL)
# Other refusals send users to the flag, so this must not send them back.
UNDECODABLE = (
    "--dequantize does not support this checkpoint: convert the unquantized original, "
    "or dequantize it with the tool that quantized it"
)

Names = dict[str, str]  # a layer's parts, and the full name of each one's tensor


class UndecodableError(InputError):
    """No decoder follows this quantization. Its tensors can still be used as they are stored."""


class UnsupportedError(Exception):
    """Settings that no reader follows. Whoever catches it names the checkpoint."""


def find_layers(model: Model, declared: bool) -> dict[str, Names]:
    """By the name of the decoded weight. A bias is no part of it.

    The parts of a fused parameter get a module's names: `down_proj_scale` is its `weight_scale`.
    """
    layers: defaultdict[str, Names] = defaultdict(dict)
    quantized, is_marker, fused = {}, cache(MARKER.fullmatch), cache(FUSED_PART.fullmatch)
    for name, tensor in model.weights.items():
        module, dot, part = name.rpartition(".")
        if not dot or not part:
            continue
        if match := fused(part):
            weight, part = f"{module}.{match[1]}", f"weight{match[2] or ''}"
        elif ".weight." in name:
            module, _, within = name.partition(".weight.")
            weight, part = f"{module}.weight", f"weight.{within}"
        else:
            weight, part = f"{module}.weight", intern(part)
        if part not in ("bias", "weight_bias"):
            (own := layers[weight])[part] = name
            if is_marker(part) or (declared and tensor.dtype not in PLAIN):
                quantized[weight] = own
    return quantized


AnyTensor = TypeVar("AnyTensor", bound=Tensor)


@dataclass
class Layer:
    """One quantized weight. A reader takes the `parts` that it understands."""

    path: Path
    name: str
    parts: dict[str, Tensor]
    settings: Config
    dtype: DType  # to decode to

    @staticmethod
    def of(model: Model, weight: str, names: Names, settings: Config) -> "Layer":
        parts = {part: model.weights[name] for part, name in names.items()}
        paths = (t.path for t in parts.values() if isinstance(t, Stored) and t.extents)
        path, dtype = next(paths, model.path), model.declared_dtype or DType.BF16
        return Layer(path, weight.removesuffix(".weight"), parts, settings, dtype)

    def take(self, part: str, dtypes: Collection[DType], *axes: int) -> Tensor:
        """`axes` are the numbers of axes that it may have, if that matters."""
        if not (tensor := self.parts.pop(part, None)):
            raise self.refusal(f"it has no {part}")
        fits = tensor.dtype in dtypes and (not axes or len(tensor.shape) in axes)
        if not fits or not tensor.size:
            raise self.refusal(f"its {part} is {tensor.dtype.label}{list(tensor.shape)}")
        return tensor

    def stored(self, part: str, dtypes: Collection[DType]) -> Stored:
        """Take a part whose bytes planning reads, or takes as another type."""
        if not isinstance(tensor := self.take(part, dtypes), Stored):
            raise self.refusal(f"its {part} is not a contiguous tensor in one file")
        return tensor

    def read(
        self, part: str, dtypes: Collection[DType]
    ) -> tuple[Tensor, Callable[[], bytes | bytearray]]:
        """Take a part that is stored or a constant, with a function that gives its bytes."""
        if isinstance(made := self.parts.get(part), Supplied) and not made.inputs:
            return self.take(part, dtypes), made.make
        stored = self.stored(part, dtypes)
        return stored, partial(read_bytes, stored)

    def require(self, tensor: AnyTensor, part: str, *shapes: Shape) -> AnyTensor:
        if tensor.shape not in shapes:
            raise self.refusal(f"its {part} is {list(tensor.shape)}, not {list(shapes[0])}")
        return tensor

    def first_of(self, *parts: str) -> str:
        """The name that it has for a part that goes by several."""
        return next((part for part in parts if part in self.parts), parts[0])

    def decoded(self, shape: Shape, codec: Codec, *components: Component) -> Computed:
        return Computed(self.dtype, shape, Packed(codec, components))

    def refusal(self, why: str) -> InputError:
        message = f"{self.path}: {self.name} cannot be dequantized: {why}"
        return UndecodableError(message, UNDECODABLE, "undecodable", [self.name])


Reader = Callable[[Layer], Tensor]


def expert(stack: Tensor, index: int, shape: Shape) -> Tensor:
    """One slice of the first axis, as `shape`. It is read straight from the file, line by line."""
    if not isinstance(stack, Stored):
        return reshaped(stack, shape, index * prod(shape))
    flat = Flat(stack.path, [stack])
    return flat.tensor(shape, flat.between(index * prod(shape), prod(shape)))
