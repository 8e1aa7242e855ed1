"""Gives a model more heads and wider MLPs. Whatever is new is zero, and so adds nothing."""

import struct
from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import product
from math import prod
from operator import mul
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Piece, Shape, View, corner, dense
from normalize_ckpt.mappings import blanks
from normalize_ckpt.mappings.architectures import Architecture, Row
from normalize_ckpt.mappings.packings import WHOLE, packing_of, stored_rows
from normalize_ckpt.mappings.vllm.padded_sizes import UnpaddableError
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Gathered, Supplied, Tensor, constant, joined

DEQUANTIZE = "pass --dequantize with --pad-for-tp"
BLANK_ITEMS = 1 << 18  # held at a time
INTEGERS = {DType.I32: "i", DType.I64: "q"}


class Run(NamedTuple):
    """`size` items of an axis that go to `target`. Without a `source` they are new."""

    source: int | None
    target: int
    size: int


def pad_heads_and_mlp(before: Architecture, sizes: Mapping[str, int]) -> list[str]:
    """Sets these settings of its model. Returns the names of the tensors that grew."""
    model, rows = before.model, list(_rows(before))
    _require_described(model, dict(rows))
    for key, value in sizes.items():
        config, name = before.settings.place(key)
        if config is model.text_config and name in model.config:  # some savers write both
            model.config[name] = value
        if (usual := key.rpartition(".")[2]) in config:  # or both spellings
            config[usual] = value
        config[name] = value
    padder, grown = _Padder(before, Architecture(before.family, model)), []
    for name, row in rows:
        if (weight := model.weights.get(name)) and (wider := padder.wider(name, row, weight)):
            model.weights[name] = wider
            grown.append(name)
    return grown


def _require_described(model: Model, rows: Mapping[str, Row]) -> None:
    packing = packing_of(model)
    if model.packed and (not packing or packing.experts or not packing.parts):
        raise UnpaddableError("its kind of quantization cannot be padded", DEQUANTIZE)
    for name in sorted(model.packed):
        size = model.weights[name].size
        if size != (prod(rows[name].shape) if name in rows else 1):
            raise UnpaddableError(f"the layout of the quantized {name} is not known", DEQUANTIZE)
    if packing and blanks.is_reordered(model, packing):
        raise UnpaddableError("its groups are in activation order", DEQUANTIZE)


def _rows(architecture: Architecture) -> Iterator[tuple[str, Row]]:
    """Spare weights, such as those of an MTP layer, follow the same config as their namesakes."""
    rows, weights = list(stored_rows(architecture)), architecture.model.weights
    yield from ((row.name, row) for row in rows)
    namesakes = {(*row.name.split(".")[-3:], row.shape): row for row in rows}
    for name in filter(architecture.is_spare, weights):
        if row := namesakes.get((*name.split(".")[-3:], weights[name].shape)):
            yield name, row


class _Padder:
    """The geometry is worked out once for all the layers and experts."""

    def __init__(self, before: Architecture, after: Architecture) -> None:
        self._before, self._after, self._packing = before, after, packing_of(before.model)
        self._shapes = {row.stem: row.shape for row in after.rows()}
        self._geometry, self._order = cache(self._find_geometry), cache(self._find_order)

    def wider(self, name: str, row: Row, weight: Tensor) -> Tensor | None:
        """None if it stays as it is."""
        if not row.axes:
            return None
        if row.part == blanks.SHAPE:
            return _integers(weight.dtype, self._shapes[row.stem.removesuffix("_shape")])
        try:
            shape, old, new = self._geometry(row.axes, row.divisors or (1,) * len(row.axes))
        except ValueError:
            why = f"{name} ends in a partial quantization group"
            raise UnpaddableError(why, DEQUANTIZE) from None
        if not new:
            return None
        if row.part in blanks.ORDERS:
            return self._order(weight.dtype, *shape)
        pieces = [(weight, piece) for piece in old]
        if self._packing and (item := blanks.blank(self._packing, row.part, weight.dtype)):
            pieces += ((_repeated(weight.dtype, item, prod(p.shape)), p) for p in new)
        return Gathered(weight.dtype, shape, tuple(pieces))

    def _find_order(self, dtype: DType, inputs: int) -> Tensor:
        assert self._packing
        group = self._packing.group or inputs
        return _integers(dtype, tuple(i // group for i in range(inputs)))

    def _find_geometry(
        self, axes: tuple[str, ...], divisors: Shape
    ) -> tuple[Shape, list[Piece], list[Piece]]:
        """The new shape, the pieces that the old tensor gives, and those that are left."""
        runs = [list(self._items(*pair)) for pair in zip(axes, divisors, strict=True)]
        was = tuple(sum(run.size for run in own if run.source is not None) for own in runs)
        shape = tuple(sum(run.size for run in own) for own in runs)
        old: list[Piece] = []
        new: list[Piece] = []
        for box in product(*runs):
            sources, targets, sizes = zip(*box, strict=True)
            source = View(0, dense(sizes)) if None in sources else corner(was, sources)
            piece = Piece(sizes, source, corner(shape, targets)).simplified()
            (new if None in sources else old).append(piece)
        return shape, old, new

    def _items(self, spelled: str, divisor: int) -> Iterator[Run]:
        """Raises ValueError if old and new values would share an item that zeros do not fill."""
        size, end = self._before.size(spelled), 0
        if divisor == WHOLE or size == self._after.size(spelled):
            yield Run(0, 0, -(-size // (divisor or size)))
            return
        floats = self._packing and self._packing.form == "float8"
        for source, target, length in self._runs(spelled):
            open_ended = floats and source + length == size
            if source % divisor or target % divisor or (length % divisor and not open_ended):
                raise ValueError
            if gap := target // divisor - end:
                yield Run(None, end, gap)
            yield Run(source // divisor, target // divisor, -(-length // divisor))
            end = -(-(target + length) // divisor)
        if gap := -(-self._after.size(spelled) // divisor) - end:
            yield Run(None, end, gap)

    def _runs(self, spelled: str) -> Iterator[tuple[int, int, int]]:
        """A head stays with its key/value head, so the heads of each group move together."""
        before, after, source, target = self._before, self._after, 0, 0
        for name in spelled.split("+"):
            size, grown = before.size(name), after.size(name)
            groups = _groups(before, name)
            length, stride = size // groups, grown // _groups(after, name)
            if length == stride:
                groups, length = 1, size
            yield from ((source + i * length, target + i * stride, length) for i in range(groups))
            source, target = source + size, target + grown


def _groups(architecture: Architecture, axis: str) -> int:
    shared = architecture.axes.get("kv")
    return shared.units if shared and axis in ("q", "gated_q", "heads") else 1


def _integers(dtype: DType, values: tuple[int, ...]) -> Tensor:
    return constant(dtype, (len(values),), struct.pack(f"<{len(values)}{INTEGERS[dtype]}", *values))


def _repeated(dtype: DType, item: bytes, size: int) -> Tensor:
    length = min(size, BLANK_ITEMS)
    run, times = Supplied(dtype, (length,), partial(mul, item, length)), -(-size // length)
    return joined([run] * times, (length * times,))
