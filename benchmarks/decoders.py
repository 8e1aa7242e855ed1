"""Each decoder's rate on one core, beside libggml's. `make bench` runs this.

libggml decodes only to float32, so that is where the two are compared. Jobs write bfloat16.
"""

import sys
import time
from functools import partial

import numpy as np

from normalize_ckpt.dtypes import DType
from normalize_ckpt.kernels.cpu import Cpu
from tests.support import bands, libggml

ROWS, COLS = 256, 2048  # a job's band of float32
ROUNDS = 40


def ours(name, dtype):
    """Its parts are where a job reads them to."""
    cpu, band = Cpu(), bands.band(name, ROWS, COLS, dtype)
    staged = [cpu.stage(f"part {i}", part) for i, part in enumerate(band.parts)]
    return partial(cpu.run, band._replace(parts=staged))


def theirs(name):
    (blocks,) = bands.band(name, ROWS, COLS).parts
    return partial(libggml.decode, name, blocks, np.empty(ROWS * COLS, np.float32))


def rates(runs):
    """Values a nanosecond: the best of several turns, in CPU time."""
    best = [0.0] * len(runs)
    for _ in range(ROUNDS):
        for i, run in enumerate(runs):
            run()  # brings its buffers back into the cache
            started = time.thread_time_ns()
            run()
            best[i] = max(best[i], ROWS * COLS / (time.thread_time_ns() - started))
    return best


def main(names):
    if not libggml.library():
        print(f"libggml is not in {libggml.FOLDER}, so that peer is left out", file=sys.stderr)
    print("\nDecoders on one core, in G values a second\n")
    print("| Format | To bfloat16 | To float32 | libggml, to float32 | Faster than libggml |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        peers = [theirs(name)] if name in bands.GGML and libggml.library() else []
        short, wide, *peer = rates([ours(name, DType.BF16), ours(name, DType.F32), *peers])
        against = f"{peer[0]:.2f} | {wide / peer[0]:.1f}x" if peer else " | "
        print(f"| {name} | {short:.2f} | {wide:.2f} | {against} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or bands.SOURCES)
