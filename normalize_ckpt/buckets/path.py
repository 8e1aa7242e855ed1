"""A path in a bucket. It answers pathlib's questions, so whatever reads a folder reads this too.

Only the public methods are overridden, since the rest of pathlib differs between releases.
"""

import errno
import hashlib
import io
import os
import posixpath
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from stat import S_IFDIR, S_IFREG
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from normalize_ckpt.buckets import snapshot
from normalize_ckpt.buckets.ahead import LARGEST_REQUEST, ReadAhead
from normalize_ckpt.buckets.client import Key, Object

if TYPE_CHECKING:
    Concrete = Path
else:
    Concrete = type(Path())

BUCKET_URL = re.compile(r"(s3|gs|az)://(.*)", re.IGNORECASE | re.DOTALL)
BLOCK = 64 << 10
LARGEST_JSON = 40 << 20  # up to this, one is fetched whole and once
MOST_SHARDS = 256  # whose headers are fetched together


class UrlPath(Concrete):
    """It prints as `s3://bucket/key`, and has the parts of `/s3:/bucket/key`.

    No file has the printed name, so a function that goes to the system with it fails.
    """

    @classmethod
    def of(cls, url: str) -> Self:
        scheme, _, rest = url.partition("://")
        return cls(f"/{scheme.lower()}:/{rest}")

    def __str__(self) -> str:
        text = super().__str__()  # `parts` may call this method
        match = re.fullmatch(r"/(\w\w:)/(.+)", text.replace(os.sep, "/"), re.DOTALL)
        return f"{match[1]}//{match[2]}" if match else text

    def __rtruediv__(self, other: object) -> Any:
        return self if self.root else NotImplemented

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return type(self)(posixpath.normpath("/".join(("", *self.parts[1:]))))


class Status(NamedTuple):
    """Stamps go by `st_mtime_ns`. A bucket's times are in seconds, so that has the ETag's hash."""

    st_mode: int = S_IFDIR
    st_size: int = 0
    st_mtime: float = 0
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0
    st_ino: int = 0


def status_of(size: int, etag: str, modified: float = 0) -> Status:
    return Status(S_IFREG, size, modified, int(hashlib.sha256(etag.encode()).hexdigest()[:15], 16))


class BucketPath(UrlPath):
    """For reading. A folder is a prefix with something under it."""

    @property
    def key(self) -> Key:
        if not (url := BUCKET_URL.fullmatch(str(self.resolve() if ".." in self.parts else self))):
            raise self._missing()  # it lies above the buckets
        bucket, _, name = url[2].partition("/")
        return Key(f"{url[1]}://{bucket}", name)

    def _missing(self) -> OSError:
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))

    def _object(self) -> Object | None:
        """None for a folder."""
        if not (key := self.key).name:
            snapshot.listing(key)
            return None
        folder, _, name = key.name.rpartition("/")
        try:
            return snapshot.listing(key._replace(name=folder))[name]
        except KeyError:
            raise self._missing() from None
        except PermissionError:  # a policy may allow only one prefix, or one object
            with suppress(PermissionError):
                if snapshot.listing(key):
                    return None
        return snapshot.head(key)

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        return status_of(*found) if (found := self._object()) else Status()

    def _mode(self) -> int:
        """What may not be seen counts as absent: we look for files around a checkpoint too."""
        with suppress(FileNotFoundError, PermissionError):
            return S_IFREG if self._object() else S_IFDIR
        return 0

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return bool(self._mode())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._mode() == S_IFREG

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._mode() == S_IFDIR

    def is_symlink(self) -> bool:
        return False

    def samefile(self, other_path: Any) -> bool:
        return bool(self.resolve() == other_path.resolve())

    def iterdir(self) -> Generator[Self, None, None]:
        return (self / name for name in snapshot.listing(self.key))

    def glob(self, pattern: Any, **_: Any) -> Generator[Self, None, None]:
        first, _slash, rest = pattern.partition("/")
        if first == "**":
            yield from self.glob(rest) if rest else [self]
            first, rest = "*", pattern
        if not re.search(r"[*?[]", first):
            found = [self / first] if rest or (self / first).exists() else []
        else:
            entries = self.iterdir() if self.is_dir() else ()
            found = [entry for entry in entries if fnmatchcase(entry.name, first)]
        for entry in found:
            yield from entry.glob(rest) if rest else [entry]

    def rglob(self, pattern: Any, **_: Any) -> Generator[Self, None, None]:
        return self.glob(f"**/{pattern}")

    def open(self, mode: str = "r", buffering: int = -1, *text: Any, **more: Any) -> Any:
        if set(mode) - set("rbt"):
            raise io.UnsupportedOperation(f"{self} can only be read")
        if not (found := self._object()):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
        file = io.BufferedReader(ObjectFile(self, found)) if buffering else ObjectFile(self, found)
        return file if "b" in mode else io.TextIOWrapper(file, *text, **more)

    def fetch(self, start: int, stop: int) -> memoryview:
        if not (found := self._object()):
            raise self._missing()
        return self.key.fetch(found, start, min(stop, found.size))

    def shards(self) -> Iterator[tuple[Key, Object]]:
        """The objects from this one on whose names differ from its name only in their numbers."""
        alike = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", self.name))))
        with suppress(PermissionError):
            for name, found in snapshot.listing(self.parent.key).items():
                if found and found.size and name >= self.name and alike.fullmatch(name):
                    yield (self.parent / name).key, found


class ObjectFile(io.RawIOBase):
    """A large read is one request. Small ones share blocks, which grow while they are in a row."""

    def __init__(self, path: BucketPath, found: Object) -> None:
        self.path, self.ahead, self._key, self._found = path, ReadAhead(), path.key, found
        self._position = self._run_start = self._run_stop = 0
        self._held_from, self._held = 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._found.size)[whence]
        return self._position

    def readall(self) -> bytes:
        data = bytearray(max(0, self._found.size - self._position))
        left = memoryview(data)
        while left:
            left = left[self.readinto(left) :]
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        start = self._position
        if not (out := memoryview(buffer).cast("B")[: max(0, self._found.size - start)]):
            return 0
        if not self._run_start <= start <= self._run_stop:
            self._run_start = start
        if not (got := self.ahead.read_into(self.path, start, out)):
            if not 0 <= start - self._held_from < len(self._held):
                self._held_from, self._held = self._fetch(start, len(out))
            got = len(data := self._held[start - self._held_from :][: len(out)])
            out[:got] = data
        self._position = self._run_stop = start + got
        return got

    def _fetch(self, start: int, length: int) -> tuple[int, memoryview]:
        size = self._found.size
        block = size if self.path.suffix == ".json" and size <= LARGEST_JSON else BLOCK
        length = max(length, min((start - self._run_start) // 2, LARGEST_REQUEST))
        if length > block:
            return start, self._key.fetch(self._found, start, min(size, start + length))
        # The last block ends with the file, as a zip's directory does.
        first = max(0, size - block) if start >= max(block, size - block) else start - start % block
        wanted = snapshot.block(self._key, self._found, first, min(size, first + block))
        if block == BLOCK and (first == 0 or first == size - block) and not wanted.done():
            for _, (key, other) in zip(range(MOST_SHARDS), self.path.shards(), strict=False):
                same = max(0, other.size - block) if first else 0  # they will be asked for next
                snapshot.block(key, other, same, min(other.size, same + block))
        return first, wanted.result()


def refresh(path: Path) -> None:
    """A folder in a bucket will be listed anew."""
    if isinstance(path, BucketPath):
        snapshot.forget(path.key)
