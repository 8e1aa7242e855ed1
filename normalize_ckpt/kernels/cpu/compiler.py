"""Compiles a kernel for this processor, the first time that it is needed on this machine."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from normalize_ckpt import dtypes
from normalize_ckpt.cache import Entry
from normalize_ckpt.kernels.cpu.tile import ENTRY
from normalize_ckpt.kernels.device import Kernel
from normalize_ckpt.version import __version__

SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int32] * 3, ctypes.c_float
)
_lock = threading.Lock()


def function(kernel: Kernel, generic: bool) -> Callable[..., int]:
    """The kernel as a C function. Calling it releases the GIL."""
    with _lock:
        return _load(kernel, generic)[0]


@cache
def _load(kernel: Kernel, generic: bool) -> tuple[Callable[..., int], Any]:
    """The engine is kept too, because it owns the function's memory."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, name, features = llvm.get_process_triple(), "", ""
    if not generic:
        name = llvm.get_host_cpu_name()
        with suppress(RuntimeError):  # LLVM cannot list them on every system
            features = llvm.get_host_cpu_features().flatten()
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features, jit=True)
    versions = __version__, llvmlite.__version__, llvm.llvm_version_info
    described = repr((kernel, triple, name, features, versions))
    entry = Entry("kernels", (described.encode(), *_sources()))
    if not (code := entry.read()):
        entry.write(code := _compile(kernel, machine, triple, features))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return SIGNATURE(engine.get_function_address(ENTRY)), engine


@cache
def _sources() -> list[bytes]:
    """All of ours that goes into a kernel."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return [file.read_bytes() for file in (*files, Path(dtypes.__file__))]


def _compile(kernel: Kernel, machine: Any, triple: str, features: str) -> bytes:
    from normalize_ckpt.kernels.cpu.programs import Program

    f16_instructions = "+f16c" in features or triple.startswith(("aarch64", "arm64"))
    program = Program(kernel, f16_instructions, wide="+avx512f" in features).module
    program.triple, program.data_layout = triple, str(machine.target_data)
    module = llvm.parse_assembly(str(program))
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))
