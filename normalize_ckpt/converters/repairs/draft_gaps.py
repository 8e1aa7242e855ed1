"""Finds what a model's draft layers lack. The model's own layers are the table to judge them by."""

import re
from collections import defaultdict
from collections.abc import Iterable

from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.drafts import COPIES, Drafts, draft_names
from normalize_ckpt.mappings.names import ROPE_CACHE
from normalize_ckpt.mappings.vendors import FUSED_EXPERTS
from normalize_ckpt.mappings.vllm.kv_scales import is_cache_scale
from normalize_ckpt.model import Model

IN_LAYER = re.compile(r"(?:(?:model|language_model|backbone)\.)*layers\.\d+\.")
IN_DRAFT = re.compile(rf"{IN_LAYER.pattern}|mtp\.(?:layers\.)?\d+\.|mtp\.")
Shapes = dict[str, Shape | None]  # by the name within a layer; None if it is quantized or fused


def blocks_of(names: Iterable[str], start: re.Pattern[str] = IN_DRAFT) -> dict[str, list[str]]:
    """The names, by their layer's prefix."""
    blocks = defaultdict[str, list[str]](list)
    for name in names:
        if match := start.match(name):
            blocks[match[0]].append(name)
    return blocks


def gaps_in(model: Model, drafts: Drafts) -> list[str]:
    """The tensors that are missing or misshapen. A draft of an unknown form is taken as whole."""
    names, hidden = draft_names(model), model.text_config.get("hidden_size")
    blocks = {prefix: _shapes(model, prefix, own) for prefix, own in blocks_of(names).items()}
    layers = blocks_of(model.weights, IN_LAYER)
    layers = {prefix: own for prefix, own in reversed(layers.items()) if prefix not in blocks}
    gaps = [end for end in drafts.own if not any(end in block for block in blocks.values())]
    for prefix, block in blocks.items():
        wanted: Shapes = {}
        if inner := block.keys() - drafts.own.keys() - set(COPIES):
            if not (wanted := _nearest(model, layers, inner, drafts.optional)):
                return []
        elif prefix != "mtp.":
            gaps.append(prefix[:-1])
        for end, sizes in drafts.own.items():
            if end in block and sizes and type(hidden) is int:
                wanted[end] = tuple(hidden * size for size in sizes)
        for end, shape in sorted(wanted.items()):
            if end not in block or (shape and block[end] not in (None, shape)):
                gaps.append(prefix + end)
    return gaps + _unscaled(model, names)


def _nearest(model: Model, layers: dict[str, list[str]], ends: set[str], optional: str) -> Shapes:
    """Of the layers that have all these tensors, the one that has the fewest others."""
    nearest: Shapes = {}
    for prefix, names in layers.items():
        found = _shapes(model, prefix, names).items()
        layer = {end: shape for end, shape in found if end in ends or not re.search(optional, end)}
        if ends == layer.keys():
            return layer
        if ends < layer.keys() and (not nearest or len(layer) < len(nearest)):
            nearest = layer
    return nearest


def _shapes(model: Model, prefix: str, names: list[str]) -> Shapes:
    """As if nothing were quantized or fused, since a draft need not be stored as the model is."""
    shapes: Shapes = {}
    for name in names:
        end, shape = name.removeprefix(prefix), model.weights[name].shape
        if is_cache_scale(name) or ROPE_CACHE.search(name):
            continue
        if name.endswith(FUSED_EXPERTS) and len(shape) == 3:
            experts, _, fused = end.rpartition(".")
            for part in fused.removesuffix("_proj").split("_"):
                shapes |= {f"{experts}.{i}.{part}_proj.weight": None for i in range(shape[0])}
        elif name in model.packed:
            shapes[f"{end.rpartition('.')[0]}.weight"] = None
        else:
            shapes[end] = shape
    return shapes


def _unscaled(model: Model, names: list[str]) -> list[str]:
    """A quantized weight is never one tensor alone."""
    parts = defaultdict[str, list[str]](list)
    for name in names:
        if name in model.packed and not is_cache_scale(name):
            parts[name.rpartition(".")[0]].append(name)
    return [module for module, own in parts.items() if len(own) == 1]
