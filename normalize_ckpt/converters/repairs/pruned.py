"""Models that lost layers or units after their config was written."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from normalize_ckpt.converters.repairs.config_rules import wrong_lengths
from normalize_ckpt.findings import count
from normalize_ckpt.layout import Piece, Shape, View, dense
from normalize_ckpt.mappings.architectures import Architecture, Row
from normalize_ckpt.mappings.by_layer import FULL
from normalize_ckpt.mappings.config_classes import language_sections, top_section
from normalize_ckpt.mappings.names import LAYER_NUMBER, embedding_of
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Gathered, Tensor

SAME_WIDTH = "engines build every layer alike: prune all layers to the same sizes"
WIDTH, MLP = "intermediate_size", "ffn"
DOWN = re.compile(r"\S*layers\.\d+\.(?:mlp\.)?(?:down_proj|fc2|dense_4h_to_h)\.weight(?!\S)")
OWN_LAYERS = ("auto_map", "block_configs", "per_layer_config", "is_encoder_decoder")
# Entries that a layer's tensors tell apart: a part of a name, the entry with it, and that without.
TELLTALES = (("linear_attn.", "linear_attention", FULL), (".experts.", "sparse", "dense"))


def resize_lists(model: Model) -> None:
    """A list by layer is made to fit where it makes no difference which layers went or came."""
    section = language_sections(top_section(model.config))[-1]
    depth = section.get("num_hidden_layers")
    for key in wrong_lengths(section) if "auto_map" not in model.config else ():
        entries, layers = section.config[key], _layers(model)
        if len(layers) != depth or max(layers) >= depth:
            return  # then it is the number of layers that is wrong
        if fitting := _fitting(entries, [layers[i] for i in range(len(layers))]):
            section.config[key] = fitting
            wrong = f"{key} has {len(entries)} entries for {count(len(layers), 'layer')}"
            done = f"set {key} to one entry for each layer"
            model.log.repair("config-invalid", wrong, done, [section.name(key)])


def _layers(model: Model) -> dict[int, str]:
    """The names of each layer's tensors, in one string."""
    root, found = (embedding_of(model) or "").rsplit(".", 2)[0], defaultdict[int, str](str)
    for name in model.weights:
        if name.startswith(root) and (number := LAYER_NUMBER.match(name[len(root) :])):
            found[int(number[1])] += f" {name}"
    return found


def _fitting(entries: list[Any], layers: list[str]) -> list[Any] | None:
    for part, having, lacking in TELLTALES:
        if all(entry in (having, lacking) for entry in entries) and part in "".join(layers):
            return [having if part in names else lacking for names in layers]
    alike = len(entries) > 1 and all(entry == entries[0] for entry in entries)
    return entries[:1] * len(layers) if alike else None


def take_widest(model: Model) -> None:
    """Pruning tools list each layer's width, where a family's class takes only one number."""
    widths = model.text_config.get(WIDTH)
    if isinstance(widths, list) and widths and all(type(width) is int for width in widths):
        model.text_config[WIDTH] = max(widths)
        wrong = f"{WIDTH} is a list by layer, as after pruning, but engines take one number"
        model.log.repair("config-invalid", wrong, f"set {WIDTH} to its largest entry", [WIDTH])


def widen_mlps(architecture: Architecture) -> None:
    """Units whose weights are zero add nothing, so narrower MLPs can be padded to one width."""
    model = architecture.model
    if MLP not in architecture.axes or model.packed or model.unmerged or model.replaced:
        return
    rows = [row for row in architecture.rows() if _mlp_axis(row) is not None]
    widths = {(row.layer, _width(model, row)) for row in rows}
    distinct = {width for _, width in widths}
    if len(distinct) < 2 or 0 in distinct or len(widths) != len(dict(widths)):
        return
    widest = max(*distinct, architecture.size(MLP))
    narrow = [row for row in rows if _width(model, row) < widest]
    model.weights |= {row.name: _widened(model.weights[row.name], row, widest) for row in narrow}
    config, key = architecture.settings.place(WIDTH)
    config[key] = widest
    wrong = f"it is pruned: its MLPs are {min(distinct)} to {max(distinct)} wide, by the layer"
    done = f"padded the pruned MLPs with zeros, so that every layer's is {widest} wide"
    model.log.repair("mlps-widened", wrong, done, (row.name for row in narrow))


