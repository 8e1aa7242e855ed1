"""The tensors of each GPU's files, from an architecture's table and vLLM's model class."""

import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, product
from math import prod
from operator import mul
from typing import NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Layout, Piece, Shape, Slot, Stacked, View, corner, dense, whole
from normalize_ckpt.mappings.architectures import Architecture, Axis, Row
from normalize_ckpt.mappings.packings import WHOLE, stored_patterns
from normalize_ckpt.mappings.vllm.model_class import AT_THE_START, FIRST_RANK_ONLY, ModelClass
from normalize_ckpt.mappings.vllm.quantized import Held, Holding
from normalize_ckpt.mappings.vllm.splits import (
    EACH_EXPERT,
    WITHIN_EXPERT,
    Share,
    even,
    outputs_of,
    shares_of,
    stage_layers,
)
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.trace import NEGATIVE_EXP, Step

ONE = Slot(DType.F32, (), constant=struct.pack("<f", 1))
ATTENDS = {"q", "full_q"}  # a layer with one of these axes has attention
SCALES = ("_k_scale", "_v_scale", "_q_scale", "_prob_scale")


class Serving(NamedTuple):
    """All that decides the layout, beside the architecture. `rounding` is that of the experts."""

    model_class: ModelClass
    parallel: Parallel
    dtype: DType
    tied: bool
    rounding: int = 1
    holding: Holding | None = None
    divide: Callable[[int, int], list[range]] = stage_layers


def rank_layouts(architecture: Architecture, serving: Serving) -> list[Layout]:
    """For all the ranks of each stage. The sizes must divide the architecture."""
    return _layouts(architecture, serving, serving.parallel.tp)


def stage_bytes(architecture: Architecture, serving: Serving) -> list[int]:
    """On the first rank of each, which is the fullest."""
    layouts = _layouts(architecture, serving, 1)
    return [sum(slot.nbytes for slot in layout.values()) for layout in layouts]


def _layouts(architecture: Architecture, serving: Serving, count: int) -> list[Layout]:
    names = cache(_names)  # so that the ranks share them
    ranks = [Rank(architecture, serving, rank, names) for rank in range(count)]
    return [
        {name: rank.slot(rows) for name, rows in stacks.items()} | constants | rank.maps(stacks)
        for stacks, constants in _stages(architecture, serving)
        for rank in ranks
    ]


def steps_of(layouts: Iterable[Layout]) -> dict[str, tuple[Step, ...]]:
    return {name: NEGATIVE_EXP for layout in layouts for name in layout if name.endswith(".A")}


def _stages(
    architecture: Architecture, serving: Serving
) -> Iterator[tuple[dict[str, list[Row]], Layout]]:
    """For each: the patterns that go into each tensor, and the scales of its attention."""
    model_class, family, settings = serving.model_class, architecture.family, architecture.settings
    holding, renamed = serving.holding, cache(model_class.renamed)
    stored = stored_patterns(architecture)
    listed = holding.rows(stored) if holding else stored
    rows = [r for r in listed if not (model_class.unused and model_class.unused(settings, r))]
    embedding, head = (row for row in rows if row.axes == ("vocab", "hidden"))
    stages = serving.divide(architecture.layers, serving.parallel.pp)
    prefix = family.root + family.prefix
    attending = {row.layer for row in rows if ATTENDS.intersection(row.axes)}

    @cache
    def name_of(stem: str, layer: int | None) -> str:
        moved = model_class.in_layer(settings, layer) if stem.startswith(prefix) else model_class
        return (renamed if moved is model_class else moved.renamed)(stem).replace(
            "{layer}", str(layer)
        )

    def is_on(row: Row, stage: int) -> bool:
        if row.layer is not None and not row.visual:
            return row.layer in stages[stage]
        if (
            model_class.tower_everywhere
            if row.visual
            else re.match(model_class.everywhere, row.stem)
        ):
            return True
        return stage == (0 if row.visual or re.search(AT_THE_START, row.stem) else last)

    last = len(stages) - 1
    for stage, layers in enumerate(stages):
        stacks: defaultdict[str, list[Row]] = defaultdict(list)
        for row in rows:
            if is_on(row, stage):
                stacks[name_of(row.stem, row.layer)].append(row)
        for fused in stacks.values():  # Gemma 4 may use its keys as values too
            if len(fused) == 2 and ".k_proj." in fused[1].stem:
                fused.append(fused[1]._replace(stem=fused[1].stem.replace(".k_", ".v_")))
        names = {renamed(embedding.stem), renamed(head.stem)} & stacks.keys()
        if serving.tied and names:
            first, *others = sorted(names)  # a tensor with two names is stored under the first
            stacks[first] = [embedding]
            for name in others:
                del stacks[name]
        scales = Layout()
        for i in attending.intersection(layers) if model_class.scales else ():
            slots = dict.fromkeys(SCALES, ONE)
            if holding:
                slots |= holding.attention(architecture, prefix.format(layer=i), serving.dtype)
            attention = name_of(prefix, i) + model_class.scales
            scales |= {f"{attention}.{name}": slot for name, slot in slots.items()}
        yield stacks, scales


