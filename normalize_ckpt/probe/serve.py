"""Answers questions, each in a fork: vLLM is imported once, and nothing else carries over.

A question has the `folder` with the config and the weights' header, `dtype`, `parallel`
and `gpus`.
The answer is a `trace` for the first GPU family, with the others for which it `holds`, the
parameters left at their `defaults`, and whether vLLM uses its `transformers_backend`. Or else
the engine `rejects` the model, or it is `untraceable`.
"""

import gc
import json
import multiprocessing
import os
import re
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from normalize_ckpt.findings import some
from normalize_ckpt.parallel import Parallel
from normalize_ckpt.probe import stage
from normalize_ckpt.probe.memory import UntraceableError
from normalize_ckpt.probe.rank import TracedRank, configure, preload, read_headers, trace_rank
from normalize_ckpt.probe.whole import joined_trace
from normalize_ckpt.rank_record import encode
from normalize_ckpt.trace import Header

# Errors that come of tracing without a GPU or values, and say nothing about the model.
OURS = (UntraceableError, ImportError, NotImplementedError, OSError, MemoryError, BrokenExecutor)
OUR_WORDS = re.compile(
    r"\b(cuda|meta|(magic)?mock|deepgemm|triton|cutlass|flashinfer|tokenizer|inspected)\b|remote.code",
    re.I,
)
LONGEST_MESSAGE = 400
WORTH_A_FORK, MOST_WORKERS = 0.5, 4  # seconds that a rank takes; and processes


def serve(questions: Iterable[str], answers: TextIO) -> None:
    gc.disable()  # it would spend seconds on what the imports make, and find nothing
    stage.set_up()
    preload()
    gc.freeze()
    gc.enable()
    for line in questions:
        if not (child := os.fork()):
            try:
                answers.write(json.dumps(_answer(**json.loads(line))) + "\n")
                answers.flush()
                os._exit(0)
            finally:
                os._exit(1)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            answers.write(json.dumps({"crashed": status}) + "\n")
            answers.flush()


def _answer(folder: str, dtype: str, parallel: list[Any], gpus: list[str]) -> dict[str, Any]:
    question = _Question(folder, dtype, Parallel(*parallel), read_headers(Path(folder)))
    size, leaders = question.parallel.size, range(0, question.parallel.size, question.parallel.tp)
    try:
        started = time.process_time()
        first = question.trace(gpus[0], 0)
        tasks = [(gpus[0], rank) for rank in range(1, size)]
        tasks += [(gpu, rank) for gpu in gpus[1:] for rank in leaders]
        with _mapper(parallel=time.process_time() - started > WORTH_A_FORK and size > 2) as each:
            tried = dict(zip(tasks, each(question.attempt, tasks), strict=True))
        # A rank that failed is run again here, for its error.
        ranks = [first, *(tried[task] or question.trace(*task) for task in tasks[: size - 1])]
        trace = joined_trace(question.weights, question.parallel, ranks)
        defaults = question.defaults(gpus[0], ranks)
    except Exception as error:
        traceback.print_exc()
        return _failure(error, folder)
    holds = [gpu for gpu in gpus[1:] if all(tried[gpu, r] == ranks[r] for r in leaders)]
    return {
        "trace": encode(trace),
        "holds": holds,
        "defaults": defaults,
        "transformers_backend": first.transformers_backend,
    }


class _Question(NamedTuple):
    folder: str
    dtype: str
    parallel: Parallel
    weights: dict[str, Header]

    def trace(self, gpu: str, rank: int) -> TracedRank:
        stage.become(gpu)
        config = configure(self.folder, self.dtype, self.parallel)
        return trace_rank(config, self.parallel, rank, self.weights)

    def attempt(self, task: tuple[str, int]) -> TracedRank | None:
        try:
            return self.trace(*task)
        except Exception:
            return None

    def defaults(self, gpu: str, ranks: list[TracedRank]) -> list[str]:
        """A gap in a parameter may be padding, or another rank's share. One GPU that pads nothing
        has neither, so what stays unfilled there is missing from the checkpoint.
        """
        names = sorted({name for rank in ranks for name in rank.defaults})
        filled = {name for rank in ranks for name, slot in rank.layout.items() if slot.pieces}
        if not (partial := sorted(filled.intersection(names))):
            return names
        stage.stop_padding_experts()
        if alone := self._replace(parallel=Parallel()).attempt((gpu, 0)):
            return sorted(alone.defaults)
        raise UntraceableError(f"it fills only part of {some(partial)}, which may be padded")


@contextmanager
def _mapper(parallel: bool) -> Iterator[Callable[..., Iterable[TracedRank | None]]]:
    if not parallel:
        yield map
        return
    workers = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        yield pool.map


def _failure(error: Exception, folder: str) -> dict[str, str]:
    text = str(error)
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):  # pydantic's
        first = error.errors()[0]
        text = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    message = " ".join(text.replace(folder, ".").split())[:LONGEST_MESSAGE]
    ours = isinstance(error, OURS) or OUR_WORDS.search(message)
    if not isinstance(error, UntraceableError | ValueError):
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = f"{type(error).__name__}: {message or place.line}"
    return {"untraceable" if ours else "rejects": message}
