"""The least that checksummed work can cost: all cores read and hash, and perhaps write and sync.

Usage: python floor.py FILE [OUT_FOLDER]
"""

import hashlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHUNK = 1 << 20
THREADS = 2 * len(os.sched_getaffinity(0))
PARTS = max(8, THREADS)


def work(part):
    source, folder = Path(sys.argv[1]), sys.argv[2:]
    start, stop = (source.stat().st_size * n // PARTS for n in (part, part + 1))
    buffer, digest = memoryview(bytearray(CHUNK)), hashlib.sha256()
    with source.open("rb", buffering=0) as reader:
        reader.seek(start)
        chunks = (
            buffer[: reader.readinto(buffer[:left])] for left in range(stop - start, 0, -CHUNK)
        )
        if not folder:
            for chunk in chunks:
                digest.update(chunk)
            return
        Path(*folder).mkdir(exist_ok=True)
        with Path(*folder, str(part)).open("wb", buffering=0) as writer:
            for chunk in chunks:
                digest.update(chunk)
                writer.write(chunk)
            os.fsync(writer.fileno())


if __name__ == "__main__":
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(PARTS)))
