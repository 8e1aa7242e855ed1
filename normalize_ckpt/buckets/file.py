"""An object as a file that can be read, in few requests."""

import io
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from normalize_ckpt.buckets import snapshot
from normalize_ckpt.buckets.ahead import LARGEST_REQUEST, Range, ReadAhead, Step
from normalize_ckpt.buckets.client import Key, Object

BLOCK = 64 << 10
LARGEST_JSON = 40 << 20  # up to this, one is fetched whole and once
MOST_SHARDS = 256  # whose headers are fetched together


class ObjectFile(io.RawIOBase):
    """A large read is one request. Small ones share blocks, which grow while they are in a row."""

    def __init__(self, key: Key, found: Object) -> None:
        self._key, self._found, self._ahead = key, found, ReadAhead()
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
        if not (got := self._ahead.read_into(self, start, out)):
            if not 0 <= start - self._held_from < len(self._held):
                self._held_from, self._held = self._fetch_around(start, len(out))
            got = len(data := self._held[start - self._held_from :][: len(out)])
            out[:got] = data
        self._position = self._run_stop = start + got
        return got

    def ahead(
        self, steps: Iterable[Step], span_of: Callable[[Step], tuple[int, int]]
    ) -> Iterable[Step]:
        """Gives the steps back. Each one's offset and length is fetched ahead of it."""

        def ranges_of(step: Step) -> list[Range]:
            offset, length = span_of(step)
            return [(self, offset, min(self._found.size, offset + length))]

        return self._ahead.follow(steps, ranges_of)

    def fetch(self, start: int, stop: int) -> memoryview:
        return self._key.fetch(self._found, start, min(stop, self._found.size))

    def _fetch_around(self, start: int, length: int) -> tuple[int, memoryview]:
        size = self._found.size
        block = size if self._key.name.endswith(".json") and size <= LARGEST_JSON else BLOCK
        length = max(length, min((start - self._run_start) // 2, LARGEST_REQUEST))
        if length > block:
            return start, self.fetch(start, start + length)
        # The last block ends with the file, as a zip's directory does.
        first = max(0, size - block) if start >= max(block, size - block) else start - start % block
        wanted = snapshot.block(self._key, self._found, first, min(size, first + block))
        if block == BLOCK and first in (0, size - block) and not wanted.done():
            for key, other in islice(self._next_shards(), MOST_SHARDS):
                same = max(0, other.size - block) if first else 0  # they will be asked for next
                snapshot.block(key, other, same, min(other.size, same + block))
        return first, wanted.result()

    def _next_shards(self) -> Iterator[tuple[Key, Object]]:
        """The later objects whose names differ from this one's only in their numbers."""
        folder, own = self._key.split()
        alike = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", own))))
        with suppress(OSError):
            for name, found in snapshot.listing(folder).items():
                if found and found.size and name > own and alike.fullmatch(name):
                    yield Key(folder.root, self._key.name.removesuffix(own) + name), found
