"""Quantizes a model's projections without data, in the format of compressed-tensors."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from normalize_ckpt.converters.quantized import compressed_tensors
from normalize_ckpt.converters.quantized.layers import Layer
from normalize_ckpt.converters.quantized.tiles import RUN
from normalize_ckpt.dtypes import MODEL_DTYPES, NUMBERS, DType
from normalize_ckpt.findings import count, some
from normalize_ckpt.mappings.families import architecture_of, embedding_and_head
from normalize_ckpt.mappings.packings import KEY
from normalize_ckpt.mappings.projections import Projection, is_tower, projections_of
from normalize_ckpt.mappings.schemes import ENDLESS, Scheme
from normalize_ckpt.model import Model
from normalize_ckpt.sizes import show_size
from normalize_ckpt.tensors import (
    Codec,
    Encoded,
    Encoding,
    Scaling,
    Tensor,
    cast,
    constant,
    recipes,
)

EXPERTS = re.compile(r".*?\b(\d+)((\.\w+)*?\.experts)\.")
# As what the encoder reads scales: bytes are exponents, and NVFP4's come with the global scale in.
DIVISORS = {DType.U8: DType.F8_E8M0, DType.F8_E4M3: DType.F32}
# vLLM has its own name for Granite's Mamba blocks, and Gemma 4 may use its keys as values too.
ALSO_KNOWN_AS = (".mamba.", ".mixer."), (".k_proj", ".v_proj")
NUMBER = re.compile(r"\b\d+\b")


class Choice(NamedTuple):
    """What a scheme would make of a model. The `unfit` have shapes that its blocks do not fit."""

    scheme: Scheme
    chosen: list[Projection]
    unfit: list[str]
    spared: list[str]


def choose(model: Model, scheme: Scheme, is_spared: Callable[[str], bool]) -> Choice:
    """With the largest group that fits as many weights as any does."""
    projections = projections_of(model)
    units = {each.unit for each in projections if is_spared(each.name)}
    spared = [*filter(is_spared, model.weights), *(p.name for p in projections if p.unit in units)]
    wanted = [each for each in projections if each.unit not in units]
    last = {each.fused: each for each in wanted}

    def fits(each: Projection, height: int, width: int) -> bool:
        """Only the last part of a fused matrix may end in a partial block, and no expert."""
        inputs, short = model.weights[each.name].shape[1], each.unit == each.fused
        whole = () if short and last[each.fused] is each and not each.outputs[1:] else each.outputs
        return not inputs % (RUN if width == ENDLESS else width) and not any(
            n % height for n in whole
        )

    def choice(variant: Scheme) -> Choice:
        unfit = {each.unit for each in wanted if not fits(each, *variant.block)}
        chosen = [each for each in wanted if each.unit not in unfit]
        return Choice(variant, chosen, [p.name for p in wanted if p.unit in unfit], spared)

    return max(map(choice, scheme.variants()), key=lambda own: len(own.chosen))


def quantize(model: Model, name: str, choice: Choice, dtype: DType) -> None:
    """Afterwards it is as a quantized checkpoint is when it has been read."""
    scheme, before, weights = choice.scheme, _size(model), dict[str, Tensor]()
    fused = defaultdict[str, list[tuple[str, Tensor]]](list)
    for each in choice.chosen:
        fused[each.fused].append((each.name, exact(model.weights[each.name])))
    for group in map(tuple, fused.values()):
        for own, values in group:
            del model.weights[own]
            parts = encoded(own, values, scheme, dtype, group).items()
            weights |= {own.removesuffix("weight") + part: tensor for part, tensor in parts}
    model.config[KEY] = scheme.settings(_ignored(model))
    _log_left(model, name, choice)
    model.weights |= weights
    model.packed = set(weights)
    model.declare_dtype(dtype)
    groups = f" in groups of {scheme.block[1]}" * (len(scheme.variants()) > 1)
    message = f"quantized {count(len(choice.chosen), 'weight')} to {name}{groups}"
    sizes = f"which takes the model from {before} to {_size(model, dtype)}"
    model.log.note("quantized", f"{message}, {sizes}", (each.name for each in choice.chosen))


def exact(weight: Tensor) -> Tensor:
    """What is decoded or merged is not rounded to 16 bits on its way."""
    plain = weight.dtype in MODEL_DTYPES.values() and not any(recipes(weight))
    return weight if plain else cast(weight, DType.F32)


def encoded(
    name: str, values: Tensor, scheme: Scheme, dtype: DType, fused: tuple[tuple[str, Tensor], ...]
) -> dict[str, Tensor]:
    """The tensors that stand for a weight, by the ends of their names."""
    (rows, columns), (height, width), bits = values.shape, scheme.block, scheme.grid.bits
    stored, shared = scheme.scale_dtype or dtype, scheme.has_global_scale
    kind = NUMBERS.index(DIVISORS.get(stored, stored))
    scale = Codec(scheme.scale, (kind, int(2 * scheme.top)))
    constants = (kind, height, width, NUMBERS.index(values.dtype), *scheme.grid.constants)
    encoding = Encoding(
        name,
        (values,),
        Codec("nearest", constants),
        height * columns,
        Codec("pack_nibbles", (bits,)) if bits < 8 else None,
        Scaling(scale, stored, scheme.block, fused if shared else ()),
    )
    codes = Encoded(scheme.codes, (rows, columns * bits // 8 // scheme.codes.size), encoding)
    parts: dict[str, Tensor] = {"weight_packed" if scheme.is_packed else "weight": codes}
    blocks = -(-rows // height), -(-columns // width)
    parts["weight_scale"] = Encoded(stored, blocks, encoding, "scales")
    if shared:
        parts["weight_global_scale"] = Encoded(DType.F32, (1,), encoding, "global scale")
    if scheme.codes is DType.I32:
        parts["weight_shape"] = constant(DType.I64, (2,), struct.pack("<2q", rows, columns))
    return parts


def rounded(model: Model, scheme: Scheme, dtype: DType, weight: Tensor) -> Tensor:
    """The values that a weight has once it is quantized, in float32."""
    values, settings = exact(weight), scheme.settings([])
    name = f"a sample of {model.path}"
    parts = encoded(name, values, scheme, dtype, ((name, values),))
    return compressed_tensors.reader(settings)(Layer(model.path, name, parts, settings, DType.F32))


def _matrices(model: Model) -> list[str]:
    """The modules that are left, but for the embedding."""
    embedding = embedding_and_head(model)[0]
    names = (n for n, w in model.weights.items() if len(w.shape) == 2 and n != embedding)
    return [name.removesuffix(".weight") for name in names if name.endswith(".weight")]


def _stacks(model: Model) -> list[str]:
    """Of experts. A convolution's kernel has three axes too, and the last of them is short."""
    found = (n for n, w in model.weights.items() if len(w.shape) == 3 and min(w.shape[1:]) >= RUN)
    return [name.removesuffix(".weight") for name in found if not is_tower(name)]


