"""Which box of a DTensor one rank holds, from its placements and its place in the device mesh."""

from math import prod
from typing import Any, NamedTuple

from normalize_ckpt.formats.budget import MOST_AXES
from normalize_ckpt.formats.torch_tensors import kind_of, sizes_of
from normalize_ckpt.layout import Shape


class UnknownPlacementError(Exception):
    pass


class MeshSplit(NamedTuple):
    """The tensor's `axis` is dealt out along `mesh_axis`. A strided cut is made after the cuts of
    the later mesh axes, which must have left `after` parts: so FSDP lies on tensor parallelism.
    """

    axis: int
    mesh_axis: int
    after: int | None


class Box(NamedTuple):
    """`room` is the shape that the shard would have with its padding."""

    start: Shape
    shape: Shape
    room: Shape


def fields_of(record: Any) -> Any:
    """An object's attributes. Those in `__slots__` come second in a pair."""
    state = record.state
    return state[1] if type(state) is tuple else state


def cuts_of(spec: Any) -> tuple[MeshSplit, ...]:
    if len(placements := spec.state["placements"]) > MOST_AXES:
        raise ValueError
    cuts = []
    for mesh_axis, placement in enumerate(placements):
        if (kind := kind_of(placement)) == "Replicate":
            continue
        if kind not in ("Shard", "_StridedShard"):
            raise UnknownPlacementError(f"the placement {kind}")
        fields = placement.state
        axis, after = sizes_of((fields["dim"], fields.get("split_factor", 0)))
        cuts.append(MeshSplit(axis, mesh_axis, after if kind == "_StridedShard" else None))
    for entry in (spec.state.get("shard_order") or ())[:MOST_AXES]:
        order = sizes_of(entry.args[1])
        if order != tuple(sorted(order)) and all(cut.after is None for cut in cuts):
            raise UnknownPlacementError("an order of its own for its mesh axes")
    return tuple(cuts)


def box_of(shape: Shape, cuts: tuple[MeshSplit, ...], place: Shape, mesh: Shape) -> Box:
    """As torch.chunk cuts: all parts are of one size, but the last are short or empty."""
    strided = [cut for cut in reversed(cuts) if cut.after is not None]
    for cut in strided:
        later = (c for c in cuts if c.axis == cut.axis and c.mesh_axis > cut.mesh_axis)
        if cut.after != prod(mesh[c.mesh_axis] for c in later):
            raise UnknownPlacementError("a strided placement that interleaves its shards")
    start, sizes, room = [0] * len(shape), list(shape), list(shape)
    for axis, mesh_axis, _ in (*(cut for cut in cuts if cut.after is None), *strided):
        room[axis] = step = -(-sizes[axis] // mesh[mesh_axis])
        skipped = min(sizes[axis], step * place[mesh_axis])
        start[axis] += skipped
        sizes[axis] = min(step, sizes[axis] - skipped)
    return Box(tuple(start), tuple(sizes), tuple(room))
