"""Adapters that have projections apart where the base has them fused, or the reverse."""

import re
from collections.abc import Iterator
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from normalize_ckpt.converters.adapters.settings import THROUGH_PEFT
from normalize_ckpt.converters.adapters.targets import Targets
from normalize_ckpt.converters.repairs.vendor import tower_qkv
from normalize_ckpt.converters.trainers.translate import permuted
from normalize_ckpt.layout import Piece, View
from normalize_ckpt.mappings.vendors import TOWER
from normalize_ckpt.tensors import Delta, Gathered, Tensor, joined, reshaped, with_delta

QKV = ("q_proj", "k_proj", "v_proj")
# Projections whose rows are those of their parts, one after another.
FUSED = {"qkv_proj": QKV, "W_pack": QKV, "gate_up_proj": ("gate_proj", "up_proj")}
# The model types that are known to fuse them so. Others go head by head, or put V before K.
IN_ORDER = (
    "phi3", "phi3_v", "phi4_multimodal", "phi4mm", "glm", "glm4", "glm4v", "glm4v_text", "baichuan",
)  # fmt: skip
OTHERWISE_FUSED = dict.fromkeys(("query_key_value", "c_attn", "wqkv", "Wqkv", "qkv"), QKV)
# Weights whose first rows Tinker trains as these projections, in Qwen3.5 and in Nemotron-H.
LEADING = {
    "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
    "in_proj": ("gate_proj", "x_proj"),
}
ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+")


class Place(NamedTuple):
    """So many `rows` of an adapter's outputs, from `source` on, belong to the base's `module`.

    There they start at `target`, among `height` in all. If they make up some `paired` heads, the
    base has them in the order that pairs neighbours for RoPE.
    """

    module: str
    source: int
    target: int
    rows: int
    height: int
    paired: int = 0

    def of(self, tensor: Tensor) -> Tensor:
        """Its share of a vector or a matrix that has a row for each of the adapter's outputs."""
        if self.rows == tensor.shape[0]:
            return permuted(tensor, self.paired) if self.paired else tensor
        rest = tensor.shape[1:]
        return reshaped(tensor, (self.rows, *rest), self.source * prod(rest))

    def padded(self, share: Tensor) -> Tensor:
        """With zeros for the module's other rows."""
        if self.rows == self.height:
            return share
        rest = share.shape[1:]
        piece = Piece((share.size,), View(0, (1,)), View(self.target * prod(rest), (1,)))
        return Gathered(share.dtype, (self.height, *rest), ((share, piece),))

    def changed(self, weight: Tensor, delta: Delta) -> Tensor:
        """One delta on the whole weight can be served unmerged. DoRA must spare the other rows."""
        if self.rows == self.height or not delta.magnitude:
            return with_delta(weight, delta._replace(up=self.padded(delta.up)))
        edges, width = (0, self.target, self.target + self.rows, self.height), weight.shape[1]
        above, own, below = (
            reshaped(weight, (b - a, width), a * width) for a, b in pairwise(edges)
        )
        return joined([t for t in (above, with_delta(own, delta), below) if t.size], weight.shape)


def places(targets: Targets, module: str, outputs: int) -> list[Place]:
    """For a module that the base lacks. Empty if that is not because of fusion."""
    parent, _, leaf = module.rpartition(".")
    if (one := ONE_EXPERT.fullmatch(parent)) and (stack := targets.find(f"{one[1]}.down_proj")):
        why = f"the adapter has a module for each expert, and the base stacks them as in {stack}"
        raise targets.refusal(why, "give a base with a weight for each expert, as in training")
    search = _apart if leaf in FUSED else _within
    found = list(_in_tower(targets, parent, leaf)) or list(search(targets, parent, leaf))
    found = found or list(_leading(targets, parent, leaf))
    if found and (rows := sum(place.rows for place in found)) != outputs:
        raise targets.refusal(f"{module} has {outputs} outputs, and {rows} in the base")
    if twice := [place.module for place in found if place.module in targets.adapter.modules]:
        why = f"it changes both {module} and {twice[0]}, which have the same rows"
        raise targets.refusal(why, "keep the tensors of one of the two forms")
    return found


def _apart(targets: Targets, parent: str, leaf: str) -> Iterator[Place]:
    start = 0
    for module in (f"{parent}.{part}" for part in FUSED[leaf]):
        if name := targets.find(f"{module}.weight"):
            rows = sum(targets.model.weights[name].shape[:1])
            yield Place(module, start, 0, rows, rows)
            start += rows


def _leading(targets: Targets, parent: str, leaf: str) -> Iterator[Place]:
    """Only the adapter's own factors say how many rows each projection has."""
    for fused, parts in LEADING.items() if targets.adapter.trainer else ():
        if leaf not in parts or not (name := targets.find(f"{parent}.{fused}.weight")):
            continue
        ups = [targets.adapter.modules.get(f"{parent}.{part}", {}).get("up") for part in parts]
        rows = [sum(up.shape[:1]) if up else 0 for up in ups]
        height, own = sum(targets.model.weights[name].shape[:1]), parts.index(leaf)
        if not all(rows) or sum(rows) > height or (sum(rows) < height and fused != "in_proj"):
            raise targets.refusal(
                f"its {', '.join(parts)} have {rows} of the {height} rows of {name}"
            )
        yield Place(f"{parent}.{fused}", 0, sum(rows[:own]), rows[own], height)


def _within(targets: Targets, parent: str, leaf: str) -> Iterator[Place]:
    model = targets.model
    for fused, parts in (FUSED | OTHERWISE_FUSED).items():
        if leaf not in parts or not (name := targets.find(f"{parent}.{fused}.weight")):
            continue
        heads = model.text_config.get("num_attention_heads", 0)
        kv_heads = model.text_config.get("num_key_value_heads") or heads
        shares = (heads, kv_heads, kv_heads) if parts == QKV else (1, 1)
        known = all(type(share) is int and share > 0 for share in shares)
        if not known or fused not in FUSED or model.model_type not in IN_ORDER:
            why = f"the base fuses {leaf} into {name}, in an order of rows that we do not know"
            raise targets.refusal(why, f"give a base that has {leaf} apart, or {THROUGH_PEFT}")
        unit = sum(model.weights[name].shape[:1]) // sum(shares)
        start, stop = list(pairwise([0, *accumulate(shares)]))[parts.index(leaf)]
        yield Place(f"{parent}.{fused}", 0, start * unit, (stop - start) * unit, sum(shares) * unit)


def _in_tower(targets: Targets, parent: str, leaf: str) -> Iterator[Place]:
    if leaf not in QKV or not TOWER.match(parent) or not (found := tower_qkv(targets.model)):
        return
    fused, heads = found
    height = sum(targets.model.weights[targets.require(f"{parent}.{fused}.weight")].shape[:1])
    if height and not height % (6 * heads):
        rows, index = height // 3, QKV.index(leaf)
        yield Place(f"{parent}.{fused}", 0, index * rows, rows, height, heads * (leaf != "v_proj"))
