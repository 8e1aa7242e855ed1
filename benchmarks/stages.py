"""Where the CPU time of a job goes. Usage: python -m benchmarks.stages"""

import json
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.harness import WORK, make_inputs, scratch

JOBS = {
    "split": ["base"],
    "GGUF Q4_K_M": ["q4_k_m.gguf"],
    "LoRA rank 16": ["base", "lora16"],
    "LoRA rank 256": ["base", "lora256"],
}


def profile(out, source, *lora):
    import hashlib
    from io import FileIO

    from normalize_ckpt import convert
    from normalize_ckpt.commands import convert as command
    from normalize_ckpt.compute import finite, holes, scan
    from normalize_ckpt.formats.stored import Reader
    from normalize_ckpt.pipeline.write import output

    spent = Counter()

    def timed(stage, function):
        def call(*arguments):
            started = time.thread_time()
            result = function(*arguments)
            spent[stage] += time.thread_time() - started
            return result

        return call

    def planned(*arguments, plan=command.make_plan):
        result = plan(*arguments)
        spent["start-up and plan (serial)"] = time.thread_time()
        from normalize_ckpt.kernels.cpu import compiler  # its import is counted under the rest

        def function(*given, compiled=compiler.function):
            return timed("kernels", timed("loading the kernels", compiled)(*given))

        compiler.function = function
        return result

    class Digest:
        def __init__(self, real=hashlib.sha256):
            digest = real()
            self.update, self.hexdigest = timed("SHA-256", digest.update), digest.hexdigest

    command.make_plan, Reader._read = planned, timed("read", Reader._read)
    rules = (finite, "is_finite"), (holes, "_edges_of_runs"), (scan.Scan, "before_reading")
    for owner, name in rules:
        setattr(owner, name, timed("judging the values", getattr(owner, name)))
    output.hashlib = type("hashlib", (), {"sha256": Digest})
    output.FileIO = type("Timed", (FileIO,), {"write": timed("write", FileIO.write)})
    convert(source, out, tp=2, lora=lora, device="cpu")
    return spent | Counter({"the rest": time.process_time() - spent.total()})


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(profile(*sys.argv[1:])))
elif __name__ == "__main__":
    with scratch(WORK) as inputs:
        make_inputs(inputs, "1.1B", *{name for names in JOBS.values() for name in names})
        columns = {}
        for job, names in JOBS.items():
            runs = []
            for _ in range(3):
                with scratch(Path("/dev/shm")) as out:
                    command = [
                        sys.executable,
                        "-m",
                        __spec__.name,
                        out,
                        *(inputs / n for n in names),
                    ]
                    runs.append(json.loads(subprocess.check_output(command)))
            columns[job] = min(runs, key=lambda stages: sum(stages.values()))
    print(f"| CPU seconds | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for stage in columns["LoRA rank 16"]:
        print(f"| {stage} | {' | '.join(f'{c.get(stage, 0):.2f}' for c in columns.values())} |")