class Run(NamedTuple):
    """`size` items of a weight's axis from `start`, which go to every `step`th place from `at`."""

    start: int
    size: int
    at: int
    step: int = 1


class AxisShard(NamedTuple):
    runs: list[Run]
    room: int


Owners = tuple[tuple[int, int | None], ...]  # of each piece: one of the fused rows, and an expert
Names = tuple[str, ...]


def _names(patterns: Names, owners: Owners) -> Names:
    return tuple(patterns[row].replace("{expert}", str(expert)) for row, expert in owners)


class Rank:
    """One rank of each stage. The geometry is worked out once for all the layers."""

    def __init__(
        self, architecture: Architecture, serving: Serving, rank: int, names: Callable[..., Names]
    ) -> None:
        self._architecture, self._serving, self._rank = architecture, serving, rank
        self._names = names
        self._shares: dict[str, Share] = {}
        for name, share in shares_of(architecture.axes, serving.parallel, rank).items():
            assert share, name
            spare = -share.room % serving.rounding if name in WITHIN_EXPERT else 0
            self._shares[name] = share._replace(room=share.room + spare)
        self._geometry = cache(self._find_geometry)

    def slot(self, rows: Sequence[Row]) -> Slot:
        """`rows` are fused along their outputs, and their experts stacked."""
        first, parallel, holding = rows[0], self._serving.parallel, self._serving.holding
        held = (holding and holding.held(first)) or Held()
        usual = (
            DType.F32
            if re.search(self._serving.model_class.float32, first.stem)
            else self._serving.dtype
        )
        dtype = held.dtype or usual
        if held.single:  # each part overwrites the one before, and they are loaded by name
            _, last = max((row.name, row.stem) for row in rows)
            rows = [row for row in rows if row.stem == last]
            rows = [r._replace(axes=("1",)) if r.divisors == (WHOLE,) else r for r in rows]
        parts = tuple(row._replace(name="", gguf="", layer=None) for row in rows)
        shape, owners, places = self._geometry(parts)
        elsewhere = self._rank and not parallel.ep and re.search(FIRST_RANK_ONLY, first.stem)
        if elsewhere or not first.name:
            return Slot(dtype, shape)
        pieces = Stacked(self._names(tuple(row.name for row in rows), owners), places)
        return Slot(dtype, shape, pieces if first.experts else tuple(pieces))

    def maps(self, names: Iterable[str]) -> Layout:
        """Beside each stack among `names`: every expert's place on this rank, or -1."""
        parallel = self._serving.parallel
        if not (self._serving.model_class.maps_experts and parallel.ep and parallel.tp > 1):
            return {}
        start, size, _ = self._shares[EACH_EXPERT]
        total = self._architecture.axes["experts"].units
        places = (i - start if start <= i < start + size else -1 for i in range(total))
        slot = Slot(DType.I32, (total,), constant=struct.pack(f"<{total}i", *places))
        modules = (name.partition(".w13_")[0] for name in names if ".w13_" in name)
        return {f"{module}._expert_map": slot for module in modules}

    def _find_geometry(self, rows: tuple[Row, ...]) -> tuple[Shape, Owners, tuple[Piece, ...]]:
        """The tensor's shape, and its pieces in the order in which they are written."""
        if not rows[0].axes:
            return (), tuple((i, None) for i in range(len(rows))), (whole(()),) * len(rows)
        parts = list({row.stem: row for row in rows}.values())
        shards = [[self._axis_shard(row, axis) for axis in range(len(row.axes))] for row in parts]
        order, along = list(range(len(parts[0].axes))), parts[0].outputs
        if parts[0].inputs_first:
            order[-2:] = order[:-3:-1]
        rooms = [[own[axis].room for axis in order] for own in shards]
        tops = list(accumulate((room[along] for room in rooms), initial=0))
        shape = (*rooms[0][:along], tops[-1], *rooms[0][along + 1 :])
        firsts = {
            row.stem: [
                self._turned(row, piece).simplified().moved(top * dense(shape)[along])
                for piece in _pieces(row.shape, own, order, shape)
            ]
            for row, own, top in zip(parts, shards, tops, strict=False)
        }
        if not parts[0].experts:
            found = [((i, None), piece) for i, row in enumerate(rows) for piece in firsts[row.stem]]
            return shape, tuple(owner for owner, _ in found), tuple(piece for _, piece in found)
        start, size, _ = self._shares[EACH_EXPERT]
        stacked = [
            ((i, expert), piece.moved((expert - start) * prod(shape)))
            for i, row in enumerate(rows)
            for expert in row.experts
            if start <= expert < start + size
            for piece in firsts[row.stem]
        ]
        stacked.sort(key=lambda pair: pair[1].target.offset)
        # A single value takes no axis, unless it stands for a gate that the experts do not have.
        single = shape == (1,) and parts[0].axes != ("expert",)
        owners, places = tuple(own for own, _ in stacked), tuple(piece for _, piece in stacked)
        return (size, *(() if single else shape)), owners, places

    def _turned(self, row: Row, piece: Piece) -> Piece:
        """From RoPE pairs side by side to the two halves of each head, if the class does that."""
        each_row = row.axes[0] in ("q", "kv") and row.divisors[:1] in ((), (1,))
        if not each_row or not re.search(self._serving.model_class.unpairs, row.stem):
            return piece
        (rows, *rest), (read, (a, *source)), (written, (b, *target)) = piece
        half = self._architecture.axes["q"].width // 2
        return Piece(
            (rows // half // 2, 2, half, *rest),
            View(read, (2 * half * a, a, 2 * a, *source)),
            View(written, (2 * half * b, half * b, b, *target)),
        )

    def _axis_shard(self, row: Row, axis: int) -> AxisShard:
        """Where this rank's items along one axis of a weight or a component go."""
        shares, holding = self._shares_along(row, row.axes[axis]), self._serving.holding
        divisor = row.divisors[axis] if row.divisors else 1
        if divisor == WHOLE:  # fused outputs get one each, even if the checkpoint has one for all
            return AxisShard([Run(0, 1, i) for i in range(len(shares))], len(shares))
        refined = holding.refined if holding and divisor > 1 and row.of_experts else 0
        unit, runs, room = refined or divisor, list[Run](), 0
        repeats = divisor // unit
        for share in shares:
            start, size = share.start // unit, -(-share.size // unit)
            runs += (
                Run((start + i) // repeats, len(range(i, size, repeats)), room + i, repeats)
                for i in range(repeats)
            )
            room += -(-share.room // unit)
        return AxisShard(runs, room)

    def _shares_along(self, row: Row, spelled: str) -> list[Share]:
        """This rank's shares of an axis that may be several, one after the other."""
        size, names = self._architecture.size, outputs_of(spelled)
        if re.search(self._serving.model_class.unsplit, row.stem):
            return [Share(0, size(spelled), size(spelled))]
        if len(names) > 1 and re.match(self._serving.model_class.chunked, row.stem):
            chunk = even(Axis(size(spelled), 1, ""), self._rank, self._serving.parallel.tp)
            assert chunk
            return [chunk]
        shares = (self._shares.get(name) or Share(0, size(name), size(name)) for name in names)
        starts = accumulate(map(size, names), initial=0)
        return [s._replace(start=s.start + at) for s, at in zip(shares, starts, strict=False)]


def _pieces(
    weight: Shape, shards: list[AxisShard], order: list[int], tensor: Shape
) -> Iterator[Piece]:
    """`order` has the weight's axis for each of the tensor's."""
    for box in product(*(shard.runs for shard in shards)):
        runs = [box[axis] for axis in order]
        source = corner(weight, [run.start for run in box])
        target = corner(tensor, [run.at for run in runs])
        piece = Piece(
            tuple(run.size for run in runs),
            View(source.offset, tuple(source.strides[axis] for axis in order)),
            View(target.offset, tuple(map(mul, target.strides, (run.step for run in runs)))),
        )
        if 0 not in piece.shape:
            yield piece
