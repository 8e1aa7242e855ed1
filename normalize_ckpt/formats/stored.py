"""Reads stored tensors into the caller's buffers. Mapped pages would count as resident memory."""

from contextlib import closing
from io import RawIOBase
from pathlib import Path

from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.access import open_raw
from normalize_ckpt.tensors import Stored

MOST_OPEN = 4  # a weight, its scales and its adapters seldom lie in more files


class Reader:
    """For one thread."""

    def __init__(self) -> None:
        self._files: dict[Path, RawIOBase] = {}

    def read_into(self, tensor: Stored, offset: int, out: memoryview) -> None:
        """Fill `out` with the tensor's bytes from `offset` on."""
        for path, start, length in tensor.extents:
            if not out:  # a sharded tensor has an extent for each rank
                return
            if offset < length:
                wanted, out = out[: length - offset], out[length - offset :]
                file = self._files.get(path) or self._open(path)
                file.seek(start + offset)
                while wanted:
                    if not (got := file.readinto(wanted)):
                        raise changed(path)
                    wanted = wanted[got:]
            offset = max(0, offset - length)

    def _open(self, path: Path) -> RawIOBase:
        if len(self._files) == MOST_OPEN:
            self._files.pop(next(iter(self._files))).close()
        self._files[path] = open_raw(path)
        return self._files[path]

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()


def read_bytes(tensor: Stored, offset: int = 0, most: int | None = None) -> bytearray:
    """For the small tensors that planning has to look at."""
    left = tensor.nbytes - offset
    data = bytearray(left if most is None else min(most, left))
    with closing(Reader()) as reader:
        reader.read_into(tensor, offset, memoryview(data))
    return data


def is_zero(tensor: Stored) -> bool:
    """Stops at the first byte that is not zero, which a trained tensor has at its start."""
    offset, step = 0, 256
    while offset < tensor.nbytes:
        if (data := read_bytes(tensor, offset, step)).count(0) < len(data):
            return False
        offset, step = offset + step, 1 << 20
    return True


def changed(path: Path) -> InputError:
    return InputError(
        f"{path} changed while it was being read",
        "wait until whatever writes it has finished, then run the same command again",
    )
