"""Decides what becomes of a model's quantization: decoded, kept, or found to be gone."""

import re

from normalize_ckpt.converters.quantized.act_order import settle_act_order
from normalize_ckpt.converters.quantized.fields import TRANSFORM, undecoded_fields, unknown_fields
from normalize_ckpt.converters.quantized.gptq import settle_zeros, warn_of_decoded_zeros
from normalize_ckpt.converters.quantized.layers import (
    UNDECODABLE,
    Layer,
    Names,
    Reader,
    UndecodableError,
    UnsupportedError,
    find_layers,
)
from normalize_ckpt.converters.quantized.methods import METHODS, evident_method
from normalize_ckpt.converters.quantized.mlx import keep_mlx
from normalize_ckpt.converters.quantized.peers import require_cache_scales
from normalize_ckpt.converters.quantized.settings import (
    all_settings,
    forget_settings,
    read_settings,
)
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import count, some
from normalize_ckpt.mappings.names import is_conv1d
from normalize_ckpt.mappings.packings import KEY, in_config
from normalize_ckpt.mappings.vllm.kv_scales import is_cache_scale
from normalize_ckpt.model import Config, Model
from normalize_ckpt.sizes import show_size
from normalize_ckpt.tensors import Tensor, transposed

ACTIVATION_SCALES = re.compile(
    r".*(\.|_proj_)(input|output|activation|k|v|q|kv|prob)_((global_)?scale|zero_point|scale_ub)"
)
RESTORE = "restore the original config.json"


def settle_quantization(model: Model, dequantize: bool, keep_undecodable: bool = False) -> None:
    if keep_mlx(model, decode=dequantize and not keep_undecodable):
        return
    settings = all_settings(model)
    layers = find_layers(model, bool(settings))
    if layers and not settings:
        settings = _evident_settings(model, layers, dequantize)
    if not settings:
        return
    if not layers and _is_stale(model, settings):
        _remove_settings(model)
        return
    if idle := unknown_fields(settings, switched_on=False):
        message = f"ignored {some(idle)} in {KEY}: unknown, but switched off"
        model.log.note("quantization-setting-ignored", message, idle)
    uneven = settle_zeros(model, layers, settings)
    if dequantize and not (keep_undecodable and unfollowed(settings)):
        try:
            _dequantize(model, layers, settings)
            warn_of_decoded_zeros(model, settings, uneven)
            return
        except UndecodableError:
            if not keep_undecodable:
                raise
    report_unknown_settings(model)
    if uneven:
        message = f"sym is true, so engines ignore the zero points, but {some(uneven)} are not"
        fix = "pass --dequantize to read them as stored"
        model.log.warn("gptq-zero-points", f"{message} symmetric; {fix}", uneven)
    if layers:
        model.packed = {name for names in layers.values() for name in names.values()}
        model.packed.update(_activation_scales(model, settings))
        if settings["quant_method"] in ("gptq", "awq") and not any(in_config(model)):
            model.config[KEY] = read_settings(model)
            wrong = f"config.json has no {KEY}, and engines do not read it from a separate file"
            model.log.repair("config-completed", wrong, f"copied {KEY} into config.json", [KEY])
        require_cache_scales(model)
        settle_act_order(model, layers, read_settings(model))


def report_unknown_settings(model: Model) -> None:
    """For weights that stay quantized. Engines pass over a setting that they do not know."""
    settings = all_settings(model)
    unknown = unknown_fields(settings) if settings else []
    if transforms := [field for field in unknown if re.search(TRANSFORM, field, re.IGNORECASE)]:
        model.log.refuse_unless_allowed(
            "transform-ignored",
            f"{model.path}: {KEY} has {some(transforms)}, so the layers' inputs need a transform "
            "at run time, which the engine does not apply",
            "serve it with the tool that quantized it, or quantize it without that setting",
            transforms,
        )
    if others := [field for field in unknown if field not in transforms]:
        wrong = f"{KEY} has unknown settings, which may affect the weights: {some(others)}"
        fix = "remove them if they are only informational"
        model.log.unrepairable("quantization-unknown", wrong, fix, others)


def dequantize_modules(model: Model, layers: dict[str, Names]) -> None:
    """Only these. Their scales for activations go too."""
    decoded = decode_layers(model, layers, all_settings(model))
    gone = {name for names in layers.values() for name in names.values()}
    model.weights = {n: w for n, w in model.weights.items() if n not in gone} | decoded
    model.packed -= gone


