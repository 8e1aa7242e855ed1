"""Finds holes: the runs of zero bytes that an unfinished download or copy leaves in a file.

Healthy weights have zeros too, but in whole rows, whole columns or whole tensors, or scattered,
singly or in groups.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from math import lgamma, log, prod
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.compute.bands import numbers
from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.formats.stored import Reader, Tap, is_zero
from normalize_ckpt.tensors import Extent, Stored

# Runs are looked for in blocks of this size. Any run of 4 KiB holds a whole one of the larger.
SMALLEST_BLOCK, BLOCK, LARGE_BLOCK, LARGE_TENSOR = 64, 256, 2048, 1 << 20
RUNS_JUDGED = 3  # the longest of each read, since padded columns make a run in every row
FEWEST_BYTES = 5  # the two float16 scales of a GGUF block may underflow to zero
# The surprise that counts as proof: e**-28 is 1e-12. A short row cannot hold so much.
LEAST_SURPRISE, ENOUGH_SURPRISE = 7.0, 28.0
ROWS_AROUND = 16  # on either side; they show what zeros the tensor has when it is sound
LAST_BYTES = 16  # of a tensor; if they are zero, so may the rest be
TENSORS_AT_END = 3  # fewer may be a padded head beside a zeroed projection
EXPERT, IN_LAYER = re.compile(r"experts\.\d"), re.compile(r"\.\d+\b")
BIAS = re.compile(r"bias\b")

Flags = NDArray[np.bool_]


class WatchingReader(Reader):
    """Tells `found` of each tensor in which a run of zeros begins or ends in mid-row."""

    def __init__(self, found: Callable[[Stored, int], None], tap: Tap | None = None) -> None:
        super().__init__(tap)
        self._tell = found

    def saw(
        self, tensor: Stored, offset: int, data: memoryview, rows: tuple[int, int] | None = None
    ) -> None:
        length, stride = rows or (len(data), len(data))
        block = LARGE_BLOCK if tensor.nbytes > LARGE_TENSOR else BLOCK
        # A large transposed matrix is read in short stretches of each row.
        block = min(block, length // 2 // SMALLEST_BLOCK * SMALLEST_BLOCK)
        for edge in _edges_of_runs(data, block) if block and len(tensor.shape) > 1 else ():
            # The run may have begun or ended in what lies between two stretches.
            first, last = (
                offset + i // length * stride + i % length for i in (edge - block, edge + block)
            )
            if (row := self._torn_row(tensor, max(0, first), min(tensor.nbytes, last))) is not None:
                self._tell(tensor, row)
                return

    def _torn_row(self, tensor: Stored, start: int, stop: int) -> int | None:
        """The offset of one that has bytes in this range."""
        length, stride = _row_bytes(tensor)

        def read(offset: int) -> NDArray[np.uint8]:
            data = np.zeros(length, np.uint8)
            if 0 <= offset < tensor.nbytes:
                self._read_into(tensor, offset, data.data)
            return data

        def filled(offset: int) -> Flags:
            flags: Flags = read(offset).view(f"u{tensor.dtype.size}") != 0
            return flags

        for offset in range(start - start % length, stop, length):
            if not (row := filled(offset)).any() or row.all():
                continue
            is_float = tensor.dtype in FLOATS
            if is_float and np.sum(numbers(read(offset), tensor.dtype) == 1) >= np.sum(~row):
                continue  # the sines and cosines of position 0
            neighbors = [n for n in map(filled, (offset - stride, offset + stride)) if n.any()]
            if not neighbors:
                continue
            proof = min(ENOUGH_SURPRISE, max(LEAST_SURPRISE, len(row) / 6))
            surprise = _surprise(row, neighbors, tensor.dtype)
            lone = _zeros_at_one_end(row, tensor.dtype) if is_float else 0
            if surprise > proof or (lone and np.all(neighbors)):
                steps = (step for step in range(-ROWS_AROUND, ROWS_AROUND + 1) if step)
                around = np.array([r for s in steps if (r := filled(offset + s * stride)).any()])
                if max(surprise / _grain(around), lone * _rarity(around)) > proof:
                    return offset
        return None


def _edges_of_runs(data: memoryview, block: int) -> list[int]:
    """One word of each block clears nearly all data, which keeps this out of a job's time."""
    number = len(data) // block
    if np.count_nonzero(np.ndarray(number, np.uint64, data, 0, (block,))) == number:
        return []
    blocks = np.ndarray((number, block // 8), np.uint64, data)
    zero = np.bitwise_or.reduce(blocks, axis=1) == 0
    runs = np.flatnonzero(np.diff(zero, prepend=False, append=False)).reshape(-1, 2)
    longest = np.argsort(runs[:, 0] - runs[:, 1], kind="stable")[:RUNS_JUDGED]
    return [int(edge) * block for edge in runs[longest].flat]


def _row_bytes(tensor: Stored) -> tuple[int, int]:
    """The length of the last axis, and the distance to the same place in the next row.

    They differ where a row is made of short blocks, as in GGUF and MXFP4.
    """
    if tensor.dtype is DType.U8 and tensor.shape[1:] == (1,):  # bitsandbytes' flat blocks
        return 32, 32
    spans = [prod(tensor.shape[axis:]) * tensor.dtype.size for axis in range(1, len(tensor.shape))]
    return spans[-1], min((span for span in spans if span >= BLOCK), default=spans[0])


def _runs_of_zeros(row: Flags) -> NDArray[np.intp]:
    """The start and the stop of each."""
    return np.flatnonzero(np.diff(row, prepend=True, append=True)).reshape(-1, 2)


def _surprise(row: Flags, neighbors: list[Flags], dtype: DType) -> float:
    """Were its zeros scattered, they would make its longest run with a chance of e**-surprise."""
    runs = _runs_of_zeros(row)
    start, stop = runs[np.argmax(runs[:, 1] - runs[:, 0])]
    if np.all(neighbors, axis=0)[start:stop].sum() * dtype.size < FEWEST_BYTES:
        return 0
    used = np.any(neighbors, axis=0)  # padded columns say nothing
    places, zeros, run = (int(flags.sum()) for flags in (used, used & ~row, used[start:stop]))
    return _log_orders(places, run) - _log_orders(zeros, run)


def _zeros_at_one_end(row: Flags, dtype: DType) -> int:
    """Their number, if the row has no others."""
    if (values := int(row.sum())) == 1 and dtype is DType.F16:  # the rest may have underflowed
        return 0
    return len(row) - values if row[:values].all() or row[-values:].all() else 0


def _rarity(rows: Flags) -> float:
    """The surprise of each zero, where these rows have none. A hole's other end may be in one."""
    full = rows.all(axis=1)
    return log(rows.size) if full.sum() >= max(len(rows) - 1, 1) else 0


def _grain(rows: Flags) -> float:
    """How many values are pruned together. One or two such rows may be the ends of holes."""
    rows = rows[:, rows.any(axis=0)]
    # Scattered zeros would make runs with a mean length of 1 / the share of values.
    grains = [(~row).sum() / max(len(_runs_of_zeros(row)), 1) * row.mean() for row in rows]
    return float(max([1, *sorted(grains)[:-2]]))


def _log_orders(items: int, taken: int) -> float:
    return lgamma(items + 1) - lgamma(items - taken + 1)


def files_ending_in_zeros(names: Mapping[Stored, str]) -> Iterator[tuple[Path, str]]:
    """Each with a weight that lies in those zeros. This reads little of a sound file."""
    files: dict[Path, dict[Extent, Stored]] = defaultdict(dict)
    for tensor in names:
        for extent in filter(lambda extent: extent.length, tensor.extents):
            files[extent.path][extent] = tensor
    for path, tensors in files.items():
        tail: list[tuple[str, Stored]] = []  # those that end in zeros, from the last
        whole, only = True, False
        for extent in sorted(tensors, reverse=True):
            end = min(extent.length, LAST_BYTES)
            if not _is_blank(path, extent.offset + extent.length - end, end):
                break
            tail.append((names[tensors[extent]], tensors[extent]))
            if not (whole := _is_blank(*extent)):
                break
        else:
            only = True
        if _is_accident(tail, whole, only):
            yield path, tail[-1][0]


def _is_accident(tail: list[tuple[str, Stored]], whole: bool, only: bool) -> bool:
    """These tensors may be `whole` ones, and the `only` ones of their file.

    Experts that were pruned or added are zero on purpose, and so is one layer's MLP or attention.
    Gemma's norms start at zero.
    """
    matrices = [name for name, tensor in tail if len(tensor.shape) > 1]
    weights = [name for name, _ in tail if not BIAS.search(name)]
    if not matrices or not whole:
        return bool(matrices) and len(weights) >= TENSORS_AT_END
    if _in_one_block({name.rpartition(".")[0] for name in weights}):
        return False
    return only or sum(not EXPERT.search(name) for name in matrices) >= TENSORS_AT_END


def _in_one_block(modules: set[str]) -> bool:
    """Such as one layer's attention, or one expert."""
    blocks = {module.rpartition(".")[0] for module in modules}
    return len(blocks) == 1 and bool(IN_LAYER.search(blocks.pop()))


def _is_blank(path: Path, offset: int, length: int) -> bool:
    return is_zero(Stored(DType.U8, (length,), (Extent(path, offset, length),)))
