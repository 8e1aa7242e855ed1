"""Each decoder's rate on one core, beside libggml's. `make bench` runs this.

Usage: python -m benchmarks.decoders [FORMAT...]

Both sides are timed as bare calls on one band. libggml needs a second pass for bfloat16, which is
what jobs write. To float32, the simplest formats run as fast as the cache takes their output.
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
DTYPES = (DType.BF16, DType.F32)


class Replay(Cpu):
    """Keeps the call that decodes a band."""

    def __init__(self, name, dtype):
        super().__init__()
        self.run(bands.band(name, ROWS, COLS, dtype))

    def launch(self, kernel, parts, out, sizes):
        self.call = partial(super().launch, kernel, parts, out, sizes)

    def __call__(self):
        self.call()


def theirs(name):
    """Into buffers that are aligned as ours are."""
    memory, (blocks,) = Cpu(), bands.band(name, ROWS, COLS).parts
    wide = memory.staging("wide", ROWS * COLS * 4).view(np.float32)
    short = memory.staging("short", ROWS * COLS * 2).view(np.uint16)
    decode, narrow = libggml.decoder(name, blocks, wide), libggml.rounder(wide, short)
    return [lambda: (decode(), narrow()), decode]


def rates(calls):
    """Values a nanosecond: the best of several turns, in CPU time."""
    best = [0.0] * len(calls)
    for _ in range(ROUNDS):
        for i, call in enumerate(calls):
            call()  # brings its buffers back into the cache
            started = time.thread_time_ns()
            call()
            best[i] = max(best[i], ROWS * COLS / (time.thread_time_ns() - started))
    return best


def main(names):
    if not libggml.library():
        print(f"libggml is not in {libggml.FOLDER}, so that peer is left out", file=sys.stderr)
    print("\nDecoders on one core, in G values a second\n")
    print("| Format | To bfloat16 | libggml | Ratio | To float32 | libggml | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names:
        peers = theirs(name) if name in bands.GGML and libggml.library() else []
        short, wide, *peer = rates([*(Replay(name, dtype) for dtype in DTYPES), *peers])
        cells = (
            f"{ours:.2f} | {peer[i]:.2f} | {ours / peer[i]:.2f}x" if peer else f"{ours:.2f} | |"
            for i, ours in enumerate((short, wide))
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or bands.SOURCES)
