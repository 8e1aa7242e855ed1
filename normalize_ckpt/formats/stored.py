"""Reads stored tensors into the caller's buffers. Mapped pages would count as resident memory."""

import os
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from io import FileIO, RawIOBase
from pathlib import Path

from normalize_ckpt.buckets.ahead import ReadAhead, Step
from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.buckets.snapshot import in_use
from normalize_ckpt.errors import changed
from normalize_ckpt.formats.access import open_raw
from normalize_ckpt.tensors import Extent, Stored

MOST_OPEN = 4  # a weight, its scales and its adapters seldom lie in more files
PREAD = hasattr(os, "preadv")
Tap = Callable[[Path, int, memoryview], None]


class Reader:
    """For one thread. `tap` is given each stretch of a file that it has read."""

    def __init__(self, tap: Tap | None = None) -> None:
        self._tap = tap
        self._files: dict[Path, RawIOBase] = {}
        self._ahead = ReadAhead()

    def ahead(
        self, steps: Iterable[Step], extents_of: Callable[[Step], Iterable[Extent]]
    ) -> Generator[Step, None, None]:
        """Gives the steps back. What they will read from a bucket is fetched ahead of them."""

        def ranges_of(step: Step) -> Iterable[tuple[BucketPath, int, int]]:
            return ((p, at, at + n) for p, at, n in extents_of(step) if isinstance(p, BucketPath))

        yield from self._ahead.follow(steps, ranges_of) if in_use() else steps

    def read_into(self, tensor: Stored, offset: int, out: memoryview) -> None:
        """Fill `out` with the tensor's bytes from `offset` on."""
        self._read_into(tensor, offset, out)
        self.saw(tensor, offset, out)

    def saw(
        self, tensor: Stored, offset: int, data: memoryview, rows: tuple[int, int] | None = None
    ) -> None:
        """Is told of all that was read. With `rows`, it is stretches of a length at a stride."""

    def descriptor(self, tensor: Stored) -> int | None:
        """Of the local file that has all of the tensor. It lasts until the next read."""
        if len(tensor.extents) != 1 or isinstance(tensor.path, BucketPath) or not PREAD:
            return None
        file = self._files.get(tensor.path) or self._open(tensor.path)
        return file.fileno() if isinstance(file, FileIO) else None

    def _read_into(self, tensor: Stored, offset: int, out: memoryview) -> None:
        for path, start, length in tensor.extents:
            if not out:  # a sharded tensor has an extent for each rank
                return
            if offset < length:
                wanted, out = out[: length - offset], out[length - offset :]
                self._read(path, start + offset, wanted)
                if self._tap:
                    self._tap(path, start + offset, wanted)
            offset = max(0, offset - length)

    def _read(self, path: Path, offset: int, out: memoryview) -> None:
        while out:
            if not (
                got := isinstance(path, BucketPath) and self._ahead.read_into(path, offset, out)
            ):
                file = self._files.get(path) or self._open(path)
                if PREAD and type(file) is FileIO:  # one call less that lets go of the GIL
                    got = os.preadv(file.fileno(), [out], offset)
                else:
                    file.seek(offset)
                    got = file.readinto(out) or 0
                if not got:
                    raise changed(path)
            offset, out = offset + got, out[got:]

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
