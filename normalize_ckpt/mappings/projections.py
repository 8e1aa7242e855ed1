"""Which weights are linear projections that may be quantized, and which of those go together."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from normalize_ckpt.dtypes import FLOATS
from normalize_ckpt.mappings.architectures import Architecture
from normalize_ckpt.mappings.families import architecture_of
from normalize_ckpt.mappings.language_models import ANY_TOWER, TOWER
from normalize_ckpt.mappings.names import LAYER_NUMBER, is_conv1d
from normalize_ckpt.mappings.packings import is_matrix
from normalize_ckpt.mappings.vllm.classes import LATENT_QUERIES, PLAIN, class_of
from normalize_ckpt.mappings.vllm.model_class import NEWEST_LAYOUT
from normalize_ckpt.mappings.vllm.splits import outputs_of
from normalize_ckpt.model import Model

# What vLLM fuses in any class that has these names. To fuse more than it does is harmless.
FUSING = PLAIN.renaming(LATENT_QUERIES, (r"\.in_proj_(qkv|z)\.", ".in_proj_qkvz."))
ONE_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
# Without a table: names that are a linear layer in any architecture, by the side that TP splits.
BY_OUTPUTS = r"""[qkv]_proj | qkv_proj | query_key_value | k?[qv]_[ab]_proj | kv_a_proj_with_mqa
    | (gate|up|gate_up)_proj | w[13] | fc1 | dense_h_to_4h"""
BY_INPUTS = r"o_proj | down_proj | w2 | fc2 | dense_4h_to_h | (attn|attention)\.(dense|out_proj)"
SURELY_LINEAR = re.compile(rf"(?x) .* (\.({BY_OUTPUTS}) | [._](?P<inputs>{BY_INPUTS})) \.weight")
# Small parts that steer the model, some of which vLLM builds unquantized whatever the config says.
# DeepSeek V4's wo_a goes to a kernel of its own, which would misread most schemes.
SPARED = re.compile(r"\b(mtp|indexer|compressor|router|wo_a)\.")
NARROW = 16  # a gate has fewer outputs than this for each head or expert, and no head is so small


class Projection(NamedTuple):
    """Those with the same `fused` become one matrix in vLLM, and share NVFP4's global scale.

    Those of a `unit` are quantized all or not at all. `outputs` are the sizes of the parts that the
    weight itself is fused from. Without a table, `split` is the axis that TP splits.
    """

    name: str
    fused: str
    unit: str
    outputs: tuple[int, ...]
    split: int | None = None


def projections_of(model: Model) -> list[Projection]:
    """In the order in which they are fused."""
    architecture = architecture_of(model)
    found = _from_table(architecture) if architecture else _from_names(model)
    weights = ((each, model.weights.get(each.name)) for each in found)
    usable = (each for each, w in weights if w and len(w.shape) == 2 and w.dtype in FLOATS)
    return [each for each in usable if not SPARED.search(each.name)]


def _from_table(architecture: Architecture) -> Iterator[Projection]:
    model_class = class_of(architecture, NEWEST_LAYOUT) or PLAIN
    renamed = cache(lambda stem: FUSING.renamed(model_class.renamed(stem)))

    @cache
    def is_gate(spelled: str) -> bool:
        """Its outputs are a few for each head or expert, or a few in all."""
        axes = (architecture.axes.get(name) for name in spelled.split("+"))
        return all(not a or (a.width < NARROW and "units" not in a.noun) for a in axes)

    for row in architecture.rows():
        if is_matrix(row) and row.layer is not None and not row.visual and not is_gate(row.axes[0]):
            fused = renamed(row.stem).replace("{layer}", str(row.layer))
            outputs = tuple(map(architecture.size, outputs_of(row.axes[0])))
            yield _projection(row.name, fused, outputs)


def _from_names(model: Model) -> Iterator[Projection]:
    renamed, depth = cache(FUSING.renamed), model.text_config.get("num_hidden_layers")
    for name, weight in model.weights.items():
        match, layer = SURELY_LINEAR.fullmatch(name), LAYER_NUMBER.search(name)
        if not match or not layer or is_tower(name) or is_conv1d(model, name[: -len(".weight")]):
            continue
        if type(depth) is not int or int(layer[1]) < depth:  # later ones are MTP layers
            fused = renamed(ONE_EXPERT.sub("{expert}", name))
            split = None if re.search(r"_a_proj", name) else int(bool(match["inputs"]))
            yield _projection(name, fused, weight.shape[:1])._replace(split=split)


def _projection(name: str, fused: str, outputs: tuple[int, ...]) -> Projection:
    if not (expert := ONE_EXPERT.search(name)):
        return Projection(name, fused, fused, outputs)
    return Projection(name, f"{fused} {expert[0]}", name[: expert.start()], outputs)


def is_tower(name: str) -> bool:
    return bool(TOWER.match(name) or ANY_TOWER.search(name))
