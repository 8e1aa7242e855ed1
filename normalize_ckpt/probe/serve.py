"""Answers questions, each in a fork: vLLM is imported once, and nothing else carries over.

A question has the `folder` with the config and the weights' header, `dtype`, `tp` and `gpus`.
The answer is a `trace` for the first GPU family, with the others for which it `holds`, and the
parameters left at their `defaults`. Or else the engine `rejects` the model, or it is `untraceable`.
"""

import gc
import json
import os
import re
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from normalize_ckpt.formats.rank_record import encode
from normalize_ckpt.probe import stage
from normalize_ckpt.probe.memory import UntraceableError
from normalize_ckpt.probe.rank import configure, preload, read_headers, trace_rank
from normalize_ckpt.probe.whole import assemble

# Errors that come of the make-believe, and say nothing about the model.
OURS = (UntraceableError, ImportError, NotImplementedError, OSError, MemoryError)
OUR_WORDS = re.compile(r"cuda|meta|mock|gemm|triton|cutlass|flash|remote.code|tokenizer", re.I)
LONGEST_MESSAGE = 400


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


def _answer(folder: str, dtype: str, tp: int, gpus: list[str]) -> dict[str, Any]:
    try:
        weights = read_headers(Path(folder))
        stage.become(gpus[0])
        config = configure(folder, dtype, tp)
        ranks = [trace_rank(config, rank, weights) for rank in range(tp)]
        trace, holds = assemble(weights, ranks), []
    except Exception as error:
        traceback.print_exc()
        message = " ".join(str(error).replace(folder, ".").split())[:LONGEST_MESSAGE]
        ours = isinstance(error, OURS) or OUR_WORDS.search(message)
        if not isinstance(error, UntraceableError | ValueError):
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = f"{type(error).__name__} in {place.name}: {message or place.line}"
        return {"untraceable" if ours else "rejects": message}
    for gpu in gpus[1:]:
        stage.become(gpu)
        try:
            holds += [gpu] * (trace_rank(configure(folder, dtype, tp), 0, weights) == ranks[0])
        except Exception:  # then the files are not known to fit that family
            traceback.print_exc()
    defaults = sorted({name for rank in ranks for name in rank.defaults})
    return {"trace": encode(trace), "holds": holds, "defaults": defaults}
