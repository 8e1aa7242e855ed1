"""Build a cubin of every kernel, which needs no GPU: python -m tests.support.compile_triton SM

With a further argument, it builds those that quantize instead.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from benchmarks import inputs
from normalize_ckpt import convert
from normalize_ckpt.dtypes import DType
from normalize_ckpt.kernels import cuda
from normalize_ckpt.kernels.cpu import Cpu
from normalize_ckpt.kernels.formulas import ENCODERS
from normalize_ckpt.mappings.schemes import SCHEMES
from tests.support import bands


def build(kernel, parts, sizes, sm):
    """Specialize the arguments as a launch would, then compile."""
    program, _, arguments, warps = cuda.programs.plan_launch(kernel, sizes)
    target, pointer = GPUTarget("cuda", sm, 32), torch.empty(16, dtype=torch.uint8)
    backend, options = make_backend(target), {"num_warps": warps, **cuda.COMPILER_OPTIONS}
    binder = create_function_from_signature(program.signature, program.params, backend)
    bound = binder((pointer,) * parts, pointer, pointer.view(torch.int32), *arguments, **options)
    parsed, signature, constants, attributes = program._pack_args(backend, options, *bound)
    source = ASTSource(program, signature, constants, attributes)
    return triton.compile(source, target=target, options=parsed.__dict__)


def launches():
    found = {}

    class Recorder(Cpu):
        def launch(self, kernel, parts, out, sizes):
            found[kernel] = len(parts), sizes

    for source in bands.SOURCES:
        Recorder().run(bands.band(source, 128, 256))
    for dtype in (DType.BF16, DType.F16, DType.F32):
        Recorder().run(bands.band("BF16", 128, 256, dtype, [16]))
        Recorder().run(bands.band("Q4_K", 128, 256, dtype, [64], dora=True))
    return found


def launches_of_encoders():
    """Those of whole jobs, in each scheme and in each format that has a formula of its own."""
    found, launch = {}, Cpu.launch

    def record(self, kernel, parts, out, sizes):
        if kernel.step in ("measure", "encode") or kernel.codec.name in ENCODERS:
            found[kernel] = len(parts), sizes
        launch(self, kernel, parts, out, sizes)

    with TemporaryDirectory() as name, patch.object(Cpu, "launch", record):
        folder, size = Path(name), inputs.Size(256, 256, 1, 4, 2, 300)
        for kind in ("base", "gptq", "act-order", "awq", "lora16"):
            inputs.MAKERS[kind](folder / kind, size)
        job = partial(convert, dst=folder / "out", device="cpu", target="hf", force=True)
        for scheme in SCHEMES:
            job(folder / "base", quantize=scheme)
        job(folder / "base", qlora=True, lora=folder / "lora16")
        convert(folder / "base", folder / "fp8", quantize="fp8", device="cpu")
        for kind in ("gptq", "act-order", "awq", "fp8"):
            job(folder / kind, quantize="keep", lora=folder / "lora16")
    assert ENCODERS.keys() <= {kernel.codec.name for kernel in found}
    return found


if __name__ == "__main__":
    chosen = launches_of_encoders if sys.argv[2:] else launches
    for kernel, (parts, sizes) in chosen().items():
        code = build(kernel, parts, sizes, int(sys.argv[1])).asm
        assert "tf32" not in code["ptx"], kernel
        print(kernel, len(code["cubin"]))
