"""Hashes files on all cores."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from io import FileIO
from pathlib import Path

from normalize_ckpt.compute.limits import usable_cores, usable_descriptors
from normalize_ckpt.compute.workers import WorkerPool
from normalize_ckpt.report import Progress

CHUNK_BYTES = 256 << 10  # still in the cache when it is hashed
# The cache names a large file after its SHA-256, and a small one after its id in git.
GIT_ID_LENGTH = 40


def visible_files(folder: Path) -> set[str]:
    found = set()
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "." and name != "lost+found"]
        links = [name for name in folders if Path(place, name).is_symlink()]
        visible = (name for name in (*files, *links) if name[0] != ".")
        found |= {Path(place, name).relative_to(folder).as_posix() for name in visible}
    return found


def differing(
    expected: Mapping[Path, str], threads: int | None, progress: Progress | None
) -> set[Path]:
    sizes = {file: file.stat().st_size for file in expected}
    pool = WorkerPool(sum(sizes.values()), progress)

    def work(files: Iterator[Path]) -> set[Path]:
        buffer, changed = memoryview(bytearray(CHUNK_BYTES)), set()
        for path in files:
            in_git = len(expected[path]) == GIT_ID_LENGTH
            digest = hashlib.sha1(b"blob %d\0" % sizes[path]) if in_git else hashlib.sha256()
            with FileIO(path) as file:
                while got := file.readinto(buffer):
                    digest.update(buffer[:got])
                    pool.advance(got)
            if digest.hexdigest() != expected[path]:
                changed.add(path)
        return changed

    threads = max(1, min(threads or 2 * usable_cores(), usable_descriptors()))
    return set().union(*pool.run(threads, sorted(sizes, key=lambda file: -sizes[file]), work))