def _mlp_axis(row: Row) -> int | None:
    return next((i for i, axis in enumerate(row.axes) if set(axis.split("+")) == {MLP}), None)


def _resized(row: Row, width: int) -> Shape:
    """A fused gate and up projection has the width twice."""
    return tuple(
        axis.count(MLP) * width if i == _mlp_axis(row) else size
        for i, (axis, size) in enumerate(zip(row.axes, row.shape, strict=True))
    )


def _width(model: Model, row: Row) -> int:
    """0 if the weight is missing, or is wrong in another way too."""
    weight, axis = model.weights.get(row.name), _mlp_axis(row) or 0
    if not weight or len(weight.shape) != len(row.shape):
        return 0
    width = weight.shape[axis] // row.axes[axis].count(MLP)
    return width if weight.shape == _resized(row, width) else 0


def _widened(weight: Tensor, row: Row, width: int) -> Tensor:
    axis, shape = _mlp_axis(row) or 0, _resized(row, width)
    parts, old, new = row.axes[axis].count(MLP), dense(weight.shape), dense(shape)
    size = weight.shape[axis] // parts
    block = (*weight.shape[:axis], size, *weight.shape[axis + 1 :])
    views = (
        (View(i * size * old[axis], old), View(i * width * new[axis], new)) for i in range(parts)
    )
    return Gathered(weight.dtype, shape, tuple((weight, Piece(block, *pair)) for pair in views))


def uneven_layers(model: Model, rows: Iterable[Row], missing: list[str]) -> str | None:
    """Says so if the layers differ in width. One odd tensor alone is only a wrong tensor.

    An odd router is enough where experts are `missing` with it.
    """
    alike: dict[object, dict[Shape, str]] = defaultdict(dict)
    for row in rows:
        if row.layer is not None and (weight := model.weights.get(row.name)):
            alike[row.stem, row.axes].setdefault(weight.shape, row.name)
    uneven = [found for found in alike.values() if len(found) > 1]
    if missing and not all(".experts." in name for name in missing):
        return None
    return _unlike(model, *[*uneven[0].values()][:2]) if len(uneven) + bool(missing) > 1 else None


def require_even_mlps(model: Model) -> None:
    """Without a table. Some classes widen the MLPs of certain layers, but none narrows them."""
    width = model.text_config.get(WIDTH)
    if type(width) is not int or model.packed or any(map(model.config.get, OWN_LAYERS)):
        return
    downs = (name for names in _layers(model).values() for name in DOWN.findall(names))
    found = {sum(model.weights[name].shape[1:]): name for name in downs}
    if len(found) > 1 and min(found) < width and top_section(model.config).types:
        names = [found[min(found)], found[max(found)]]
        model.log.refuse_unless_allowed("layers-uneven", _unlike(model, *names), SAME_WIDTH, names)


def _unlike(model: Model, *names: str) -> str:
    shapes = " and ".join(f"{name} is {list(model.weights[name].shape)}" for name in names)
    return f"{model.path}: its layers differ in width, as after pruning: {shapes}"


def renumbering(model: Model, depth: int) -> str | None:
    """Says so if all the layers are there, but kept their numbers when others were removed."""
    numbers = sorted(_layers(model))
    if len(numbers) != depth or numbers == [*range(depth)]:
        return None
    gap = min({*range(depth)} - {*numbers})
    return f"its layers skip the number {gap}, as after pruning: number them from 0, with --rename"