def unfollowed(settings: Config) -> list[str]:
    return unknown_fields(settings) + undecoded_fields(settings)


def _evident_settings(model: Model, layers: dict[str, Names], dequantize: bool) -> Config:
    """The flag is advised only where it would work."""
    settings = {"quant_method": evident_method(next(iter(layers.values())))}
    message = f"{model.path}: {some(layers)} are quantized, but the config has no {KEY}"
    try:
        decode_layers(model, layers, settings)
    except InputError as error:
        raise InputError(message, RESTORE, "quantization-undeclared", layers) from error
    if not dequantize:
        fix = f"{RESTORE}, or pass --dequantize"
        raise InputError(message, fix, "quantization-undeclared", layers, ["--dequantize"])
    return settings


def _activation_scales(model: Model, settings: Config) -> list[str]:
    method = METHODS.get(settings["quant_method"])
    expected = not method or method.activations
    ends = "scale", "zero_point", "scale_ub"  # which are quicker to test than the patterns
    names = (name for name in model.weights if expected and name.endswith(ends))
    return [name for name in names if ACTIVATION_SCALES.fullmatch(name) or is_cache_scale(name)]


def _is_stale(model: Model, settings: Config) -> bool:
    """Given that no weight is quantized: whether the settings have nothing else to say."""
    method = METHODS.get(settings["quant_method"])
    other = unfollowed(settings) or settings.get("kv_cache_scheme")
    covered = method and method.covers_weights(settings)
    return bool(covered and not other and not _activation_scales(model, settings))


def _remove_settings(model: Model) -> None:
    forget_settings(model)
    wrong = f"the config has a {KEY}, but no tensor is quantized"
    model.log.repair("quantization-stale", wrong, f"removed {KEY}: no tensor is quantized", [KEY])


def _dequantize(model: Model, layers: dict[str, Names], settings: Config) -> None:
    decoded, before = decode_layers(model, layers, settings), _size(model)
    if unknown := unfollowed(settings):
        model.log.refuse_unless_allowed(
            "undecodable",
            f"{model.path}: {KEY} has settings that no decoder follows, and that may affect the "
            f"weights: {some(unknown)}",
            f"remove them if they are only informational; otherwise {UNDECODABLE}",
            unknown,
        )
    unused = _activation_scales(model, settings)
    gone = {*unused, *(name for names in layers.values() for name in names.values())}
    model.weights = {n: w for n, w in model.weights.items() if n not in gone} | decoded
    if unused:
        message = f"dropped {count(len(unused), 'activation scale')}"
        model.log.note("scales-dropped", message, unused)
    if not layers:
        _remove_settings(model)
        return
    forget_settings(model)
    model.declare_dtype(model.declared_dtype or DType.BF16)
    message = f"dequantized {count(len(layers), settings['quant_method'] + ' weight')}"
    model.log.note(
        "dequantized", f"{message}, which takes the model from {before} to {_size(model)}", layers
    )


def _reader(model: Model, settings: Config) -> Reader:
    try:
        if not (method := METHODS.get(settings["quant_method"])):
            raise UnsupportedError(f"its quant_method is {settings['quant_method']}")
        if rescalers := [name for name in model.weights if name.endswith("act.scales")]:
            raise UnsupportedError(f"activation scaling ({some(rescalers)}) is not supported")
        return method.reader(settings)
    except UnsupportedError as error:
        message = f"{model.path} cannot be dequantized: {error}"
        raise UndecodableError(message, UNDECODABLE, "undecodable", [KEY]) from None


def decode_layers(model: Model, layers: dict[str, Names], settings: Config) -> dict[str, Tensor]:
    """A recipe for each layer. The model is left as it is."""
    read = _reader(model, settings)
    decoded, unused = {}, set(_activation_scales(model, settings))
    for name, names in layers.items():
        needed = {part: full for part, full in names.items() if full not in unused}
        weight = read(layer := Layer.of(model, name, needed, settings))
        if layer.parts:
            raise layer.refusal(f"it has unknown tensors: {some(layer.parts)}")
        # Quantizers turn a Conv1D into a Linear.
        decoded[name] = transposed(weight) if is_conv1d(model, layer.name) else weight
    return decoded


def _size(model: Model) -> str:
    return show_size(sum(weight.nbytes for weight in model.weights.values()))
