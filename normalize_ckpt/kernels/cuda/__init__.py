"""The CUDA back end. Importing it needs the `cuda` extra."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
import triton

from normalize_ckpt.errors import EnvironmentFailure
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.cuda import programs
from normalize_ckpt.kernels.device import SLACK, Band, Bytes, Coded, Device, Draft, Kernel, Sizes

# A fused multiply-add would round differently from the CPU, which scales and then adds.
COMPILER_OPTIONS = {"enable_fp_fusion": False}
USE_THE_CPU = "run with --device cpu"
# Triton's compiler and its interpreter are not thread-safe, and a launch holds the GIL anyway.
_launching = threading.Lock()


class Cuda(Device[torch.Tensor]):
    """One thread's stream and pinned buffers. While it waits, other threads read and hash."""

    band_bytes = 8 << 20  # large enough to hide the cost of a launch

    def __init__(self, index: int = 0) -> None:
        super().__init__()
        real = not triton.knobs.runtime.interpret
        self._place = torch.device("cuda", index) if real else torch.device("cpu")
        self._stream = torch.cuda.Stream(self._place) if real else None
        self._host: dict[str, torch.Tensor] = {}
        self._buffers: dict[str, torch.Tensor] = {}

    def run(self, band: Band) -> Bytes:
        with self._on_stream():
            return super().run(band)

    def encode(self, draft: Draft) -> Coded:
        with self._on_stream():
            return super().encode(draft)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            self._overflow = self.allocate("overflow", 4)[:4].view(torch.int32).zero_()
            yield

    def _pinned(self, name: str, nbytes: int) -> torch.Tensor:
        if name not in self._host or len(self._host[name]) < nbytes:
            pin = self._stream is not None
            self._host[name] = torch.empty(nbytes, dtype=torch.uint8, pin_memory=pin)
        return self._host[name][:nbytes]

    def staging(self, name: str, nbytes: int) -> Bytes:
        return self._pinned(name, nbytes).numpy()

    def allocate(self, name: str, nbytes: int) -> torch.Tensor:
        if name not in self._buffers or len(self._buffers[name]) < nbytes + SLACK:
            self._buffers[name] = torch.empty(nbytes + SLACK, dtype=torch.uint8, device=self._place)
        return self._buffers[name]

    def upload(self, name: str, data: Bytes) -> torch.Tensor:
        nbytes = len(data)
        self.staging(name, nbytes)[:] = data  # often in place, and numpy copies nothing onto itself
        buffer = self.allocate(name, nbytes)
        buffer[:nbytes].copy_(self._pinned(name, nbytes), non_blocking=True)
        return buffer

    def launch(
        self, kernel: Kernel, parts: list[torch.Tensor], out: torch.Tensor, sizes: Sizes
    ) -> None:
        program, grid, arguments, warps = programs.plan_launch(kernel, sizes)
        with _launching:
            program[grid](
                tuple(parts), out, self._overflow, *arguments, num_warps=warps, **COMPILER_OPTIONS
            )

    def download(self, buffer: torch.Tensor, nbytes: int, name: str = "result") -> Bytes:
        result, overflow = self._pinned(name, nbytes), self._pinned("overflow", 4)
        result.copy_(buffer[:nbytes], non_blocking=True)
        overflow.copy_(self._overflow.view(torch.uint8), non_blocking=True)
        if self._stream:  # a blocking event sleeps, which leaves the core to hashing
            self._stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        if overflow.numpy().any():
            raise OverflowError
        return result.numpy()


class CheckedCuda(Cuda):
    """Compares the first band that each kernel computes with the CPU's result."""

    def __init__(self, index: int, trusted: set[Kernel]) -> None:
        super().__init__(index)
        self._trusted = trusted  # shared by the threads of a job
        self._launched: set[Kernel] = set()

    def launch(
        self, kernel: Kernel, parts: list[torch.Tensor], out: torch.Tensor, sizes: Sizes
    ) -> None:
        self._launched.add(kernel)
        super().launch(kernel, parts, out, sizes)

    @contextmanager
    def _on_stream(self) -> Iterator[None]:
        try:
            with super()._on_stream():
                yield
        except (RuntimeError, triton.TritonError) as error:
            raise EnvironmentFailure(f"the GPU failed: {error}", USE_THE_CPU) from error

    def run(self, band: Band) -> Bytes:
        result = super().run(band)
        if not self._launched <= self._trusted:
            what = f"converting {band.codec.name} to {band.dtype.label}"
            self._trust(agree(band, result, Cpu().run(band)), what)
        return result

    def encode(self, draft: Draft) -> Coded:
        result = super().encode(draft)
        if not self._launched <= self._trusted:
            codes, scales, _ = Cpu().encode(draft)
            same = np.array_equal(result.codes, codes) and np.array_equal(result.scales, scales)
            self._trust(same, "quantizing")
        return result

    def _trust(self, agreed: bool, what: str) -> None:
        if not agreed:
            raise EnvironmentFailure(f"the GPU and the CPU disagree on {what}", USE_THE_CPU)
        self._trusted |= self._launched


def agree(band: Band, ours: Bytes, reference: Bytes) -> bool:
    """Decoders must give the same bits. A merge may differ by the rounding of its sums."""
    if np.array_equal(ours, reference):
        return True
    dtype = getattr(torch, band.dtype.label)
    a, b = (torch.from_numpy(data).view(dtype).float() for data in (ours, reference))
    largest = float(b.nan_to_num(0, 0, 0).abs().max())
    close = torch.isclose(a, b, torch.finfo(dtype).eps, largest * 2**-20, equal_nan=True)
    return bool(band.updates) and bool(close.all())


def unusable(index: int) -> str | None:
    """Why this GPU cannot run the kernels, if it cannot."""
    if triton.knobs.runtime.interpret:
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA"
    if index >= (count := torch.cuda.device_count()):
        return f"torch finds {count} GPUs"
    return None
