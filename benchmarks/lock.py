"""How long a job's workers hold the GIL, which caps its speed on any number of cores.

A timer interrupts whichever thread is using a core, and a native handler asks whether that thread
has the GIL. Usage: python -m benchmarks.lock
"""

import ctypes
import signal
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import WORK, make_inputs, scratch

INTERVAL, ROUNDS = 0.004, 8  # Linux counts CPU time in ticks, which are seldom longer
HANDLER = """
@held = global i32 0
declare i32 @PyGILState_Check()
define void @handler(i32 %signal) {
  %has = call i32 @PyGILState_Check()
  atomicrmw add ptr @held, i32 %has monotonic
  ret void
}
"""
JOBS = {
    "split, TP 2": "base --tp 2",
    "split, TP 8": "base --tp 8",
    "GGUF Q4_K_M": "q4_k_m.gguf --tp 2",
    "LoRA rank 16": "base --tp 2 --lora lora16",
    "fp8": "base --tp 2 --quantize fp8 --engine-version 0.35.0",
}
GIGABYTES = 2.2  # of the model in bfloat16


def sample(arguments):
    import llvmlite.binding as llvm

    from normalize_ckpt.cli import execute
    from normalize_ckpt.compute.workers import WorkerPool

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(HANDLER), machine)
    ctypes.CDLL(None).signal(
        signal.SIGPROF, ctypes.c_void_p(engine.get_function_address("handler"))
    )

    def timed(*given, run=WorkerPool.run):
        signal.setitimer(signal.ITIMER_PROF, INTERVAL, INTERVAL)
        try:
            return run(*given)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    WorkerPool.run = timed
    if execute([*arguments, "--device", "cpu", "--quiet"]):
        raise SystemExit("the job failed")
    return ctypes.c_int.from_address(engine.get_global_value_address("held")).value * INTERVAL


def seconds_held(inputs, job):
    source, *flags = (inputs / w if (inputs / w).exists() else w for w in job.split())
    with scratch(Path("/dev/shm")) as out:
        command = [sys.executable, "-m", "benchmarks.lock", source, out, *flags]
        return float(subprocess.check_output(command, stderr=subprocess.DEVNULL))


if __name__ == "__main__" and sys.argv[1:]:
    print(sample(sys.argv[1:]))
elif __name__ == "__main__":
    with scratch(WORK) as inputs:
        make_inputs(inputs, "1.1B", "base", "q4_k_m.gguf", "lora16")
        print("| Job | Seconds with the GIL, for each GB |\n|---|--:|")
        for name, job in JOBS.items():
            _, *rounds = (seconds_held(inputs, job) for _ in range(1 + ROUNDS))  # one may compile
            print(f"| {name} | {sum(rounds) / ROUNDS / GIGABYTES:.3f} |", flush=True)
