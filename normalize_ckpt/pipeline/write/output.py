"""Writing a file durably, and knowing its hash."""

import hashlib
import os
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.formats.access import REMOTE, open_binary

WRITEBACK_BYTES = 16 << 20
COPY_BYTES = 1 << 20
WORTH_HANDING_OVER, BANDS_AHEAD = 128 << 10, 3
FICLONE = 0x40049409  # fcntl has the name from Python 3.12 on


class Output:
    """A file that is hashed as it grows, and on disk once it is finished.

    Both are serial. So where a `pool` has cores to spare, they run beside each other, and beside
    the making of the next band.
    """

    pool: WorkerPool | None = None

    def __init__(self, path: Path, mode: str = "x") -> None:
        self._file, self._digest = FileIO(path, mode), hashlib.sha256()
        self._written = self._flushed = 0
        self._helpers = ThreadPoolExecutor(1), ThreadPoolExecutor(1)  # which start when needed
        self._running = deque[Future[None]]()

    def write(self, data: bytes | memoryview) -> None:
        if self.pool and self.pool.has_spare_cores and len(data) >= WORTH_HANDING_OVER:
            copy = np.frombuffer(data, np.uint8).copy().data  # bands are reused
            self._running.append(self._helpers[0].submit(self._digest.update, copy))
            self._running.append(self._helpers[1].submit(self._append, copy))
            self._catch_up(2 * BANDS_AHEAD)
        else:
            self._catch_up()
            self._digest.update(data)
            self._append(data)

    def finish(self) -> str:
        self._catch_up()
        self._sync()
        return self._digest.hexdigest()

    def close(self) -> None:
        for helper in self._helpers:
            helper.shutdown()
        self._file.close()

    def _catch_up(self, left: int = 0) -> None:
        while len(self._running) > left:
            self._running.popleft().result()

    def _append(self, data: bytes | memoryview) -> None:
        self._written += len(data)
        while data:
            data = data[self._file.write(data) :]
        if self._written - self._flushed >= WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on these pages now, so that the last sync finds little to do.
            span = self._flushed, self._written - self._flushed
            with suppress(OSError):  # it is only advice, and some file systems refuse it
                os.posix_fadvise(self._file.fileno(), *span, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def _sync(self) -> None:
        os.fsync(self._file.fileno())


class Shared(Output):
    """A link or a clone, which is never opened for writing. Its bytes pass only to be hashed."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r")

    def _append(self, data: bytes | memoryview) -> None:
        pass

    def _sync(self) -> None:
        with suppress(OSError):  # Windows syncs only what is open for writing
            super()._sync()


def link(original: Path, path: Path) -> None:
    """Makes `path` a hard link, if the system lets it."""
    if _is_on_disk(original):
        with suppress(OSError):
            path.hardlink_to(original.resolve())  # the Hub's cache has symbolic links


def clone(original: Path, path: Path) -> None:
    """By reflink, where the file system can. Writing into either file leaves the other alone."""
    if sys.platform == "linux" and _is_on_disk(original):
        import fcntl

        try:
            with FileIO(original) as source, FileIO(path, "x") as target:
                fcntl.ioctl(target, FICLONE, source.fileno())
        except OSError:
            path.unlink(missing_ok=True)


def _is_on_disk(file: Path) -> bool:
    return not isinstance(file, BucketPath) and not (file in REMOTE and REMOTE[file].pending)


def write_file(path: Path, content: Path | bytes) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    return fill(Output(path), content)


def fill(output: Output, content: Path | bytes) -> str:
    with closing(output):
        if isinstance(content, bytes):
            output.write(content)
        else:
            with open_binary(content) as file:
                while data := file.read(COPY_BYTES):
                    output.write(data)
        return output.finish()
