"""Ray's start and end, kept out of the way of signals."""

import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any

from normalize_ckpt.compute.workers import TICK_SECONDS
from normalize_ckpt.signals import exiting

LONGEST_DEATH_SECONDS = 0.5


@contextmanager
def session(address: str, settings: dict[str, Any]) -> Iterator[None]:
    """On the main thread, Ray would take over SIGTERM, and be deaf for seconds while it starts."""
    import ray

    started: Future[None] = Future()
    finished = threading.Event()

    def host() -> None:
        try:
            ray.init(address, **settings)
            started.set_result(None)
        except BaseException as error:
            started.set_exception(error)
        finished.wait()  # on Linux, Ray's processes die with the thread that started them
        ray.shutdown()

    on_main = threading.current_thread() is threading.main_thread()
    handler, waiting = signal.getsignal(signal.SIGTERM), True
    (thread := threading.Thread(target=host, daemon=True)).start()
    try:
        while waiting:
            waiting = not wait([started], TICK_SECONDS).done
            if on_main and handler is not None:  # Ray's native code puts in one that dumps a stack
                signal.signal(signal.SIGTERM, handler)
        started.result()
        yield
    finally:
        try:
            if not exiting.is_set():
                finished.set()
                thread.join()
        finally:
            if exiting.is_set():  # Ray's own shutdown takes two seconds
                _kill_descendants()


def _kill_descendants() -> None:
    import psutil  # Ray brings it

    stopped: set[Any] = set()
    # Stopped first, so that none starts another, or loses the parent that it is found by.
    while found := set(psutil.Process().children(recursive=True)) - stopped:
        for process in found:
            with suppress(psutil.Error):
                process.suspend()
        stopped |= found
    for process in stopped:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + LONGEST_DEATH_SECONDS
    for process in stopped:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)
