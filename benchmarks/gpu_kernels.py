"""Each Triton kernel's speed, beside a device-to-device copy and eager torch.

A kernel's bytes are its inputs and its bfloat16 output, each counted once.
"""

import torch
from triton.testing import do_bench

from benchmarks import eager
from normalize_ckpt.kernels.cuda import Cuda
from tests.support import bands

ROWS, COLS = 8192, 16384  # several times the GPU's cache
CASES = {name: {"source": name} for name in bands.SOURCES} | {
    "merge, rank 16": {"source": "BF16", "ranks": [16]},
    "merge, rank 64": {"source": "BF16", "ranks": [64]},
    "merge, rank 256": {"source": "BF16", "ranks": [256]},
    "DoRA, rank 16": {"source": "BF16", "ranks": [16], "dora": True},
}


class Replay(Cuda):
    """Runs a band once, then repeats its launches on the data that is already on the GPU."""

    def __init__(self, band):
        super().__init__()
        self.launches = []
        self.result = torch.from_numpy(self.run(band)).view(torch.bfloat16)

    def launch(self, *arguments):
        self.launches.append(arguments)
        super().launch(*arguments)

    def __call__(self):
        for arguments in self.launches:
            super().launch(*arguments)


def seconds(work):
    return do_bench(work, warmup=10, rep=50, return_mode="median") / 1e3


def copy_rate():
    source = torch.randint(256, (ROWS * COLS * 2,), dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: target.copy_(source))


def eager_seconds(name, band, ours):
    peer = eager.merge if band.updates else eager.DECODERS.get(name)
    if peer is None:
        return None
    parts = [torch.from_numpy(part).cuda() for part in band.parts]
    extra = [x for update in band.updates for x in update]
    extra = [torch.from_numpy(x).cuda() if hasattr(x, "shape") else x for x in extra]
    theirs = peer(parts, ROWS, COLS, *extra).flatten()
    torch.testing.assert_close(ours.cuda(), theirs, equal_nan=True)
    return seconds(lambda: peer(parts, ROWS, COLS, *extra))


def main():
    copy = copy_rate()
    print(f"{torch.cuda.get_device_name()}: a copy moves {copy / 1e9:.0f} GB/s\n")
    print("| Kernel | G values/s | GB/s | Of a copy | Against eager torch |\n|---|--:|--:|--:|--:|")
    for name, case in CASES.items():
        band = bands.band(rows=ROWS, cols=COLS, **case)
        replay = Replay(band)
        ours, theirs = seconds(replay), eager_seconds(name, band, replay.result)
        rate = (sum(map(len, band.parts)) + band.total * 2) / ours
        against = f"{theirs / ours:.1f}x" if theirs else ""
        cells = f"{band.total / ours / 1e9:.0f} | {rate / 1e9:.0f} | {rate / copy:.0%} | {against}"
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
