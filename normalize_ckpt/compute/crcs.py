"""The CRCs of what a job reads from torch's zips, so that testing them takes no second pass."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from zlib_ng.zlib_ng import crc32, crc32_combine  # several times as fast as many systems' zlib

from normalize_ckpt.compute.hashing import chunks


class Crcs:
    """Of runs of consecutive reads from these files. Several threads may note their reads."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        # For each file, by the offset at which a run stops: its start, and its CRC.
        self._runs: dict[Path, dict[int, tuple[int, int]]] = {file: {} for file in files}

    def note(self, path: Path, offset: int, data: memoryview) -> None:
        if (runs := self._runs.get(path)) is not None:
            start, crc = runs.pop(offset, (offset, 0))
            stop, run = offset + len(data), (start, crc32(data, crc))
            runs[stop] = min(run, runs.get(stop, run))  # of two that stop here, the longer

    def of(
        self, file: BinaryIO, path: Path, advance: Callable[[int], None]
    ) -> Callable[[int, int], int]:
        """Gives the CRC from an offset on, for a length. It reads what no run has covered."""
        runs = sorted((start, stop, crc) for stop, (start, crc) in self._runs.get(path, {}).items())

        def read(start: int, stop: int, crc: int) -> int:
            for chunk in chunks(file, start, stop - start, advance):
                crc = crc32(chunk, crc)
            return crc

        def crc_of(offset: int, length: int) -> int:
            total, end = 0, offset + length
            for start, stop, crc in runs[bisect_left(runs, (offset,)) : bisect_left(runs, (end,))]:
                if offset <= start and stop <= end:
                    total = crc32_combine(read(offset, start, total), crc, stop - start)
                    offset = stop
            return read(offset, end, total)

        return crc_of
