"""Hashes files on all cores."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from normalize_ckpt.buckets.path import BucketPath
from normalize_ckpt.compute.limits import usable_cores, usable_descriptors
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.formats.access import ahead, open_binary
from normalize_ckpt.formats.recorded import blob_name
from normalize_ckpt.report import Progress

CHUNK_BYTES = 256 << 10  # still in the cache when it is hashed
# By a digest's length. The Hub knows a large file by its SHA-256, and a small one by its id in git.
ALGORITHMS = {32: "md5", 40: "sha1", 64: "sha256"}
LARGEST_IN_GIT = 10 << 20


def visible_files(folder: Path) -> set[str]:
    if isinstance(folder, BucketPath):
        entries = [entry for entry in folder.iterdir() if entry.name[0] != "."]
        inner = {f"{e.name}/{name}" for e in entries if e.is_dir() for name in visible_files(e)}
        return inner | {entry.name for entry in entries if entry.is_file()}
    found = set()
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name != "lost+found"]
        links = [name for name in folders if Path(place, name).is_symlink()]
        visible = (name for name in (*files, *links) if name[0] != ".")
        found |= {Path(place, name).relative_to(folder).as_posix() for name in visible}
    return found


def hashing_threads(wanted: int | None) -> int:
    return max(1, min(wanted or 2 * usable_cores(), usable_descriptors()))


def differing(
    expected: Mapping[Path, str], threads: int | None, progress: Progress | None
) -> set[Path]:
    sizes = {file: file.stat().st_size for file in expected}
    pool = WorkerPool(sum(sizes.values()), progress)

    def work(files: Iterator[Path]) -> set[Path]:
        return {path for path in files if not has_digest(path, expected[path], pool.advance)}

    longest_first = sorted(sizes, key=lambda file: -sizes[file])
    return set().union(*pool.run(hashing_threads(threads), longest_first, work))


def may_be_git_id(path: Path, digest: str) -> bool:
    """A blob's name does not say whether it is an id in git, which hashes the size too."""
    small = path.stat().st_size <= LARGEST_IN_GIT
    return ALGORITHMS[len(digest)] == "sha1" or (small and blob_name(path) == digest)


def has_digest(path: Path, expected: str, advance: Callable[[int], None]) -> bool:
    size, name = path.stat().st_size, ALGORITHMS[len(expected)]
    starts = [b"", b"blob %d\0" % size] if may_be_git_id(path, expected) else [b""]
    digests = [hashlib.new(name, start, usedforsecurity=False) for start in starts]
    with open_binary(path) as file:
        for chunk in chunks(file, 0, size, advance):
            for digest in digests:
                digest.update(chunk)
    return any(digest.hexdigest() == expected for digest in digests)


def chunks(
    file: Any, offset: int, length: int, advance: Callable[[int], None]
) -> Iterator[memoryview]:
    """Each is overwritten by the next."""
    buffer = memoryview(bytearray(min(length, CHUNK_BYTES)))
    file.seek(offset)
    starts = range(offset, stop := offset + length, CHUNK_BYTES)
    for start in ahead(file, starts, lambda start: (start, min(CHUNK_BYTES, stop - start))):
        if not (got := file.readinto(buffer[: stop - start])):
            return
        yield buffer[:got]
        advance(got)
