"""Build a cubin of every kernel, which needs no GPU: python -m tests.support.compile_triton SM"""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from normalize_ckpt.dtypes import DType
from normalize_ckpt.kernels import cuda
from normalize_ckpt.kernels.cpu import Cpu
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


if __name__ == "__main__":
    for kernel, (parts, sizes) in launches().items():
        code = build(kernel, parts, sizes, int(sys.argv[1])).asm
        assert "tf32" not in code["ptx"], kernel
        print(kernel, len(code["cubin"]))
