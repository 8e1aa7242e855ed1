"""Opening a checkpoint's files, some of which may still be on a server.

Such a file has a stand-in on disk, of the right name and size but with no content. Whatever reads
weights must open them here.
"""

import io
from pathlib import Path
from typing import BinaryIO, Protocol

READ_AHEAD = 64 << 10  # a request costs far more than this many bytes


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
    return io.BufferedReader(open_raw(path), READ_AHEAD) if path in REMOTE else path.open("rb")


def read_at(file: BinaryIO, offset: int, length: int) -> bytes:
    file.seek(offset)
    return file.read(length)
