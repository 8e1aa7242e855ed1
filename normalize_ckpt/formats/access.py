"""Opening a checkpoint's files, some of which may still be on a server.

Each is a `Path`. One in a bucket is a `BucketPath`, and one on the Hub has a stand-in on disk, of
the right name and size but with no content. So ask about files with `Path`'s methods, never with
`os`, and open them here.
"""

import io
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Protocol

from normalize_ckpt.buckets.ahead import Step
from normalize_ckpt.buckets.file import ObjectFile
from normalize_ckpt.buckets.path import BucketPath


class Remote(Protocol):
    size: int
    pending: bool  # the path is still a stand-in

    def open(self) -> io.RawIOBase: ...

    def keep(self) -> None:
        """Put the file itself in the stand-in's place."""


REMOTE: dict[Path, Remote] = {}


def open_raw(path: Path) -> io.RawIOBase:
    return remote.open() if (remote := REMOTE.get(path)) else path.open("rb", buffering=0)


def open_binary(path: Path) -> BinaryIO:
    return io.BufferedReader(open_raw(path)) if path in REMOTE else path.open("rb")


def read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    """A buffered read would fetch a whole block, which is megabytes on a cluster's file system."""
    with suppress(AttributeError, io.UnsupportedOperation):  # on Windows, or on a server
        return os.pread(file.fileno(), length, offset)
    file.seek(offset)
    return file.read(length)


def ahead(
    file: BinaryIO, steps: Iterable[Step], span_of: Callable[[Step], tuple[int, int]]
) -> Iterable[Step]:
    """Gives the steps back. From a bucket, each one's offset and length is fetched ahead of it."""
    raw = getattr(file, "raw", None)
    return raw.ahead(steps, span_of) if isinstance(raw, ObjectFile) else steps


@dataclass
class _InBucket:
    file: Path
    size: int
    pending: bool = True

    def open(self) -> io.RawIOBase:
        return open_raw(self.file)

    def keep(self) -> None:
        """It stays where it is."""


@contextmanager
def as_folder(files: Mapping[str, Path | bytes], streamed: bool = False) -> Iterator[Path]:
    """A local folder with these files, by their names. Those in a bucket are copied.

    If it is `streamed`, it is for our own readers, and safetensors get stand-ins instead.
    """
    with TemporaryDirectory() as scratch, ExitStack() as stack:
        for name, file in files.items():
            (place := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(file, bytes):
                place.write_bytes(file)
            elif not isinstance(file, BucketPath):
                place.symlink_to(file.absolute())
            elif streamed and file.suffix == ".safetensors":
                place.touch()
                os.truncate(place, size := file.stat().st_size)
                REMOTE[place] = _InBucket(file, size)
                stack.callback(REMOTE.pop, place)
            else:
                with file.open("rb") as source, place.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
        yield Path(scratch)


@contextmanager
def on_disk(folder: Path, files: Iterable[Path]) -> Iterator[Path]:
    """For a library that reads these files of the folder by itself."""
    own = {f.relative_to(folder).as_posix(): f for f in files if f.is_relative_to(folder)}
    with as_folder(own) if isinstance(folder, BucketPath) else nullcontext(folder) as found:
        yield found
