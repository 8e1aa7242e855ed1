"""The CPU back end."""

import ctypes

import numpy as np

from normalize_ckpt.kernels.cpu.tile import PANEL, WIDEST
from normalize_ckpt.kernels.device import SLACK, Bytes, Device, Floats, Kernel, Sizes


class Cpu(Device[Bytes]):
    """With `generic`, kernels use only the instructions that every such processor has."""

    band_bytes = 2 << 20  # stays in the cache, yet is large enough to hide the cost of Python

    def __init__(self, generic: bool = False) -> None:
        super().__init__()
        self._generic = generic
        self._buffers: dict[str, Bytes] = {}

    def staging(self, name: str, nbytes: int) -> Bytes:
        if name not in self._buffers or len(self._buffers[name]) < nbytes + SLACK:
            memory = np.empty(nbytes + SLACK + 64, np.uint8)
            self._buffers[name] = memory[-memory.ctypes.data % 64 :]  # start on a cache line
        return self._buffers[name][:nbytes]

    def allocate(self, name: str, nbytes: int) -> Bytes:
        return self.staging(name, nbytes)

    def upload(self, name: str, data: Bytes) -> Bytes:
        return self.stage(name, data)

    def arrange(self, down: Floats) -> Floats:
        if spare := -down.shape[1] % (PANEL * WIDEST):
            down = np.pad(down, ((0, 0), (0, spare)))
        return down.reshape(len(down), -1, PANEL).swapaxes(0, 1)

    def launch(self, kernel: Kernel, parts: list[Bytes], out: Bytes, sizes: Sizes) -> None:
        from normalize_ckpt.kernels.cpu import compiler, programs  # a copy never loads LLVM

        pointers = (ctypes.c_void_p * programs.MOST_PARTS)(*[part.ctypes.data for part in parts])
        if compiler.function(kernel, self._generic)(pointers, out.ctypes.data, *sizes):
            raise OverflowError

    def download(self, buffer: Bytes, nbytes: int, name: str = "result") -> Bytes:
        return buffer
