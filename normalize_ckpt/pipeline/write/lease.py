"""A prefix that one run has to itself, by conditional writes to its state file.

Nothing frees the claim of a run that was killed. So another job waits until it has expired, while
the same job takes it over at once, and the run that lost it completes no more files.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from normalize_ckpt.buckets.client import ConflictError, Key, Version
from normalize_ckpt.errors import EnvironmentFailure, NormalizeError

RENEW_SECONDS, EXPIRY_SECONDS = 15, 120


class Seen(NamedTuple):
    state: dict[str, Any]
    version: Version | None = None
    modified: float = 0

    def seconds_held_against(self, job: str) -> float:
        held = self.state.get("writing") not in (None, job)
        return max(0, self.modified + EXPIRY_SECONDS - time.time()) if held else 0


def read_state(key: Key) -> Seen:
    try:
        data, found, version = key.read()
    except FileNotFoundError:
        return Seen({})
    with suppress(ValueError, RecursionError, AttributeError):
        if isinstance((state := json.loads(data)).get("files"), dict):
            return Seen(state, version, found.modified)
    return Seen({}, version)


def require_held(key: Key, run: str) -> Seen:
    if (seen := read_state(key)).state.get("run") != run:
        message = f"another run has taken over {key.split()[0]}"
        raise EnvironmentFailure(message, "wait for it to finish")
    return seen


class Lease:
    """Its first write succeeds only if the state file is still of this `version`."""

    def __init__(self, key: Key, version: Version | None) -> None:
        self.run, self._key, self._version = os.urandom(8).hex(), key, version
        self._writes, self._lock = 0, threading.Lock()

    def put(self, state: dict[str, Any]) -> None:
        with self._lock:
            self._writes += 1  # so that each has a new ETag
            content = json.dumps(state | {"run": self.run, "writes": self._writes}).encode()
            try:
                self._version = self._key.swap(content, self._version)
            except ConflictError:  # perhaps with a write of ours whose answer was lost
                state, self._version, _ = require_held(self._key, self.run)
                if state["writes"] != self._writes:
                    self._version = self._key.swap(content, self._version)

    @contextmanager
    def renewed(self, state: dict[str, Any]) -> Iterator[None]:
        over = threading.Event()

        def renew() -> None:
            while not over.wait(RENEW_SECONDS):
                with suppress(NormalizeError, OSError):  # the run's own requests will tell
                    self.put(state)

        (thread := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()
