"""The tensors of each GPU's files, from an architecture's table and a scheme."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, product
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Layout, Piece, Shape, Slot, View, corner, dense
from normalize_ckpt.mappings.architectures import Architecture, Axis, Row
from normalize_ckpt.mappings.vllm.schemes import AT_THE_START, FIRST_RANK_ONLY, FLOAT32, Scheme
from normalize_ckpt.mappings.vllm.splits import (
    EACH_EXPERT,
    WITHIN_EXPERT,
    Share,
    even,
    shares_of,
    stage_layers,
)
from normalize_ckpt.parallel import Parallel

ONE = Slot(DType.F32, (), constant=struct.pack("<f", 1))
SCALES = ("_k_scale", "_v_scale", "_q_scale", "_prob_scale")


class Serving(NamedTuple):
    """All that decides the layout, beside the architecture. `rounding` is that of the experts."""

    scheme: Scheme
    parallel: Parallel
    dtype: DType
    tied: bool
    rounding: int = 1


def rank_layouts(
    architecture: Architecture, serving: Serving, only: Sequence[int] = ()
) -> list[Layout]:
    """For all the ranks of each stage, or `only` these. The sizes must divide the architecture."""
    ranks = [Rank(architecture, serving, rank) for rank in only or range(serving.parallel.tp)]
    return [
        {name: rank.slot(rows) for name, rows in stacks.items()} | constants
        for stacks, constants in _stages(architecture, serving)
        for rank in ranks
    ]


def _stages(
    architecture: Architecture, serving: Serving
) -> Iterator[tuple[dict[str, list[Row]], Layout]]:
    """For each: the weights that go into each tensor, and the tensors that no weight goes into."""
    scheme, family, settings = serving.scheme, architecture.family, architecture.settings
    rows = [r for r in architecture.rows() if not (scheme.unused and scheme.unused(settings, r))]
    embedding, head = (row for row in rows if row.axes == ("vocab", "hidden"))
    stages = stage_layers(architecture.layers, serving.parallel.pp)

    @cache
    def renamed(stem: str) -> str:
        for pattern, replacement in scheme.renames:
            stem = re.sub(pattern, replacement, stem)
        return stem

    def is_on(row: Row, stage: int) -> bool:
        if row.layer is not None and not row.visual:
            return row.layer in stages[stage]
        start = row.visual or re.search(AT_THE_START, row.stem)
        return bool(re.match(scheme.everywhere, row.stem)) or stage == (0 if start else last)

    last = len(stages) - 1
    for stage, layers in enumerate(stages):
        stacks: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if is_on(row, stage):
                stacks[renamed(row.stem).replace("{layer}", str(row.layer))].append(row)
        if serving.tied and (
            names := {renamed(embedding.stem), renamed(head.stem)} & stacks.keys()
        ):
            first, *others = sorted(names)  # a tensor with two names is stored under the first
            stacks[first] = [embedding]
            for name in others:
                del stacks[name]
        attention = renamed(family.root + family.prefix) + scheme.scales
        scales = (f"{attention}.{scale}".format(layer=i) for i in layers for scale in SCALES)
        yield stacks, dict.fromkeys(scales, ONE)


class Rank:
    """One rank of each stage. The geometry is worked out once for all the layers."""

    def __init__(self, architecture: Architecture, serving: Serving, rank: int) -> None:
        self._architecture, self._serving, self._rank = architecture, serving, rank
        self._shares: dict[str, Share] = {}
        for name, share in shares_of(architecture.axes, serving.parallel, rank).items():
            assert share, name
            spare = -share.room % serving.rounding if name in WITHIN_EXPERT else 0
            self._shares[name] = share._replace(room=share.room + spare)
        self._geometry = cache(self._find_geometry)

    def slot(self, rows: Sequence[Row]) -> Slot:
        """`rows` are fused along their outputs, and their experts stacked."""
        first, parallel = rows[0], self._serving.parallel
        dtype = DType.F32 if re.search(FLOAT32, first.stem) else self._serving.dtype
        parts = (row._replace(name="", gguf="", layer=None) for row in rows if not row.expert)
        shape, places = self._geometry(tuple(parts))
        if self._rank and not parallel.ep and re.search(FIRST_RANK_ONLY, first.stem):
            return Slot(dtype, shape)
        pieces = ((r.name, p) for r in rows for p in places.get((r.stem, r.expert), ()))
        if first.expert is not None:  # in the order in which they are written
            pieces = (pair for pair in sorted(pieces, key=lambda pair: pair[1].target.offset))
        return Slot(dtype, shape, tuple(pieces))

    def _find_geometry(
        self, parts: tuple[Row, ...]
    ) -> tuple[Shape, dict[tuple[str, int | None], list[Piece]]]:
        """The tensor's shape, and the pieces that each part of each expert has in it."""
        cuts = [[self._cut(row, axis) for axis in row.axes] for row in parts]
        order = list(range(len(parts[0].axes)))
        if parts[0].inputs_first:
            order[-2:] = order[:-3:-1]
        rooms = [[sum(share.room for share in own[axis]) for axis in order] for own in cuts]
        tops = list(accumulate((room[0] for room in rooms), initial=0))
        shape = (tops[-1], *rooms[0][1:])
        experts: Sequence[int | None] = [None]
        if parts[0].expert is not None:
            start, size, _ = self._shares[EACH_EXPERT]
            experts = range(start, start + size)
        places = {}
        for row, own, top in zip(parts, cuts, tops, strict=False):
            pieces = list(_pieces(row.shape, own, order, shape, top))
            for i, expert in enumerate(experts):
                shift = i * shape[0] * dense(shape)[0]
                places[row.stem, expert] = [piece.moved(shift) for piece in pieces]
        return (shape if experts == [None] else (len(experts), *shape)), places

    def _cut(self, row: Row, spelled: str) -> list[Share]:
        """This rank's shares of an axis that may be several, one after the other."""
        size, names = self._architecture.size, spelled.split("+")
        if len(names) > 1 and re.match(self._serving.scheme.chunked, row.stem):
            chunk = even(Axis(size(spelled), 1, ""), self._rank, self._serving.parallel.tp)
            assert chunk
            return [chunk]
        shares = (self._shares.get(name) or Share(0, size(name), size(name)) for name in names)
        starts = accumulate(map(size, names), initial=0)
        return [s._replace(start=s.start + at) for s, at in zip(shares, starts, strict=False)]


def _pieces(
    weight: Shape, cuts: list[list[Share]], order: list[int], tensor: Shape, top: int
) -> Iterator[Piece]:
    """`order` has the weight's axis for each of the tensor's."""
    placed = [zip(cut, accumulate((s.room for s in cut), initial=0), strict=False) for cut in cuts]
    for box in product(*placed):
        source = corner(weight, [share.start for share, _ in box])
        starts = [box[axis][1] for axis in order]
        piece = Piece(
            tuple(box[axis][0].size for axis in order),
            View(source.offset, tuple(source.strides[axis] for axis in order)),
            corner(tensor, [starts[0] + top, *starts[1:]]),
        )
        if 0 not in piece.shape:
            yield piece.simplified()
