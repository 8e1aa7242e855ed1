"""Writing a file into a bucket as it is made."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Full, Queue

from normalize_ckpt.buckets.client import REQUESTS, Key
from normalize_ckpt.buckets.path import status_of
from normalize_ckpt.compute.workers import TICK_SECONDS, Stopped
from normalize_ckpt.errors import changed
from normalize_ckpt.pipeline.write.output import Output

SMALLEST_PART, MOST_PARTS = 5 << 20, 10_000  # S3's limits on a multipart upload
IN_FLIGHT_BYTES, USUAL_PARTS = 64 << 20, 4  # for all the files that a thread has open


def upload_sizes(nbytes: int, files: int) -> tuple[int, int]:
    """The size of a file's parts, and how many it holds: one fills while the others are sent."""
    part = max(SMALLEST_PART, IN_FLIGHT_BYTES // USUAL_PARTS // files, -(-nbytes // MOST_PARTS))
    return part, max(2, IN_FLIGHT_BYTES // files // part)


class Upload(Output):
    """One of some `files` that are open together. Its own thread sends it, so they overlap.

    The object appears only if it gets just `nbytes`, and `confirm` then raises nothing.
    `stamp` is set when it is finished.
    """

    def __init__(self, key: Key, nbytes: int, files: int, confirm: Callable[[], None]) -> None:
        self._key, self._nbytes, self._left, self._confirm = key, nbytes, nbytes, confirm
        self._digest, self._queue = hashlib.sha256(), Queue[bytes | None](1)
        part, held = upload_sizes(nbytes, files)
        settings = {"use_multipart": nbytes > part, "chunk_size": part, "max_concurrency": held}
        self._thread = ThreadPoolExecutor(1)
        self._sent = self._thread.submit(key.put, self._chunks(), **settings)

    def _chunks(self) -> Iterator[bytes]:
        left = self._nbytes
        while left:
            if (chunk := self._queue.get()) is None:
                raise Stopped
            left -= len(chunk)
            yield chunk
        REQUESTS.submit(self._confirm).result()  # obstore cannot be called from within itself

    def write(self, data: bytes | memoryview) -> None:
        self._digest.update(data)
        self._left -= len(data)
        if self._left < 0:
            raise changed(f"the source of {self._key}")
        if data and not self._hand_over(bytes(data)):  # obstore keeps it, and bands are reused
            self._sent.result()

    def _hand_over(self, chunk: bytes | None) -> bool:
        while not self._sent.done():
            with suppress(Full):
                self._queue.put(chunk, timeout=TICK_SECONDS)
                return True
        return False

    def finish(self) -> str:
        if self._left:
            raise changed(f"the source of {self._key}")
        self.stamp = [self._nbytes, status_of(self._nbytes, self._sent.result()).st_mtime_ns]
        return self._digest.hexdigest()

    def close(self) -> None:
        """Waits until an unfinished upload has been aborted."""
        if self._left:
            self._hand_over(None)
        self._thread.shutdown()
