"""Undoes what mlx-lm does to a model's tensors, for whole models and for adapters."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from normalize_ckpt.converters.trainers.arranged import apart, rearranged
from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings import mlx
from normalize_ckpt.mappings.architectures import MOST_LAYERS
from normalize_ckpt.mappings.families import architecture_of, family_of
from normalize_ckpt.model import Model
from normalize_ckpt.tensors import Tensor, reshaped, strided

STACK = re.compile(r"(.+\.experts)\.((?:gate|up|down)_proj\.(?:weight|bias))")


def is_known(model: Model) -> bool:
    """Whether all that mlx-lm changes in this family is known."""
    tabled = model.model_type in (*mlx.CHANGED, *mlx.WRAPPERS) and family_of(model)
    return bool(tabled or model.model_type in mlx.ALIKE) and "model_file" not in model.config


def plain_name(name: str) -> str:
    for pattern, replacement in mlx.RESPELLED.items():
        name = re.sub(pattern, replacement, name)
    return name


def refuse_unknown(model: Model, path: Path, what: str, fix: str, names: Iterable[str]) -> None:
    """There is no going on if the tensors' `names` already show a change."""
    wrong = f"{path} is {what}, and what MLX changes in a {model.model_type} model is not known"
    if any(plain_name(name) != name for name in names):
        raise InputError(wrong, fix, "family-unread", [model.model_type])
    model.log.refuse_unless_allowed("family-unread", wrong, fix, [model.model_type])


def restored(model: Model, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some or all of the model's weights, with their names, shapes and values in Hugging Face's."""
    own = {new: t for name, tensor in tensors.items() for new, t in _matrices(name, tensor)}
    if not (architecture := architecture_of(model)):
        return own
    # mlx-lm adds 1 to the norms when it turns the convolutions, and also loads files with neither.
    raw = any(n.endswith("conv1d.weight") and t.shape[-1:] != (1,) for n, t in own.items())
    centred = raw or architecture.family.model_type in mlx.CENTRED
    return rearranged(architecture, mlx.arrangement_of(architecture.family), own, centred)


def _matrices(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Experts are stacked, and so are the heads of MLA's keys and values, the keys transposed."""
    name, shape = plain_name(name), tensor.shape
    if (stack := STACK.fullmatch(name)) and len(shape) > 1 and shape[0] <= MOST_LAYERS:
        for expert, part in enumerate(apart(tensor, [shape[1:]] * shape[0])):
            yield f"{stack[1]}.{expert}.{stack[2]}", part
    elif name.endswith(".embed_q.weight") and len(shape) == 3:
        heads, rank, size = shape
        turned = strided(tensor, (heads, size, rank), (rank * size, 1, size))
        yield name, reshaped(turned, (heads * size, rank))
    elif name.endswith(".unembed_out.weight") and len(shape) == 3:
        yield name, reshaped(tensor, (shape[0] * shape[1], shape[2]))
    else:
        yield name, tensor
