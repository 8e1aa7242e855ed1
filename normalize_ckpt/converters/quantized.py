"""Quantized safetensors: which tensors are packed, and recipes that decode them."""

import json
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.formats.stored import read_bytes
from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.names import is_conv1d
from normalize_ckpt.model import Config, Model
from normalize_ckpt.tensors import Codec, Component, Computed, Packed, Stored, constant, transposed

KEY = "quantization_config"
SETTINGS_FILES = ("quantize_config.json", "quant_config.json", "quantization_config.json")
PART = re.compile(r"(.*?)\.(weight\..+|[^.]+)")  # a module's path, and the name of a tensor in it
MARKER = re.compile(r"qweight|SCB|weight_packed|weight_scale.*|weight\.quant_state\..*|.*_blocks")
ACTIVATION_SCALES = re.compile(r".*\.(input|output|k|v|q|kv|prob)_(scale|zero_point|scale_ub)")
ENDLESS = 1 << 30  # a block that no matrix outgrows
KEEP_QUANTIZED = "leave out --dequantize, or convert the unquantized original"


class Layer:
    """The tensors of one quantized module. A reader takes those that it understands."""

    def __init__(self, path: Path, name: str, parts: dict[str, Stored], settings: Config) -> None:
        self.path, self.name, self.parts, self.settings = path, name, parts, settings

    def take(self, part: str, dtypes: tuple[DType, ...], axes: int | None = None) -> Stored:
        if not (tensor := self.parts.pop(part, None)):
            raise self.refusal(f"it has no {part}")
        if tensor.dtype not in dtypes or axes not in (None, len(tensor.shape)) or not tensor.size:
            raise self.refusal(f"its {part} is {tensor.dtype.label}{list(tensor.shape)}")
        return tensor

    def require(self, tensor: Stored, part: str, shape: Shape) -> None:
        if tensor.shape != shape:
            raise self.refusal(f"its {part} is {list(tensor.shape)}, not {list(shape)}")

    def refusal(self, why: str) -> InputError:
        return InputError(f"{self.path}: {self.name} cannot be decoded: {why}", KEEP_QUANTIZED)

    def grouped(self) -> tuple[Stored, Stored, Stored]:
        words = (DType.I32,)
        codes, zeros = self.take("qweight", words, 2), self.take("qzeros", words, 2)
        return codes, zeros, self.take("scales", FLOATS, 2)

    def group_size(self, inputs: int, groups: int) -> int:
        """Layers may differ from the config, which is needed only if the last group is short."""
        declared = self.settings.get("group_size", self.settings.get("q_group_size"))
        if isinstance(declared, int) and declared > 0 and -(-inputs // declared) == groups:
            return declared
        if inputs % groups:
            raise self.refusal(f"{groups} groups do not divide its {inputs} inputs")
        return inputs // groups


def _gptq(layer: Layer) -> tuple[Shape, Packed]:
    form = str(layer.settings.get("checkpoint_format") or layer.settings.get("format") or "gptq")
    if (offset := {"gptq": 1, "gptq_v2": 0}.get(form.lower())) is None:
        raise layer.refusal(f"the GPTQ format {form} is not supported")
    codes, zeros, scales = layer.grouped()
    groups, outputs = scales.shape
    if (bits := zeros.shape[1] * 32 / outputs) not in (2, 3, 4, 8):
        raise layer.refusal(f"qzeros and scales imply {bits:g} bits")
    bits = int(bits)
    inputs = codes.shape[0] * 32 // bits
    layer.require(codes, "qweight", (-(-inputs * bits // 32), outputs))
    layer.require(zeros, "qzeros", (groups, zeros.shape[1]))
    parts = (
        Component(codes, inputs, 1, by_column=True),
        Component(zeros, 32 * inputs, bits, by_column=True),
        Component(scales, inputs, 1, by_column=True),
    )
    constants, group = (bits, FLOATS.index(scales.dtype), offset), layer.group_size(inputs, groups)
    if "g_idx" in layer.parts or (layer.settings.get("desc_act") and groups > 1):
        order = layer.take("g_idx", (DType.I32,))
        layer.require(order, "g_idx", (inputs,))
        if (indices := array("i", read_bytes(order))) != _in_order(inputs, group):
            if min(indices) < 0 or max(indices) >= groups:
                raise layer.refusal(f"g_idx names a group beyond its {groups}")
            indexed = Packed(Codec("gptq_indexed", constants), (*parts, Component(order)))
            return (outputs, inputs), indexed
    return (outputs, inputs), Packed(Codec("gptq", (*constants, group)), parts)


@cache
def _in_order(inputs: int, group: int) -> "array[int]":
    return array("i", (i // group for i in range(inputs)))


def _awq(layer: Layer) -> tuple[Shape, Packed]:
    form = str(layer.settings.get("version") or layer.settings.get("format") or "gemm")
    if form.lower() != "gemm":
        raise layer.refusal(f"the AWQ version {form} is not supported")
    codes, zeros, scales = layer.grouped()
    inputs, outputs, groups = codes.shape[0], codes.shape[1] * 8, scales.shape[0]
    layer.require(scales, "scales", (groups, outputs))
    layer.require(zeros, "qzeros", (groups, outputs // 8))
    codec = Codec("awq", (FLOATS.index(scales.dtype), layer.group_size(inputs, groups)))
    words = (Component(tensor, 8 * inputs, 1, by_column=True) for tensor in (codes, zeros))
    return (outputs, inputs), Packed(codec, (*words, Component(scales, inputs, 1, by_column=True)))


def _grouped(layer: Layer) -> tuple[Shape, Packed]:
    """GPTQ and AWQ use the same names."""
    method = str(layer.settings.get("quant_method")).lower()
    if method not in ("gptq", "awq"):
        raise layer.refusal(f"the config's quant_method is {method}, neither gptq nor awq")
    return _gptq(layer) if method == "gptq" else _awq(layer)


def _bnb4(layer: Layer) -> tuple[Shape, Packed]:
    name = next(part for part in layer.parts if part.startswith("weight.quant_state."))
    try:
        state = json.loads(read_bytes(layer.take(name, (DType.U8,)), most=1 << 16))
        rows, columns = map(int, state["shape"])
        block, nested = int(state["blocksize"]), int(state.get("nested_blocksize", 0))
        offset = array("f", [state["nested_offset"] if nested else 0]).tobytes()
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise layer.refusal(f"its {name} is malformed") from error
    codes, size = layer.take("weight", tuple(DType)), rows * columns  # bytes, whatever the label
    if min(rows, columns, block) < 1 or nested < 0 or block % 32 or codes.nbytes != -(-size // 2):
        raise layer.refusal(f"its {codes.nbytes:,} bytes do not fit {name}")

    def part(name: str, dtype: DType, values: int, length: int = 0) -> Component:
        tensor = layer.take(f"weight.{name}", (dtype,))
        layer.require(tensor, name, (length or -(-size // values),))
        return Component(tensor, values, 1)

    parts = (
        Component(Stored(DType.U8, (codes.nbytes,), codes.extents), 2, 1),
        part("quant_map", DType.F32, 0, 16),
        part("absmax", DType.U8 if nested else DType.F32, block),
    )
    if not nested:
        return (rows, columns), Packed(Codec("bnb4", (block,)), parts)
    second = (
        part("nested_quant_map", DType.F32, 0, 256),
        part("nested_absmax", DType.F32, block * nested),
        Component(constant(DType.F32, (1,), offset)),
    )
    return (rows, columns), Packed(Codec("bnb4_nested", (block, nested)), parts + second)


def _fp8(layer: Layer) -> tuple[Shape, Packed]:
    name = "weight_scale_inv" if "weight_scale_inv" in layer.parts else "weight_scale"
    codes, scales = layer.take("weight", (DType.F8_E4M3,), 2), layer.take(name, FLOATS)
    rows, columns = codes.shape
    # Shapes alone cannot give the block, because the last one may be partial.
    for height, width in (*_blocks(layer.settings), (ENDLESS, ENDLESS), (1, ENDLESS)):
        down, across = -(-rows // height), -(-columns // width)
        if scales.shape == (down, across) or (across == 1 and scales.size == down):
            break
    else:
        raise layer.refusal(
            f"its {name} is {list(scales.shape)}, which fits no block in the config"
        )
    if columns % 16 or width % 16:
        raise layer.refusal("its rows or blocks are not a multiple of 16 long")
    codec = Codec("fp8", (FLOATS.index(scales.dtype), height, width))
    tiles = Component(scales, height * columns if down > 1 else 0, across)
    return codes.shape, Packed(codec, (Component(codes, columns, columns), tiles))


def _blocks(settings: Any) -> list[tuple[int, int]]:
    """The block shapes that a config mentions, at any depth."""
    if not isinstance(settings, dict):
        return []
    match settings.get("weight_block_size") or settings.get("block_structure"):
        case [int(height), int(width)] if height > 0 and width > 0:
            return [(height, width)]
    return [block for value in settings.values() for block in _blocks(value)]


# By a tensor that a layer of that kind has.
READERS: dict[str, Callable[[Layer], tuple[Shape, Packed]]] = {
    "qweight": _grouped,
    "weight.quant_state.bitsandbytes__nf4": _bnb4,
    "weight.quant_state.bitsandbytes__fp4": _bnb4,
    "weight_scale": _fp8,
    "weight_scale_inv": _fp8,
}


def _settings(model: Model) -> Config:
    """Older GPTQ and AWQ tools kept them in a file of their own."""
    settings = model.config.get(KEY) or model.text_config.get(KEY)
    for name, method in zip(SETTINGS_FILES, ("gptq", "awq"), strict=False):
        if not settings and isinstance(file := model.files.get(name), Path):
            settings = {"quant_method": method} | read_object(file)
    return settings if isinstance(settings, dict) else {}


def _layers(model: Model, declared: bool) -> dict[str, list[str]]:
    """The quantized modules, and the names of their tensors but the bias."""
    parts, quantized = defaultdict(list), {}
    for name, tensor in model.weights.items():
        if (match := PART.fullmatch(name)) and match[2] != "bias":
            parts[match[1]].append(match[2])
            unusual = declared and tensor.dtype not in (*FLOATS, DType.I64, DType.BOOL)
            if unusual or (MARKER.fullmatch(match[2]) and (declared or "_blocks" not in match[2])):
                quantized[match[1]] = parts[match[1]]
    return quantized


def settle_quantization(model: Model, dequantize: bool) -> None:
    settings = _settings(model)
    layers = _layers(model, bool(settings))
    if layers and dequantize:
        _decode(model, layers, settings)
    elif layers:
        if not settings and "hf_quant_config.json" not in model.files:
            message = f"{model.path}: {some(layers)} are quantized, but the config has no {KEY}"
            raise InputError(message, "restore the original config.json, or pass --dequantize")
        model.packed = {f"{module}.{part}" for module, parts in layers.items() for part in parts}
        model.packed.update(filter(ACTIVATION_SCALES.fullmatch, model.weights))
    elif settings.get("quant_method") in ("bitsandbytes", "gptq", "awq"):
        _forget_quantization(model)
        model.note("quantization-stale", f"removed {KEY}: no tensor is quantized", [KEY])


def _decode(model: Model, layers: dict[str, list[str]], settings: Config) -> None:
    if settings.get("transform_config"):
        raise InputError(
            f"{model.path}: its weights were rotated (transform_config)", KEEP_QUANTIZED
        )
    before = sum(weight.nbytes for weight in model.weights.values())
    if unused := list(filter(ACTIVATION_SCALES.fullmatch, model.weights)):
        model.note("scales-dropped", f"dropped {count(len(unused), 'activation scale')}", unused)
        model.weights = {
            n: w for n, w in model.weights.items() if not ACTIVATION_SCALES.fullmatch(n)
        }
    dtype, codecs = model.declared_dtype or DType.BF16, Counter[str]()
    for module, names in layers.items():
        found = {name: model.weights.pop(f"{module}.{name}", None) for name in names}
        parts = {name: tensor for name, tensor in found.items() if isinstance(tensor, Stored)}
        layer = Layer(model.path, module, parts, settings)
        if not (read := next((READERS[name] for name in parts if name in READERS), None)):
            raise layer.refusal(f"the format of {some(names)} is not supported")
        shape, packed = read(layer)
        if layer.parts:
            raise layer.refusal(f"the meaning of its {some(layer.parts)} is unknown")
        weight = Computed(dtype, shape, packed)
        # Quantizers turn a Conv1D into a Linear.
        model.weights[f"{module}.weight"] = (
            transposed(weight) if is_conv1d(model, module) else weight
        )
        codecs[packed.codec.name] += 1
    if left := [name for name in model.weights if name.endswith("act.scales")]:
        raise InputError(f"{model.path}: {some(left)} rescale activations", KEEP_QUANTIZED)
    _forget_quantization(model)
    model.declare_dtype(dtype)
    kinds = ", ".join(f"{count(number, 'layer')} of {name}" for name, number in codecs.items())
    growth = sum(weight.nbytes for weight in model.weights.values()) / before
    model.note("dequantized", f"decoded {kinds}; the model grows {growth:.1f}-fold", layers)
    if "gptq" in kinds and settings.get("sym") is False and "v2" not in str(settings.values()):
        message = "GPTQ tools disagree on a zero point of 0 in asymmetric version 1 files"
        model.warn("gptq-zero-points", f"{message}; it was read as auto-round reads it")


def _forget_quantization(model: Model) -> None:
    for config in (model.config, model.text_config):
        config.pop(KEY, None)
        config.pop("compression_config", None)
    for name in (*SETTINGS_FILES, "hf_quant_config.json"):
        model.files.pop(name, None)