def _ignored(model: Model) -> list[str]:
    """Loaders have their own names for the parts of towers and experts, so those get patterns."""
    architecture = architecture_of(model)
    visual = {row.name for row in architecture.rows() if row.visual} if architecture else set()
    towers = {name for name in model.weights if name in visual or is_tower(name)}
    words = {word for name in model.weights.keys() - towers for word in name.split(".")}
    roots = {next((w for w in name.split(".") if w not in words), "") for name in towers}
    roots = {root for root in roots if root.isidentifier()}
    layers, names, stacks = defaultdict[str, set[int]](set), {"lm_head"}, _stacks(model)
    siblings = (
        f"{stack.rpartition('.')[0]}.experts.0" for stack in stacks if "experts" not in stack
    )
    for module in (*_matrices(model), *stacks, *siblings):
        if match := EXPERTS.match(module):
            layers[match[2]].add(int(match[1]))
        elif roots.isdisjoint(module.split(".")):
            names |= {module, *(module.replace(*pair) for pair in ALSO_KNOWN_AS)}
    patterns = [rf"(.*\.)?{root}(\.|$)" for root in sorted(roots)]
    for block, numbers in layers.items():
        patterns.append(rf".*\.({'|'.join(map(str, sorted(numbers)))}){re.escape(block)}(\.|$)")
    return [*sorted(names), *(f"re:{pattern}" for pattern in patterns)]


def _log_left(model: Model, name: str, choice: Choice) -> None:
    def left(names: list[str], why: str = "") -> None:
        if names and why:
            model.log.warn("left-unquantized", f"left {_kinds(names)} unquantized: {why}", names)
        elif names:
            model.log.note("precision-kept", f"left {_kinds(names)} unquantized", names)

    unfit = dict.fromkeys(weight.removesuffix(".weight") for weight in choice.unfit)
    spared = {weight.removesuffix(".weight") for weight in choice.spared}
    spared |= {f"{embedding_and_head(model)[1]}".removesuffix(".weight")}
    modules, stacks = [m for m in _matrices(model) if m not in unfit], _stacks(model)
    known = bool(architecture_of(model))
    left([*(m for m in modules if known or m in spared), *(s for s in stacks if s in spared)])
    left(list(unfit), f"the blocks of {name} do not fit them, or what is fused with them")
    left([s for s in stacks if s not in spared], "no quantized form of these experts is known")
    why = f"this tool does not know {model.architecture}, and takes only the usual projections"
    left([m for m in modules if not known and m not in spared], why)


def _kinds(names: Iterable[str]) -> str:
    """One name for all the layers and experts."""
    return some(dict.fromkeys(NUMBER.sub("*", name.removesuffix(".weight")) for name in names), 5)


def _size(model: Model, dtype: DType | None = None) -> str:
    """With a `dtype`, as it is when the plain weights have been cast to that."""
    return show_size(
        sum(
            weight.size * dtype.size if dtype and name not in model.packed else weight.nbytes
            for name, weight in model.distinct_weights.items()
        )
    )
