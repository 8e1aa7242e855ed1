"""Writing a file durably, and knowing its hash."""

import hashlib
import os
import sys
from concurrent.futures import Future
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

import numpy as np

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.formats.access import REMOTE, open_binary

WRITEBACK_BYTES = 16 << 20
COPY_BYTES = 1 << 20
WORTH_HANDING_OVER = 128 << 10
FICLONE = 0x40049409  # fcntl has the name from Python 3.12 on


class Sha256:
    """It is serial, and half of a job's work. So with a `pool`, it runs beside the rest."""

    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self.pool: WorkerPool | None = None
        self._running: Future[None] | None = None

    def update(self, data: bytes | memoryview) -> None:
        if self.pool and self.pool.has_spare_cores and len(data) >= WORTH_HANDING_OVER:
            copy = np.frombuffer(data, np.uint8).copy()  # bands are reused
            self._wait()
            self._running = self.pool.helpers.submit(self._digest.update, copy.data)
        else:
            self._wait()
            self._digest.update(data)

    def hexdigest(self) -> str:
        self._wait()
        return self._digest.hexdigest()

    def _wait(self) -> None:
        if self._running:
            self._running = self._running.result()


class Output:
    """A file that is hashed as it grows, and on disk once it is finished."""

    def __init__(self, path: Path) -> None:
        self._file, self._digest = FileIO(path, "x"), Sha256()
        self._written = self._flushed = 0

    def hash_on_spare_cores(self, pool: WorkerPool) -> None:
        self._digest.pool = pool

    def write(self, data: bytes | memoryview) -> None:
        self._digest.update(data)
        self._written += len(data)
        while data:
            data = data[self._file.write(data) :]
        if self._written - self._flushed >= WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on these pages now, so that the last sync finds little to do.
            span = self._flushed, self._written - self._flushed
            with suppress(OSError):  # it is only advice, and some file systems refuse it
                os.posix_fadvise(self._file.fileno(), *span, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def finish(self) -> str:
        os.fsync(self._file.fileno())
        return self._digest.hexdigest()

    def close(self) -> None:
        self._file.close()


class Shared(Output):
    """A file that has its bytes already. They pass all the same, to be hashed."""

    def __init__(self, path: Path) -> None:
        self._file, self._digest = FileIO(path), Sha256()

    def write(self, data: bytes | memoryview) -> None:
        self._digest.update(data)

    def finish(self) -> str:
        with suppress(OSError):  # Windows syncs only what is open for writing, and this must not be
            os.fsync(self._file.fileno())
        return self._digest.hexdigest()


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
