"""From the tensors as a trainer arranges them to the weights of a family's table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod

from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.flat import Flat
from normalize_ckpt.layout import Piece, Shape, View
from normalize_ckpt.mappings.architectures import MOST_LAYERS, Architecture, Row, squeezed
from normalize_ckpt.mappings.arrangements import GATED_NORM, TURNS, ZERO_CENTRED, Arrangement
from normalize_ckpt.tensors import (
    Elementwise,
    Gathered,
    Stored,
    Tensor,
    joined,
    mapped,
    reshaped,
    strided,
    transposed,
)

RIGHT_CONFIG = "use the config that these weights were trained with, or correct it with --set"


def apart(tensor: Tensor, shapes: Sequence[Shape], turns: int = 1) -> Iterator[Tensor]:
    """The tensors that have their rows in this one, each a share of them in each turn."""
    runs = [prod(shape) // turns for shape in shapes]
    flat, step = Flat(tensor.path, [tensor]) if isinstance(tensor, Stored) else None, sum(runs)
    for shape, run, start in zip(shapes, runs, accumulate([0, *runs]), strict=False):
        if flat:  # which stays a list of byte ranges, and needs no copying
            starts = range(start, turns * step, step or 1)
            yield flat.tensor(shape, (extent for at in starts for extent in flat.between(at, run)))
        elif turns == 1:
            yield reshaped(tensor, shape, start)
        else:
            yield reshaped(strided(tensor, (turns, run), (step, 1), start), shape)


def together(parts: Sequence[Tensor], shape: Shape, turns: int) -> Tensor:
    """The reverse of `apart`."""
    pieces, start, step = [], 0, prod(shape) // turns
    for part in parts:
        run = part.size // turns
        piece = Piece((turns, run), View(0, (run, 1)), View(start, (step, 1)))
        pieces.append((part, piece.simplified()))
        start += run
    return Gathered(parts[0].dtype, shape, tuple(pieces))


def rearranged(
    architecture: Architecture,
    arrangement: Arrangement,
    tensors: Mapping[str, Tensor],
    centred: bool,
) -> dict[str, Tensor]:
    """With `centred`, the trainer's norms store their gain less one. Its matrices are [out, in].

    A tensor that makes no weight keeps its name, and a weight that lacks a part is left out, so
    that both are reported as they are for any source.
    """
    family, weights, used = architecture.family, {}, set[str]()
    zero_centred = (family.language or family.model_type) in ZERO_CENTRED
    for row in architecture.rows(every_bias=True):
        name = row.stem.removeprefix(family.root).removeprefix(family.prefix)
        module, _, parameter = (
            (name, "", "") if name in arrangement.modules else name.rpartition(".")
        )
        prefix = "" if row.layer is None else arrangement.prefix
        entry = arrangement.modules.get(module, name)
        stacked = "{expert}" in entry and row.expert is None
        count = architecture.settings.number("num_experts", MOST_LAYERS) if stacked else 0
        found = [
            _present(tensors, prefix, entry, parameter, row.layer, expert)
            for expert in range(count) or [row.expert]
        ]
        if not all(found):
            continue
        used.update(*found)
        shape = row.shape[stacked:]
        made = [_matrix(architecture, row, module, shape, tensors, names) for names in found]
        weight = joined(made, row.shape) if stacked else made[0]
        if module.endswith("norm") and parameter == "weight":
            offset = centred - (zero_centred and module != GATED_NORM)
            weight = mapped(weight, Elementwise("add", offset) if offset else None)
        weights[row.name] = weight
    return {name: tensor for name, tensor in tensors.items() if name not in used} | weights


def _present(
    tensors: Mapping[str, Tensor], prefix: str, entry: str, parameter: str, *place: int | None
) -> list[str]:
    """The names of the first choice whose tensors are all there."""
    fields = dict(zip(("layer", "expert"), place, strict=True))
    for choice in entry.split(" | "):
        names = [(prefix + name).format(parameter, **fields) for name in choice.split(" + ")]
        if all(name in tensors for name in names):
            return names
    return []


def _matrix(
    architecture: Architecture,
    row: Row,
    module: str,
    shape: Shape,
    tensors: Mapping[str, Tensor],
    names: list[str],
) -> Tensor:
    parts, own = [tensors[name] for name in names], shape[:: -1 if row.inputs_first else 1]
    if len(parts) == 1 and shape == row.shape and not row.inputs_first:
        fits = squeezed(parts[0].shape) == squeezed(shape) and isinstance(parts[0], Stored)
        return replace(parts[0], shape=shape) if fits else parts[0]
    turns = architecture.settings.number(TURNS[module]) if module in TURNS else 1
    turns = own[0] // 2 if "pairs" in row.axes else turns
    alike = all((t.dtype, t.shape[1:]) == (parts[0].dtype, own[1:]) and t.shape for t in parts)
    if (
        not alike
        or sum(t.shape[0] for t in parts) != own[0]
        or any(t.shape[0] % turns for t in parts)
    ):
        found = " and ".join(
            f"{n} is {t.dtype.label}{list(t.shape)}" for n, t in zip(names, parts, strict=True)
        )
        message = f"{architecture.model.path}: {found}, but {row.name} needs {list(own)}"
        raise InputError(message, RIGHT_CONFIG, "shape-wrong", names)
    whole = together(parts, own, turns) if parts[1:] else parts[0]
    return transposed(whole) if row.inputs_first else whole
