"""Runs tasks on threads, with progress, and stops them all at the first failure or signal."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from normalize_ckpt.report import Progress

TICK_SECONDS = 0.1
Task = TypeVar("Task")
Value = TypeVar("Value")


class Stopped(BaseException):
    """Unwinds a thread as a signal unwinds the main one."""


class WorkerPool:
    """Threads that take tasks from one queue, count their bytes and stop together.

    Once they are too few to fill half of the `cores`, each may start helpers of its own.
    """

    def __init__(self, total: int, progress: Progress | None, cores: int = 1) -> None:
        self._total, self._progress, self._cores = total, progress, cores
        self.has_spare_cores = False
        self._counts: dict[int, int] = {}
        self._stop = threading.Event()

    def advance(self, nbytes: int) -> None:
        if self._stop.is_set():
            raise Stopped
        thread = threading.get_ident()
        self._counts[thread] = self._counts.get(thread, 0) + nbytes

    def run(
        self, threads: int, tasks: Sequence[Task], work: Callable[[Iterator[Task]], Value]
    ) -> list[Value]:
        """Each thread calls `work` once, with an iterator of tasks, and gives one result."""
        queue: SimpleQueue[Task] = SimpleQueue()
        for task in tasks:
            queue.put(task)

        def take() -> Iterator[Task]:
            with suppress(Empty):
                while not self._stop.is_set():
                    yield queue.get_nowait()
            busy.pop()
            self.has_spare_cores = 2 * len(busy) <= self._cores

        busy = list(range(threads))
        self.has_spare_cores = 2 * threads <= self._cores
        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = [pool.submit(work, take()) for _ in range(threads)]
                pending = set(futures)
                while pending:
                    if self._progress:
                        self._progress(sum(list(self._counts.values())), self._total)
                    done, pending = wait(pending, TICK_SECONDS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
            finally:
                self._stop.set()
        if self._progress:
            self._progress(self._total, self._total)
        return [future.result() for future in futures]
