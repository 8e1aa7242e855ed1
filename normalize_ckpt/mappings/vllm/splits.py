"""Which axes vLLM splits among the ranks of a stage, and which layers each stage gets."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

from normalize_ckpt.mappings.architectures import Axis
from normalize_ckpt.parallel import Parallel


class Share(NamedTuple):
    """A rank's part of an axis: `size` elements from `start`, in `room` that zeros fill up."""

    start: int
    size: int
    room: int


Split = Callable[[Axis, int, int], Share | None]


def whole(axis: Axis, rank: int, tp: int) -> Share:
    return Share(0, axis.size, axis.size)


def even(axis: Axis, rank: int, tp: int) -> Share | None:
    size = axis.size // tp
    return None if axis.units % tp else Share(size * rank, size, size)


def split_or_replicate(axis: Axis, rank: int, tp: int) -> Share | None:
    """KV heads under GQA: where ranks outnumber them, several ranks hold a copy of each."""
    if tp <= axis.units:
        return even(axis, rank, tp)
    return None if tp % axis.units else even(axis, rank // (tp // axis.units), axis.units)


def split_or_single(axis: Axis, rank: int, tp: int) -> Share | None:
    """Mamba's groups, which the ranks share only if there is just one."""
    return (whole if axis.units == 1 else even)(axis, rank, tp)


def padded(axis: Axis, rank: int, tp: int) -> Share | None:
    share = even(axis._replace(units=axis.units + -axis.units % 64), rank, tp)
    return share and share._replace(size=max(0, min(share.room, axis.size - share.start)))


def uneven(axis: Axis, rank: int, tp: int) -> Share | None:
    """The first ranks take one more."""
    each, more = divmod(axis.units, tp)
    size = each + (rank < more)
    return Share(rank * each + min(rank, more), size, size) if each else None


EACH_EXPERT = "each expert"  # the axis along which experts that are stored apart get stacked
WITHIN_EXPERT = ("expert", "pairs")
EVEN = """
    q gated_q full_q heads kv_unrepeated keys_values v o_groups ffn double_ffn shared layer_outputs
    keys values value_heads qkvz ba ssm ssm_heads vit_q vit_ffn projected merging"""
# Kimi's tower is whole on each rank unless TP divides its heads.
TOWER_OR_WHOLE = ("moon_q", "moon_ffn")
SPLITS: dict[str, Split] = {
    **dict.fromkeys((*EVEN.split(), *TOWER_OR_WHOLE, *WITHIN_EXPERT), even),
    **dict.fromkeys(("kv", "full_kv", "kv_heads"), split_or_replicate),
    **dict.fromkeys(("vocab", "layer_vocab"), padded),
    "states": split_or_single,
}
WITH_EP: dict[str, Split] = {
    **dict.fromkeys(WITHIN_EXPERT, whole),
    **dict.fromkeys((EACH_EXPERT, "stack"), uneven),
    "experts_evenly": even,
}


def outputs_of(spelled: str) -> list[str]:
    """The parts that vLLM sees in an axis such as `q+kv+kv`. What it does not split is one."""
    names = spelled.split("+")
    return names if SPLITS.keys() & names else [spelled]


def shares_of(axes: Mapping[str, Axis], parallel: Parallel, rank: int) -> dict[str, Share | None]:
    """None stands for an axis that cannot be split so."""
    splits = SPLITS | (WITH_EP if parallel.ep else {})
    if (heads := axes.get(TOWER_OR_WHOLE[0])) and heads.units % parallel.tp:
        splits |= dict.fromkeys(TOWER_OR_WHOLE, whole)
    return {name: splits.get(name, whole)(axis, rank, parallel.tp) for name, axis in _all(axes)}


def indivisible(axes: Mapping[str, Axis], parallel: Parallel) -> list[Axis]:
    shares = shares_of(axes, parallel, 0)
    return [axis for name, axis in _all(axes) if not shares[name]]


def _all(axes: Mapping[str, Axis]) -> list[tuple[str, Axis]]:
    return [*axes.items(), *([(EACH_EXPERT, axes["experts"])] if "experts" in axes else [])]


def stage_layers(layers: int, pp: int) -> list[range]:
    """Layers that are left over go to the stages before the last, which also has the head."""
    each, more = divmod(layers, pp)
    sizes = (each + (pp - 1 - more <= stage < pp - 1) for stage in range(pp))
    return [range(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
