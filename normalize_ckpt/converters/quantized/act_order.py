"""Clears a GPTQ `desc_act` that no tensor bears out. vLLM goes by the flag alone."""

from contextlib import suppress
from pathlib import Path

from normalize_ckpt.converters.quantized import gptq
from normalize_ckpt.converters.quantized.layers import Layer, Names, UnsupportedError
from normalize_ckpt.converters.quantized.settings import COPY, FILES, in_config
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.jsonfile import json_bytes, read_object
from normalize_ckpt.model import Config, Model
from normalize_ckpt.tensors import Packed, recipes

FLAG = "desc_act"


def clear_idle_act_order(model: Model, layers: dict[str, Names], settings: Config) -> None:
    if settings["quant_method"] != "gptq" or not _flagged(settings):
        return
    if not _in_order(model, layers, settings):
        return
    for record in in_config(model):
        _clear(record)
    for name in (*FILES, COPY):
        if isinstance(file := model.files.get(name), Path) and _clear(record := read_object(file)):
            model.files[name] = json_bytes(record)
    model.note("desc-act-cleared", f"set {FLAG} to false: every g_idx is in order", [FLAG])


def _flagged(settings: Config) -> list[Config]:
    """`dynamic` has rules for single layers."""
    rules = settings.get("dynamic")
    records = (settings, *(rules.values() if isinstance(rules, dict) else ()))
    return [record for record in records if isinstance(record, dict) and record.get(FLAG)]


def _clear(settings: Config) -> bool:
    for record in (flagged := _flagged(settings)):
        record[FLAG] = False
    return bool(flagged)


def _in_order(model: Model, layers: dict[str, Names], settings: Config) -> bool:
    """Only if every layer is understood, and shows it."""
    with suppress(InputError, UnsupportedError):
        read, strict = gptq.reader(settings), settings | {FLAG: True}
        weights = (read(Layer.of(model, name, names, strict)) for name, names in layers.items())
        sources = (recipe.source for weight in weights for recipe in recipes(weight))
        return all(isinstance(s, Packed) and s.codec.name == "gptq" for s in sources)
    return False
