"""What one call has seen of its buckets: each folder's listing, and the small reads.

Objects are read as they were listed, so one that is replaced meanwhile fails its next read.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from normalize_ckpt.buckets.client import REQUESTS, Key, Object, store_of

Listing = dict[str, Object | None]
CACHED_BYTES = 48 << 20

_lock = threading.Lock()
_calls: list[None] = []
_listings: dict[Key, Listing | PermissionError] = {}
_heads: dict[Key, Object] = {}  # in the folders that may not be listed
_blocks: OrderedDict[tuple[Key, Object, int, int], Future[memoryview]] = OrderedDict()
_cached = 0


@contextmanager
def snapshot() -> Iterator[None]:
    """Outside of this, nothing is remembered. The variables are read anew for each."""
    _forget_all()
    _calls.append(None)
    try:
        yield
    finally:
        _calls.pop()
        if not _calls:
            _forget_all()


def _forget_all() -> None:
    global _cached
    with _lock:
        for known in (_listings, _heads, _blocks):
            known.clear()
        _cached = 0
    store_of.cache_clear()


def forget(folder: Key) -> None:
    """With all that lies under it."""
    for known in (_listings, _heads):
        for key in list(known):
            if f"{key}/".startswith(f"{folder}/"):
                known.pop(key, None)


def in_use() -> bool:
    return bool(_listings)


def listing(folder: Key) -> Listing:
    if (found := _listings.get(folder)) is None:
        try:
            found = folder.entries()
        except PermissionError as error:
            found = error
        found = _listings.setdefault(folder, found) if _calls else found
    if isinstance(found, PermissionError):
        raise found.with_traceback(None)
    return found


def head(key: Key) -> Object:
    found = _heads.get(key) or key.head()
    return _heads.setdefault(key, found) if _calls else found


def block(key: Key, version: Object, start: int, stop: int) -> Future[memoryview]:
    """Headers are read in small steps, and more than once."""
    global _cached
    with _lock:
        if (wanted := (key, version, start, stop)) not in _blocks:
            _blocks[wanted] = REQUESTS.submit(key.fetch, version, start, stop)
            _cached += stop - start
        _blocks.move_to_end(wanted)
        found = _blocks[wanted]
        while _cached > CACHED_BYTES:
            (*_, first, last), _ = _blocks.popitem(last=False)
            _cached -= last - first
    return found
