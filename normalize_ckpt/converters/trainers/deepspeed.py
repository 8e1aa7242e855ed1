"""DeepSpeed ZeRO: the weights are the optimizer's float32 copy, flattened and sharded by rank."""

import re
from collections import defaultdict
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

from normalize_ckpt.converters.trainers.checkpoint import Checkpoint
from normalize_ckpt.converters.trainers.chunks import misfit
from normalize_ckpt.converters.trainers.folders import (
    home_of,
    matching,
    rank_files,
    require_all,
    several,
)
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.formats.budget import bytes_in
from normalize_ckpt.formats.checksums import inside
from normalize_ckpt.formats.flat import Flat
from normalize_ckpt.formats.refusals import expecting, unsupported
from normalize_ckpt.formats.state_dicts import find_state_dict
from normalize_ckpt.formats.torch_file import TorchFile, read_torch_file
from normalize_ckpt.formats.torch_tensors import is_weight, name_of, sizes_of
from normalize_ckpt.layout import Shape
from normalize_ckpt.mappings.names import unwrapped
from normalize_ckpt.tensors import Tensor

STATES = re.compile(r".*mp_rank_(\d+)_(?:model|optim)_states\.pt")
OPTIMIZER = re.compile(r"((?:bf16_)?zero_pp_rank_)(\d+)_mp_rank_00_optim_states\.pt")
SPLIT_MODEL = re.compile(r"layer_\d+-model.*\.pt|.*expert_\d+_mp_rank.*\.pt")
STEP = re.compile(r"global_step\d+")
WHOLE_MODEL = "mp_rank_00_model_states.pt"  # stages 0 to 2
RANK_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"  # stage 3
BY_GROUP, BY_PARAMETER = "single_partition_of_fp32_groups", "fp32_flat_groups"
SPLIT = "it was saved with tensor, pipeline or expert parallelism"
GATHER = "save the model from the training run, with its weights gathered"
Shapes = dict[str, Shape]


def read_deepspeed(folder: Path) -> Checkpoint | None:
    if not (step := _step_in(folder)):
        return None
    states, optimizers = matching(step, STATES), matching(step, OPTIMIZER)
    if any(int(match[1]) for match in states) or matching(step, SPLIT_MODEL):
        raise unsupported(step, SPLIT, GATHER)
    stage_3 = any(match[0].startswith("zero") and "model" in match[0] for match in states)
    first = step / (RANK_MODEL.format(0) if stage_3 else WHOLE_MODEL)
    home = home_of(step) if step == folder else folder
    if not optimizers and first.name == WHOLE_MODEL:
        tensors = _module(read_torch_file(first))
        message = f"read the weights from {first.name}, as {step.name} has no optimizer states"
        note = Finding("master-copy-absent", message, (first.name,))
        return Checkpoint("a DeepSpeed checkpoint", [first], tensors, home, findings=(note,))
    prefixes = sorted({match[1] for match in optimizers}) or ["zero_pp_rank_"]
    if len(prefixes) > 1:
        raise several(step, "checkpoints", prefixes)
    template = f"{prefixes[0]}{{}}_mp_rank_00_optim_states.pt"
    if not optimizers:
        require_all(step, [step / template.format(0)])
    paths = _optimizer_files(step, template, [int(match[2]) for match in optimizers])
    model = read_torch_file(require_all(step, [first])[0], bytes_in(step / m[0] for m in states))
    with expecting(first, "its list of parameters"):
        tensors, used = _read_zero(model, paths)
    return Checkpoint("a DeepSpeed ZeRO checkpoint", [*used, *paths], tensors, home, True)


def _step_in(folder: Path) -> Path | None:
    """The folder with the states: this one, the one that `latest` names, or the only step."""
    if matching(folder, STATES):
        return folder
    steps = [match[0] for match in matching(folder, STEP) if matching(folder / match[0], STATES)]
    if (latest := folder / "latest").is_file():
        with open_binary(latest) as file:
            tag = file.read(80).decode(errors="replace").strip()
        if tag.isprintable() and matching(folder / inside(latest, tag), STATES):
            return folder / tag
        if steps or STEP.fullmatch(tag):
            there = f"give {some(steps)} as the source, or " if steps else ""
            message = f"{latest} names {tag}, but {folder} has no state files for that step"
            raise InputError(message, f"{there}copy {tag}/ here", "shard-missing", [tag])
    if len(steps) > 1:
        raise several(folder, "steps", steps, "give one of them as the source")
    return folder / steps[0] if steps else None


def _optimizer_files(step: Path, template: str, ranks: list[int]) -> list[Path]:
    file = read_torch_file(step / template.format(min(ranks)))
    with expecting(file.path, "the optimizer's state"):
        state = file.root["optimizer_state_dict"]
        counts = state["partition_count"]
        worlds = set(map(_number, counts if type(counts) is list else [counts]))
        if len(worlds) != 1 or state.get("ds_zero_partition_groups"):
            raise unsupported(step, SPLIT, GATHER)
    if max(ranks) >= (world := worlds.pop()):
        saves = [template.format(min(ranks)), template.format(max(ranks))]
        fix = f"{saves[0]} is one of {world} files; move away the files of other checkpoints"
        raise several(step, "checkpoints", saves, fix)
    return rank_files(step, template, world)


def _number(value: Any) -> int:
    return sizes_of([value])[0]


def _shapes(listed: dict[Any, Any] | None) -> Shapes:
    return {name_of(name): sizes_of(shape) for name, shape in (listed or {}).items()}


