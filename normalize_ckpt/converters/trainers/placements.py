"""Which box of a DTensor one rank holds, from its placements and its place in the device mesh."""

from math import prod
from typing import Any, NamedTuple

from normalize_ckpt.formats.budget import MOST_AXES
from normalize_ckpt.formats.torch_tensors import kind_of, sizes_of
from normalize_ckpt.layout import Shape


class UnknownPlacementError(Exception):
    pass


class MeshSplit(NamedTuple):
    """The tensor's `axis` is sharded along `mesh_axis`. A strided split is made after those of
    the later mesh axes, which must have left `after` parts: so FSDP lies on tensor parallelism.
    """

    axis: int
    mesh_axis: int
    after: int | None


class ShardBox(NamedTuple):
    """`room` is the shape that the shard would have with its padding."""

    start: Shape
    shape: Shape
    room: Shape


def fields_of(record: Any) -> Any:
    """An object's attributes. Those in `__slots__` come second in a pair."""
    state = record.state
    return state[1] if type(state) is tuple else state


def splits_of(spec: Any) -> tuple[MeshSplit, ...]:
    if len(placements := spec.state["placements"]) > MOST_AXES:
        raise ValueError
    splits = []
    for mesh_axis, placement in enumerate(placements):
        if (kind := kind_of(placement)) == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise UnknownPlacementError(f"the placement {kind}")
        fields = placement.state
        axis, after = sizes_of((fields["dim"], fields.get("split_factor", 0)))
        splits.append(MeshSplit(axis, mesh_axis, after if kind == "_StridedShard" else None))
    for entry in (spec.state.get("shard_order") or ())[:MOST_AXES]:
        order = sizes_of(entry.args[1])
        if order != tuple(sorted(order)) and all(split.after is None for split in splits):
            raise UnknownPlacementError("a non-default shard_order")
    return tuple(splits)


def box_of(shape: Shape, splits: tuple[MeshSplit, ...], place: Shape, mesh: Shape) -> ShardBox:
    """As torch.chunk cuts: all parts are of one size, but the last are short or empty."""
    strided = [split for split in reversed(splits) if split.after is not None]
    for split in strided:
        later = (s for s in splits if s.axis == split.axis and s.mesh_axis > split.mesh_axis)
        if split.after != prod(mesh[s.mesh_axis] for s in later):
            raise UnknownPlacementError("a _StridedShard placement that interleaves its shards")
    start, sizes, room = [0] * len(shape), list(shape), list(shape)
    for axis, mesh_axis, _ in (*(split for split in splits if split.after is None), *strided):
        room[axis] = step = -(-sizes[axis] // mesh[mesh_axis])
        skipped = min(sizes[axis], step * place[mesh_axis])
        start[axis] += skipped
        sizes[axis] = min(step, sizes[axis] - skipped)
    return ShardBox(tuple(start), tuple(sizes), tuple(room))
