"""Whole jobs with --device cuda, beside the CPU path and PEFT on CUDA."""

import argparse
import os
from pathlib import Path

from benchmarks.harness import make_inputs, measure, ours, scratch, script, table

JOBS = {"GGUF Q4_K_M": "q4_k_m.gguf", "LoRA rank 16": "lora16", "LoRA rank 256": "lora256"}


def commands_for(inputs, out):
    commands = {"floor": script("floor.py", inputs / "base" / "model.safetensors", out)}
    for name, made in JOBS.items():
        merge = "LoRA" in name
        source = [inputs / "base", "--lora", inputs / made] if merge else [inputs / made]
        for device in ("cpu", "cuda"):
            commands[f"{name}, {device}"] = ours(*source, out, "--tp", "2", "--device", device)
        if merge:
            peer = script("peft_merge.py", inputs / "base", inputs / made, out, "cuda")
            commands[f"{name}, PEFT on CUDA"] = peer
    return commands


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("/dev/shm"), help="needs 25 GB")
    parser.add_argument("--cores", type=int, nargs="+", default=[len(os.sched_getaffinity(0)), 2])
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    with scratch(options.folder) as inputs:
        make_inputs(inputs, "4B", "base", *JOBS.values())
        out = inputs / "out"
        commands = commands_for(inputs, out)
        on_gpu = {name: command for name, command in commands.items() if name.endswith("cuda")}
        measure(on_gpu, out, 1, capped=False)  # fills Triton's cache of compiled kernels
        peers = {f"{n}, {d}": f"{n}, PEFT on CUDA" for n in JOBS for d in ("cpu", "cuda")}
        for cores in options.cores:
            results = measure(commands, out, options.rounds, cores=cores, capped=False)
            table(f"4B parameters, {cores} cores", results, peers=peers)
