"""Fetches ranges before they are read, so that latency does not set the speed."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from normalize_ckpt.buckets.client import REQUESTS

Step = TypeVar("Step")
AHEAD_BYTES, AHEAD_REQUESTS, AHEAD_STEPS = 16 << 20, 64, 512
LARGEST_REQUEST = 4 << 20
LARGEST_GAP = 16 << 10  # ranges that are closer are joined


class Fetchable(Protocol):
    def fetch(self, start: int, stop: int) -> memoryview: ...


Range = tuple[Fetchable, int, int]  # with its start and stop


@dataclass
class _Request:
    start: int
    stop: int
    last_step: int  # that needs it
    answer: Future[memoryview] | None = None


class ReadAhead:
    """For one thread. A range is fetched once for all the steps nearby that need it."""

    def __init__(self) -> None:
        self._requests: dict[object, list[_Request]] = {}
        self._unsent: list[tuple[Fetchable, _Request]] = []
        self._following = False

    def follow(
        self, steps: Iterable[Step], ranges_of: Callable[[Step], Iterable[Range]]
    ) -> Generator[Step, None, None]:
        """Gives the steps back, each once its ranges and those of the next ones are on their way.

        The first is fetched alone, since a comparison often ends there.
        """
        if self._following:  # these are part of a larger step
            yield from steps
            return
        coming, waiting = enumerate(steps), deque[tuple[int, Step]]()
        loads = deque[tuple[int, int]]()  # the new bytes and requests of each waiting step

        def plan(most_steps: int) -> None:
            nbytes, requests = (sum(load[i] for load in loads) for i in (0, 1))
            if max(nbytes / AHEAD_BYTES, requests / AHEAD_REQUESTS, len(loads) / most_steps) > 0.5:
                return  # many at a time can be joined
            for number, step in coming:
                before = len(self._unsent)
                new = sum(self._add(*each, number) for each in ranges_of(step))
                waiting.append((number, step))
                loads.append((new, len(self._unsent) - before))
                nbytes, requests = nbytes + new, requests + loads[-1][1]
                if nbytes >= AHEAD_BYTES or requests >= AHEAD_REQUESTS or len(loads) >= most_steps:
                    break
            self._send()

        self._following = True
        try:
            plan(1)
            if waiting:
                loads.popleft()
                yield waiting.popleft()[1]
                plan(AHEAD_STEPS)
            while waiting:
                (number, step), _ = waiting.popleft(), loads.popleft()
                plan(AHEAD_STEPS)
                self._drop(number)
                yield step
        finally:
            self._following = False
            self._unsent.clear()
            self._drop(float("inf"))

    def read_into(self, file: object, offset: int, out: memoryview) -> int:
        """As many bytes as one request has from `offset` on. 0 if they were not expected."""
        for request in self._requests.get(file, ()):
            if request.start <= offset < request.stop and request.answer:
                data = request.answer.result()[offset - request.start :][: len(out)]
                out[: len(data)] = data
                return len(data)
        return 0

    def _add(self, file: Fetchable, start: int, stop: int, step: int) -> int:
        """Returns how many of these bytes are new."""
        requests, new = self._requests.setdefault(file, []), 0
        near = [r for r in requests if start - LARGEST_GAP <= r.stop and r.start < stop]
        while start < stop:
            if not (request := next((r for r in near if r.start <= start < r.stop), None)):
                end = min(
                    stop, start + LARGEST_REQUEST, *(r.start for r in near if r.start > start)
                )
                request = max((r for r in near if r.stop <= start), key=_stop, default=None)
                if not request or request.answer or end - request.start > LARGEST_REQUEST:
                    near.append(request := _Request(start, end, step))
                    requests.append(request)
                    self._unsent.append((file, request))
                request.stop, new = end, new + end - start
            request.last_step, start = step, request.stop
        return new

    def _send(self) -> None:
        for file, request in self._unsent:
            request.answer = REQUESTS.submit(file.fetch, request.start, request.stop)
        self._unsent.clear()

    def _drop(self, step: float) -> None:
        """What only the steps before this one needed."""
        for file, requests in list(self._requests.items()):
            for request in requests:
                if request.last_step < step and request.answer:
                    request.answer.cancel()
            requests[:] = (request for request in requests if request.last_step >= step)
            if not requests:
                del self._requests[file]


def _stop(request: _Request) -> int:
    return request.stop
