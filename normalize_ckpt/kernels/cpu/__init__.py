"""The CPU back end."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from normalize_ckpt.dtypes import DType
from normalize_ckpt.kernels.cpu.tile import MOST_PARTS, PANEL, SQUARE, WIDEST
from normalize_ckpt.kernels.device import SLACK, Bytes, Device, Floats, Kernel, Sizes
from normalize_ckpt.tensors import Codec

UNSIGNED = {1: DType.U8, 2: DType.U16, 4: DType.U32, 8: DType.U64}


class Memory(NamedTuple):
    """numpy is slow to tell an array's address, so it is asked once."""

    data: Bytes
    address: int
    whole: Bytes  # which `data` is the start of


@cache
def _function(kernel: Kernel, generic: bool) -> Callable[..., int]:
    from normalize_ckpt.kernels.cpu import compiler  # a copy never loads LLVM

    return compiler.function(kernel, generic)


class Cpu(Device[Memory]):
    """With `generic`, kernels use only the instructions that every such processor has."""

    band_bytes = 2 << 20  # stays in the cache, yet is large enough to hide the cost of Python

    def __init__(self, generic: bool = False) -> None:
        super().__init__()
        self._generic = generic
        self._buffers: dict[str, Memory] = {}
        self._parts = (ctypes.c_void_p * MOST_PARTS)()

    def staging(self, name: str, nbytes: int) -> Bytes:
        return self.allocate(name, nbytes).data

    def allocate(self, name: str, nbytes: int) -> Memory:
        memory = self._buffers.get(name)
        if memory and len(memory.data) == nbytes:
            return memory
        if memory and len(memory.whole) >= nbytes + SLACK:
            _, address, whole = memory
        else:
            whole = np.empty(nbytes + SLACK + 64, np.uint8)
            whole = whole[-whole.ctypes.data % 64 :]  # start on a cache line
            address = whole.ctypes.data
        memory = self._buffers[name] = Memory(whole[:nbytes], address, whole)
        return memory

    def upload(self, name: str, data: Bytes) -> Memory:
        memory = self.allocate(name, len(data))
        if memory.data is not data:
            memory.data[:] = data
        return memory

    def arrange(self, down: Floats) -> Floats:
        if spare := -down.shape[1] % (PANEL * WIDEST):
            down = np.pad(down, ((0, 0), (0, spare)))
        return down.reshape(len(down), -1, PANEL).swapaxes(0, 1)

    def launch(self, kernel: Kernel, parts: list[Memory], out: Memory, sizes: Sizes) -> None:
        if self._call(kernel, [part.address for part in parts], out.address, sizes):
            raise OverflowError

    def download(self, buffer: Memory, nbytes: int, name: str = "result") -> Bytes:
        return buffer.data

    def transpose(self, values: NDArray[Any], out: NDArray[Any]) -> None:
        """`out[...] = values`, several times as fast where the two run along different axes."""
        size, step = out.itemsize, values.strides[0] // out.itemsize
        if out.ndim != 2 or min(out.shape) < SQUARE or out.strides[1] != size or step not in (1, 2):
            out[...] = values
            return
        kernel = Kernel("transpose", Codec("plain", (step,)), UNSIGNED[size])
        parts = [values.ctypes.data, values.strides[1], out.strides[0]]
        self._call(kernel, parts, out.ctypes.data, Sizes(out.size, out.shape[1]))

    def read_rows(self, descriptor: int, offset: int, stride: int, out: Bytes) -> int:
        """Reads the rows of `out` from a file, `stride` bytes apart. Says how many came whole."""
        pread = ctypes.cast(ctypes.CDLL(None).pread, ctypes.c_void_p).value or 0
        kernel, parts = Kernel("read_rows", Codec("plain"), DType.U8), [pread, offset, stride]
        return self._call(kernel, parts, out.ctypes.data, Sizes(out.size, out.shape[1], descriptor))

    def _call(self, kernel: Kernel, parts: list[Any], out: int, sizes: Sizes) -> int:
        self._parts[: len(parts)] = parts
        return _function(kernel, self._generic)(self._parts, out, *sizes)
