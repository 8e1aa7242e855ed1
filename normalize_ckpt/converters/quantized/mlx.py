"""MLX's quantization: affine codes of 2 to 8 bits, or MXFP4, NVFP4 and MXFP8, in uint32 words."""

from dataclasses import replace
from math import prod
from typing import Any

from normalize_ckpt.converters.quantized import tiles
from normalize_ckpt.converters.quantized.layers import UNDECODABLE, Layer
from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.mappings.packings import KEY
from normalize_ckpt.model import Config, Model
from normalize_ckpt.tensors import Stored, Tensor

KEYS = ("quantization", KEY)
FIELDS = ("group_size", "bits", "mode")
PARTS = ("weight", "scales", "biases", "global_scale")
AFFINE_BITS = (2, 3, 4, 5, 6, 8)
# By the bits of a code and the size of a group, the type of the scales.
FLOAT_MODES = {(4, 32): DType.F8_E8M0, (4, 16): DType.F8_E4M3, (8, 32): DType.F8_E8M0}
MODES = (None, "affine", "mxfp4", "nvfp4", "mxfp8")


def mlx_settings(config: Config) -> Config:
    """They name no method, and move between keys. Empty if there are none."""
    found = (config.get(key) for key in KEYS)
    own = (s for s in found if isinstance(s, dict) and "quant_method" not in s)
    return next((settings for settings in own if settings.keys() >= {"group_size", "bits"}), {})


def mlx_modules(model: Model) -> list[str]:
    modules = (name.removesuffix(".scales") for name in model.weights if name.endswith(".scales"))
    weights = ((module, model.weights.get(f"{module}.weight")) for module in modules)
    return [module for module, weight in weights if weight and weight.dtype is DType.U32]


def keep_mlx(model: Model, decode: bool) -> bool:
    """Whether MLX's tensors are left, for want of settings. The user may allow them to stay."""
    if not (modules := mlx_modules(model)):
        return False
    wrong = f"{model.path} is quantized by MLX ({some(modules)}), but its config does not say how"
    fix = "use the config.json that MLX saved, which has the group_size under quantization"
    if decode:
        raise InputError(wrong, fix, "mlx-quantized", modules)
    model.log.refuse_unless_allowed("mlx-quantized", wrong, fix, modules)
    model.packed = {f"{module}.{part}" for module in modules for part in PARTS} & set(model.weights)
    return True


def dequantize_mlx(model: Model) -> None:
    """No engine loads these weights, so as with GGUF, no flag is needed."""
    if not (settings := mlx_settings(model.config)):
        return
    modules = mlx_modules(model)
    for module in modules:
        names = {part: name for part in PARTS if (name := f"{module}.{part}") in model.weights}
        own = settings.get(module)
        layer = Layer.of(model, module, names, own if isinstance(own, dict) else settings)
        for name in names.values():
            del model.weights[name]
        model.weights[f"{module}.weight"] = _decoded(layer, model.declared_dtype)
    if modules:
        done = f"dequantized {count(len(modules), 'MLX weight')}"
        wrong = f"MLX quantized {some(modules)}, which no engine loads"
        model.log.repair("mlx-quantized", wrong, done, modules)
    elif KEY in model.config:
        wrong = f"the config has a {KEY}, but no tensor is quantized"
        model.log.repair(
            "quantization-stale", wrong, f"removed {KEY}: no tensor is quantized", [KEY]
        )
    if unknown := [key for key, value in settings.items() if modules and _is_unknown(key, value)]:
        wrong = f"{model.path}: MLX's settings have {some(unknown)}, which no decoder follows"
        fix = f"remove them if they are only informational; otherwise {UNDECODABLE}"
        model.log.refuse_unless_allowed("undecodable", wrong, fix, unknown)
    for key in (*KEYS, "quantize_activations"):
        model.config.pop(key, None)


def _is_unknown(key: str, value: Any) -> bool:
    """A module's path has settings of its own, or says whether it is quantized."""
    if isinstance(value, dict):
        return any(_is_unknown(*pair) for pair in value.items())
    switch = type(value) is bool and ("." in key or key == "lm_head")
    return bool(value) and key not in FIELDS and not switch


def _decoded(layer: Layer, declared: DType | None) -> Tensor:
    """The shapes give the bits, as they do for mlx-lm. A stack of matrices is decoded as one."""
    words = layer.stored("weight", [DType.U32])
    scales = layer.stored("scales", (DType.U8, *FLOATS))
    group, mode, leading = (
        layer.settings.get("group_size"),
        layer.settings.get("mode"),
        words.shape[:-1],
    )
    if type(group) is not int or group < 1 or mode not in MODES:
        raise layer.refusal(f"MLX's settings give it the mode {mode!r} and groups of {group!r}")
    layer.require(scales, "scales", (*leading, *(scales.shape[-1:] or (1,))))
    shape = (prod(leading), scales.shape[-1] * group)
    bits = words.size * 32 / prod(shape)
    affine = scales.dtype is not DType.U8
    if not (bits in AFFINE_BITS if affine else (bits, group) in FLOAT_MODES):
        raise layer.refusal(f"in MLX's groups of {group}, its shapes imply codes of {bits:g} bits")
    layer.dtype = declared or (scales.dtype if affine else DType.BF16)
    codes = Stored(DType.U8, (shape[0], words.nbytes // shape[0]), words.extents)
    kind = scales.dtype if affine else FLOAT_MODES[int(bits), group]
    grid = Stored(kind, (shape[0], shape[1] // group), scales.extents)
    tiled = tiles.tiles_of(layer, shape, grid, [(1, group)])
    if affine:
        offsets = layer.require(layer.take("biases", [kind]), "biases", scales.shape)
        parts = (*tiled.parts(codes), tiled.component(offsets))
        weight = layer.decoded(shape, tiled.codec("affine", int(bits)), *parts)
    elif bits == 4:
        weight = layer.decoded(shape, tiled.codec("fp4"), *tiled.parts(codes))
    else:
        weight = tiles.fp8(layer, replace(codes, dtype=DType.F8_E4M3), grid, [(1, group)])
    if layer.parts:
        raise layer.refusal(f"MLX gave it {some(layer.parts)}, which no decoder follows")
    return replace(weight, shape=(*leading, shape[1]))
