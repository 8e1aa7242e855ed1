"""Opening a checkpoint's files, some of which may still be on a server.

Such a file has a stand-in on disk, of the right name and size but with no content. Whatever reads
weights must open them here.
"""

import io
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Protocol


class Remote(Protocol):
    size: int
    pending: bool  # the path is still a stand-in

    def open(self) -> io.RawIOBase: ...

    def keep(self) -> None:
        """Put the file itself in the stand-in's place."""


REMOTE: dict[Path, Remote] = {}


def open_raw(path: Path) -> io.RawIOBase:
    return remote.open() if (remote := REMOTE.get(path)) else io.FileIO(path)


def open_binary(path: Path) -> BinaryIO:
    return io.BufferedReader(open_raw(path)) if path in REMOTE else path.open("rb")


def read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    """A buffered read would fetch a whole block, which is megabytes on a cluster's file system."""
    with suppress(AttributeError, io.UnsupportedOperation):  # on Windows, or on a server
        return os.pread(file.fileno(), length, offset)
    file.seek(offset)
    return file.read(length)
