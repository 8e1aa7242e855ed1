"""The source's weights files that an output may have as they are."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from normalize_ckpt.formats.access import open_binary, read_at
from normalize_ckpt.formats.safetensors import header_bytes, is_for_torch, read_header
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.layout import Layout, whole
from normalize_ckpt.pipeline.parts import PartTask
from normalize_ckpt.tensors import Extent, Stored, Tensor


def unchanged_files(
    weights: Mapping[str, Tensor], largest: float
) -> Iterator[tuple[Path, list[str]]]:
    """Those whose every tensor is one of `weights` under its own name, with the names in order."""
    stored = (w for w in weights.values() if isinstance(w, Stored) and w.extents)
    for file in sorted({weight.path for weight in stored}):
        if sniff(file) == "safetensors" and file.stat().st_size <= largest and is_for_torch(file):
            own = read_header(file)
            if all(weights.get(name) == tensor for name, tensor in own.items()):
                yield file, list(own)


def with_original(task: PartTask, weights: Mapping[str, Tensor]) -> PartTask:
    """A part may happen to equal a file of the source, as when that is an output of ours."""
    (layout, *others), taken = task.files.values(), list[Stored]()
    if task.original or others or not layout:
        return task
    for name, slot in layout.items():
        weight = weights.get(name)
        if not isinstance(weight, Stored) or not weight.extents:
            return task
        if slot.pieces != ((name, whole(slot.shape)),):
            return task
        taken.append(weight)
    file, offset, _ = taken[0].extents[0]
    for weight in taken:
        if weight.extents != (Extent(file, offset, weight.nbytes),):
            return task
        offset += weight.nbytes
    same = file.stat().st_size == offset and _header_in(file, layout) == header_bytes(layout)
    return task._replace(original=file) if same else task


def header_of(task: PartTask, layout: Layout) -> bytes:
    return _header_in(task.original, layout) if task.original else header_bytes(layout)


def _header_in(file: Path, layout: Layout) -> bytes:
    with open_binary(file) as opened:
        return read_at(opened, 0, file.stat().st_size - sum(s.nbytes for s in layout.values()))
