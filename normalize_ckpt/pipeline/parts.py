"""Divides a layout into part files. The division depends on nothing but the plan."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.formats.jsonfile import json_bytes
from normalize_ckpt.layout import Layout, Slot
from normalize_ckpt.parallel import Parallel

# SHA-256 is serial within a file, so all but small models get enough files to fill the cores.
SMALL_MODEL, FEWEST_PARTS, SMALLEST_PART = 512 << 20, 16, 64 << 20
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PAIRED, WIDEST = ("weight", "weight_packed", "weight_scale"), 8


class PartTask(NamedTuple):
    """One part across the ranks: the same tensor names in each of these files.

    A lone file may have just the bytes of an `original` in the source, and be a hard `link` to it.
    """

    files: dict[str, Layout]
    original: Path | None = None
    link: bool = False

    @property
    def nbytes(self) -> int:
        return sum(slot.nbytes for layout in self.files.values() for slot in layout.values())


class Division(NamedTuple):
    """If `paired`, scales follow their codes, which lets the two be computed in one pass."""

    max_shard_size: int
    paired: bool = False

    def width(self, name: str, slot: Slot) -> int:
        """With the wider types first, every tensor is aligned to its own."""
        paired = self.paired and name.endswith(PAIRED) and not slot.nbytes % WIDEST
        return WIDEST if paired else slot.dtype.size


def _groups(layout: Layout, ranks: int, division: Division) -> list[list[str]]:
    total = ranks * sum(slot.nbytes for slot in layout.values())
    share = total if total <= SMALL_MODEL else max(total // FEWEST_PARTS, SMALLEST_PART)
    limit, filled = min(share // ranks, division.max_shard_size), 0
    groups: list[list[str]] = [[]]
    for name, slot in layout.items():
        if groups[-1] and filled + slot.nbytes > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += slot.nbytes
    return [sorted(group, key=lambda name: -division.width(name, layout[name])) for group in groups]


def rank_tasks(
    layouts: Sequence[Layout],
    parallel: Parallel,
    name_of: Callable[[Parallel, int, int], str],
    division: Division,
) -> list[PartTask]:
    def task(gpus: Sequence[int], part: int, names: list[str]) -> PartTask:
        files = {name_of(parallel, gpu, part): layouts[gpu] for gpu in gpus}
        return PartTask({file: {name: own[name] for name in names} for file, own in files.items()})

    return [
        task(gpus, part, names)
        for gpus in parallel.by_stage(range(parallel.size))
        for part, names in enumerate(_groups(layouts[gpus[0]], parallel.tp, division))
    ]


def hf_tasks(
    layout: Layout, division: Division, originals: Mapping[Path, list[str]]
) -> tuple[list[PartTask], dict[str, bytes]]:
    """The tasks, and the index if there are several. Each of the `originals` stays one file."""
    placed = {name for names in originals.values() for name in names}
    rest = {name: slot for name, slot in layout.items() if name not in placed}
    groups: list[tuple[Path | None, list[str]]] = list(originals.items())
    groups += [(None, names) for names in _groups(rest, 1, division) if names or not originals]
    numbered = [f"model-{i + 1:05}-of-{len(groups):05}.safetensors" for i in range(len(groups))]
    files = numbered if len(groups) > 1 else [SINGLE]
    tasks = [
        PartTask({file: {name: layout[name] for name in names}}, original)
        for file, (original, names) in zip(files, groups, strict=True)
    ]
    if len(tasks) == 1:
        return tasks, {}
    places = ((name, file) for task in tasks for file, own in task.files.items() for name in own)
    weight_map = dict(sorted(places))
    metadata = {"total_size": sum(task.nbytes for task in tasks)}
    return tasks, {INDEX: json_bytes({"metadata": metadata, "weight_map": weight_map})}