def _module(file: TorchFile) -> dict[str, Tensor]:
    with expecting(file.path, "the model's state"):
        older = {"model": file.root.get("mp_world_size", 1)}
        degrees = file.root.get("checkpoint_parallel_dimensions", older).values()
        if (module := file.root["module"]) is None or any(degree != 1 for degree in degrees):
            raise unsupported(file.path, SPLIT, GATHER)
    records = find_state_dict(file.budget, module, is_weight)
    return {name: file.tensor(name, record) for name, record in records.items()}


def _read_zero(model: TorchFile, paths: list[Path]) -> tuple[dict[str, Tensor], list[Path]]:
    """The tensors, and the files of model states that they need."""
    step, root, used = model.path.parent, model.root, [model.path]
    groups = _groups(root["param_shapes"])
    partitions, state = [], {}
    for path in paths:
        file = read_torch_file(path)
        with expecting(path, "the optimizer's state"):
            state = file.root["optimizer_state_dict"]
            flats = state[BY_PARAMETER if BY_PARAMETER in state else BY_GROUP]
            partitions.append([file.tensor("a partition", flat) for flat in _listed(flats)])
    if BY_PARAMETER in state:
        shapes = {name: shape for group in groups for name, shape in group.items()}
        tensors = dict(_by_parameter(step, shapes, [Flat(step, flats) for flats in partitions]))
        if frozen := _shapes(root.get("frozen_param_shapes")):
            used = rank_files(step, RANK_MODEL, len(paths))
            tensors |= _frozen(step, frozen, used)
    else:
        gaps = state.get("param_alignment_paddings") or [[0] * len(group) for group in groups]
        tensors = {}
        for shapes, after, *parts in zip(groups, gaps, *partitions, strict=True):
            tensors |= _by_group(step, shapes, after, Flat(step, parts), len(paths))
    return _completed(model, tensors, BY_PARAMETER in state), used


def _groups(listed: Any) -> list[Shapes]:
    groups: list[Shapes] = []
    seen: set[str] = set()
    for shapes in map(_shapes, _listed(listed)):
        if not seen.isdisjoint(shapes):
            raise ValueError
        seen.update(shapes)
        groups.append(shapes)
    return groups


def _listed(value: Any) -> list[Any]:
    """Early versions had one group, and no list."""
    return value if type(value) is list else [value]


def _by_group(
    step: Path, shapes: Shapes, gaps: list[int], flat: Flat, world: int
) -> Iterator[tuple[str, Tensor]]:
    """Stages 1 and 2: a group's parameters follow one another, and the ranks cut the whole run."""
    sizes = [prod(shape) + _number(gap) for shape, gap in zip(shapes.values(), gaps, strict=True)]
    if not 0 <= flat.size - sum(sizes) < 2 * world:  # a group is padded to that multiple
        raise _miscounted(step, shapes, flat.size, sum(sizes))
    offset = 0
    for (name, shape), size in zip(shapes.items(), sizes, strict=True):
        yield name, flat.tensor(shape, flat.between(offset, prod(shape)))
        offset += size


def _by_parameter(step: Path, shapes: Shapes, flats: list[Flat]) -> Iterator[tuple[str, Tensor]]:
    """Stage 3: each parameter is padded and cut, and a rank's shares follow one another."""
    shares = [-(-prod(shape) // len(flats)) for shape in shapes.values()]
    for flat in flats:
        if (flat.size, flat.dtype) != (sum(shares), flats[0].dtype):
            raise _miscounted(step, shapes, flat.size, sum(shares))
    offset = 0
    for (name, shape), share in zip(shapes.items(), shares, strict=True):
        size = prod(shape)
        lengths = (min(share, size - rank * share) for rank in range(len(flats)))
        runs = (flat.between(offset, n) for flat, n in zip(flats, lengths, strict=True) if n > 0)
        yield name, flats[0].tensor(shape, [part for run in runs for part in run])
        offset += share


def _frozen(step: Path, shapes: Shapes, paths: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """Stage 3 keeps these out of the optimizer, cut in the same way, each in its own type."""
    kinds: dict[DType, Shapes] = defaultdict(dict)
    flats: dict[DType, list[Flat]] = defaultdict(list)
    save_bytes = bytes_in(step.glob("*_states.pt"))
    for path in paths:
        file, parts = read_torch_file(path, save_bytes), defaultdict(list)
        with expecting(path, "its list of frozen parameters"):
            for name, shape in shapes.items():
                part = file.tensor(name, file.root["frozen_param_fragments"][name])
                parts[part.dtype].append(part)
                kinds[part.dtype][name] = shape
        for dtype, same in parts.items():
            flats[dtype].append(Flat(path, same))
    for dtype, alike in kinds.items():
        yield from _by_parameter(step, alike, flats[dtype])


def _miscounted(step: Path, shapes: Shapes, found: int, needed: int) -> InputError:
    return misfit(step, some(shapes, 1), f"hold {found:,} values where {needed:,} are needed")


def _completed(
    model: TorchFile, tensors: dict[str, Tensor], partitioned: bool
) -> dict[str, Tensor]:
    """Add shared parameters, and what only the module has: buffers, and stage 1's frozen ones."""
    for alias, name in (model.root.get("shared_params") or {}).items():
        if name_of(name) in tensors:
            tensors[name_of(alias)] = tensors[name]
    have = set(map(unwrapped, tensors))  # wrappers take themselves out of a state dict's names
    rest = {name: t for name, t in _module(model).items() if unwrapped(name) not in have}
    buffers = {unwrapped(name_of(name)) for name in model.root["buffer_names"]}
    lost = [name for name, t in rest.items() if not t.size and unwrapped(name) not in buffers]
    if partitioned and lost:
        message = f"{model.path.parent} has only empty ZeRO-3 placeholders for {some(lost)}"
        raise InputError(message, GATHER, "shard-missing", lost)
    return tensors | rest
