"""Reads some columns of every row of a matrix, which is what a band of its transpose needs."""

from normalize_ckpt.compute.bands.base import NOTHING, Cached, Level
from normalize_ckpt.kernels.device import Bytes
from normalize_ckpt.tensors import Stored, Tensor

FEW_ROWS = 256  # which are not worth loading LLVM for


def columns_of(
    level: Level, name: str, matrix: Tensor, rows: range, wanted: int, ahead: int
) -> Bytes:
    """`wanted` elements from each of the offsets `rows`, as a matrix of bytes.

    That takes a read for each row. So `ahead` elements of each are read, and held under `name`.
    """
    size, shape, held = matrix.dtype.size, (len(rows), rows.step), level.held.get(name, NOTHING)
    if held.rows != shape or not held.covers(matrix, rows.start, rows.start + wanted):
        level.held[name] = NOTHING
        data = level.memory.staging(name, len(rows) * ahead * size).reshape(len(rows), -1)
        if ahead == rows.step:
            level.operands.fill(matrix, rows.start, data.reshape(-1))
        else:
            _read_rows(level, matrix, rows, data)
        held = level.held[name] = Cached(matrix, rows.start, rows.start + ahead, data, shape)
    return held.data[:, (rows.start - held.start) * size :][:, : wanted * size]


def _read_rows(level: Level, matrix: Tensor, rows: range, out: Bytes) -> None:
    """From a local file in one native call. Python reads what is left, and names any failure."""
    done, size = 0, matrix.dtype.size
    many = len(rows) > FEW_ROWS
    if many and isinstance(matrix, Stored) and (descriptor := level.reader.descriptor(matrix)):
        start, stride = rows.start * size, rows.step * size
        done = level.memory.read_rows(descriptor, matrix.extents[0].offset + start, stride, out)
        level.reader.saw(matrix, start, out[:done].reshape(-1).data, (out.shape[1], stride))
    for offset, row in zip(rows[done:], out[done:], strict=True):
        level.operands.fill(matrix, offset, row)
