"""The ranks together, and what only shows across them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod

from normalize_ckpt.findings import some
from normalize_ckpt.layout import Shape, View
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.probe.memory import UntraceableError
from normalize_ckpt.probe.rank import TracedRank
from normalize_ckpt.trace import Header, Step, Trace


def joined_trace(
    weights: Mapping[str, Header], parallel: Parallel, ranks: Sequence[TracedRank]
) -> Trace:
    steps: dict[str, tuple[Step, ...]] = {}
    read: defaultdict[str, set[tuple[Shape, View]]] = defaultdict(set)
    for rank in ranks:
        steps |= rank.steps
    for gpu, (layout, own, *_) in enumerate(ranks):
        leader = ranks[gpu - gpu % parallel.tp].layout
        if odd := sorted(layout.keys() ^ leader.keys()):
            raise UntraceableError(f"only some ranks have {some(odd)}")
        for name, slot in layout.items():
            same_steps = not slot.pieces or own.get(name) == steps.get(name)
            if not same_steps or slot.dtype is not leader[name].dtype:
                raise UntraceableError(f"the ranks differ in how they compute {name}")
            for weight, piece in slot.pieces:
                read[weight].add((piece.shape, piece.source))
    # vLLM cuts its share out of a weight, and does not notice if that is too large.
    sizes = ((name, sum(prod(shape) for shape, _ in parts)) for name, parts in read.items())
    if cut := [name for name, size in sizes if size < prod(weights[name].shape)]:
        raise ValueError(f"it would use only part of {some(cut)}, larger than the config calls for")
    return Trace(weights, parallel, [rank.layout for rank in ranks], steps)
