"""A path in a bucket. It answers pathlib's questions, so whatever reads a folder reads this too.

Only the public methods are overridden, since the rest of pathlib differs between releases.
"""

import errno
import hashlib
import io
import os
import posixpath
import re
from collections.abc import Generator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from stat import S_IFDIR, S_IFREG
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from normalize_ckpt.buckets import snapshot
from normalize_ckpt.buckets.client import Key, Object
from normalize_ckpt.buckets.file import ObjectFile

if TYPE_CHECKING:
    Concrete = Path
else:
    Concrete = type(Path())

BUCKET_URL = re.compile(r"(s3|gs|az)://(.*)", re.IGNORECASE | re.DOTALL)
BUCKET_PARTS = 3  # "/", "s3:" and its name


class UrlPath(Concrete):
    """It prints as `s3://bucket/key`, and has the parts of `/s3:/bucket/key`.

    No file has the printed name, so a function that goes to the system with it fails. The bucket
    is the root: a search of the folders above a checkpoint must not reach someone else's.
    """

    @classmethod
    def of(cls, url: str) -> Self:
        scheme, _, rest = url.partition("://")
        return cls(f"/{scheme.lower()}:/{rest}")

    def __str__(self) -> str:
        text = super().__str__()  # `parts` may call this method
        match = re.fullmatch(r"/(\w\w:)/(.+)", text.replace(os.sep, "/"), re.DOTALL)
        return f"{match[1]}//{match[2]}" if match else text

    def __truediv__(self, other: Any) -> Any:
        if isinstance(other, UrlPath):
            return other
        return Path(other) if Path(other).is_absolute() else super().__truediv__(other)

    def __rtruediv__(self, other: object) -> Any:
        return self if self.root else NotImplemented

    @property
    def parent(self) -> Self:
        return self if self.root and len(self.parts) <= BUCKET_PARTS else super().parent

    @property
    def parents(self) -> tuple[Self, ...]:
        return () if self.parent == self else (self.parent, *self.parent.parents)

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        inside = posixpath.normpath(posixpath.join("/", *self.parts[BUCKET_PARTS:]))
        return type(self)(*self.parts[:BUCKET_PARTS], inside[1:])


class Status(NamedTuple):
    """Stamps go by `st_mtime_ns`. A bucket's times are in seconds, so that has the ETag's hash."""

    st_mode: int = S_IFDIR
    st_size: int = 0
    st_mtime: float = 0
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0
    st_ino: int = 0
    st_nlink: int = 1


def status_of(size: int, etag: str, modified: float = 0) -> Status:
    return Status(S_IFREG, size, modified, int(hashlib.sha256(etag.encode()).hexdigest()[:15], 16))


class BucketPath(UrlPath):
    """For reading. A folder is a prefix with something under it."""

    @property
    def key(self) -> Key:
        _, scheme, bucket, *names = (self.resolve() if ".." in self.parts else self).parts
        return Key(f"{scheme}//{bucket}", "/".join(names))

    def _error(self, number: int) -> OSError:
        """Of the subclass that goes with the number."""
        details = number, os.strerror(number), str(self)
        return OSError(*details)

    def _object(self) -> Object | None:
        """None for a folder."""
        if not (key := self.key).name:
            snapshot.listing(key)
            return None
        folder, name = key.split()
        try:
            return snapshot.listing(folder)[name]
        except KeyError:
            raise self._error(errno.ENOENT) from None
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
            raise self._error(errno.EISDIR)
        raw = ObjectFile(self.key, found)
        file = io.BufferedReader(raw) if buffering else raw
        return file if "b" in mode else io.TextIOWrapper(file, *text, **more)

    def fetch(self, start: int, stop: int) -> memoryview:
        with self.open("rb", buffering=0) as file:
            data: memoryview = file.fetch(start, stop)
        return data


def refresh(path: Path) -> None:
    """A folder in a bucket will be listed anew."""
    if isinstance(path, BucketPath):
        snapshot.forget(path.key)
