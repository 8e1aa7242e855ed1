"""Gives a model more heads and wider MLPs. Whatever is new is zero, and so adds nothing."""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import product
from typing import NamedTuple

from normalize_ckpt.layout import Piece, Shape, corner
from normalize_ckpt.mappings.architectures import Architecture, Row
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Gathered


class Run(NamedTuple):
    """`size` elements of an axis that go from `source` to `target`."""

    source: int
    target: int
    size: int


def widen(before: Architecture, sizes: Mapping[str, int]) -> list[str]:
    """Sets these settings of its model. Returns the names of the weights that grew."""
    model, rows = before.model, list(_rows(before))
    for key, value in sizes.items():
        _set(before, key, value)
    after, grown = Architecture(before.family, model), []

    @cache
    def geometry(axes: tuple[str, ...]) -> tuple[Shape, list[Piece]]:
        old, new = (tuple(map(each.size, axes)) for each in (before, after))
        return new, list(_pieces(old, new, [list(_runs(before, after, axis)) for axis in axes]))

    for row in rows:
        shape, pieces = geometry(row.axes)
        if shape != row.shape and (weight := model.weights.get(row.name)):
            if row.name in model.unmerged:
                model.unpadded[row.name] = weight
            parts = tuple((weight, piece) for piece in pieces)
            model.weights[row.name] = Gathered(weight.dtype, shape, parts)
            grown.append(row.name)
    return grown


def _set(architecture: Architecture, key: str, value: int) -> None:
    model: Model = architecture.model
    config, name = architecture.settings.place(key)
    if config is model.text_config and name in model.config:  # some savers repeat the nested config
        model.config[name] = value
    config[name] = value


def _rows(architecture: Architecture) -> Iterator[Row]:
    """Spare weights, such as those of a draft layer, follow the same config as their namesakes."""
    rows, weights = list(architecture.rows()), architecture.model.weights
    yield from rows
    namesakes = {(*row.name.split(".")[-3:], row.shape): row for row in rows}
    for name in filter(architecture.is_spare, weights):
        if row := namesakes.get((*name.split(".")[-3:], weights[name].shape)):
            yield row._replace(name=name)


def _runs(before: Architecture, after: Architecture, spelled: str) -> Iterator[Run]:
    """A head stays with its key/value head, so the heads of each group move together."""
    source = target = 0
    for name in spelled.split("+"):
        size = before.size(name)
        groups, new_groups = (_groups(each, name) for each in (before, after))
        length, stride = size // groups, after.size(name) // new_groups
        if length == stride:
            groups, length = 1, size
        yield from (Run(source + i * length, target + i * stride, length) for i in range(groups))
        source, target = source + size, target + after.size(name)


def _groups(architecture: Architecture, axis: str) -> int:
    shared = architecture.axes.get("kv")
    return shared.units if shared and axis in ("q", "heads") else 1


def _pieces(old: Shape, new: Shape, runs: list[list[Run]]) -> Iterator[Piece]:
    for box in product(*runs):
        sources, targets, shape = zip(*box, strict=True)
        yield Piece(shape, corner(old, sources), corner(new, targets)).simplified()
