"""Whole jobs on the CPU, beside the floor and the peers. `make bench` runs this."""

import argparse
import hashlib
import json
import shutil
import sys
from pathlib import Path

from benchmarks.harness import WORK, make_inputs, measure, once, ours, scratch, script, table

ADAPTERS = {"LoRA rank 16": "lora16", "DoRA rank 16": "dora16", "LoRA rank 256": "lora256"}
QUANTIZED = {"GPTQ 4-bit": "gptq", "GPTQ act-order": "act-order", "AWQ": "awq", "NF4": "nf4"}
GGUF = "GGUF Q4_K_M"
MAIN_JOBS = ("floor", "split, TP 2", GGUF, "LoRA rank 16")


def our_jobs(inputs, out):
    base = inputs / "base"
    return {
        "floor": script("floor.py", base / "model.safetensors", out),
        **{f"split, TP {tp}": ours(base, out, "--tp", str(tp)) for tp in (1, 2, 8)},
        GGUF: ours(inputs / "q4_k_m.gguf", out, "--tp", "2"),
        **{
            name: ours(inputs / folder, out, "--tp", "2", "--dequantize", "--device", "cpu")
            for name, folder in QUANTIZED.items()
        },
        **{
            name: ours(base, out, "--tp", "2", "--lora", inputs / folder, "--device", "cpu")
            for name, folder in ADAPTERS.items()
        },
    }


def in_memory(inputs, options):
    with scratch(Path("/dev/shm")) as folder:
        out = folder / "out"
        commands = our_jobs(inputs, out)
        # Nothing can be kept there, so each run compiles its kernels as a machine's first does.
        for name in (GGUF, "LoRA rank 16"):
            commands[f"{name}, compiling"] = ["env", "XDG_CACHE_HOME=/dev/null", *commands[name]]
        if quantize := shutil.which("llama-quantize"):
            source = inputs / "q4_k_m.gguf"
            commands["llama-quantize"] = [quantize, "--allow-requantize", source, out, "BF16"]
        else:
            print("llama-quantize is not on PATH, so that peer is left out", file=sys.stderr)
        results = measure(commands, out, options.rounds)
        peers = {name: f"PEFT, {name}" for name in ADAPTERS} | {GGUF: "llama-quantize"}
        commands = {
            peers[name]: script("peft_merge.py", inputs / "base", inputs / adapter, out, "cpu")
            for name, adapter in ADAPTERS.items()
        }
        results |= measure(commands, out, options.peer_rounds) if options.peer_rounds else {}
        table("1.1B parameters, to tmpfs", results, peers=peers)
        once(ours(inputs / "base", folder / "done"))
        commands = {
            "floor": script("floor.py", inputs / "base" / "model.safetensors"),
            "verify": ours("verify", folder / "done"),
            "--link": ours(folder / "done", out, "--link", "--set", "max_position_embeddings=1024"),
            "--help": [sys.executable, "-m", "normalize_ckpt", "--help"],
        }
        table("Hashing alone, and start-up", measure(commands, out, 2 * options.rounds - 1))
    return results


def larger(inputs, options):
    """Start-up is the same as at 1.1B, so this shows what a long job costs."""
    make_inputs(inputs := inputs / "4B", "4B", "base", "q4_k_m.gguf", "lora16")
    with scratch(Path("/dev/shm")) as folder:
        commands = {n: job for n, job in our_jobs(inputs, folder / "out").items() if n in MAIN_JOBS}
        fp8 = "--tp", "2", "--quantize", "fp8", "--engine-version", "0.35.0", "--device", "cpu"
        commands["fp8"] = ours(inputs / "base", folder / "out", *fp8)
        results = measure(commands, folder / "out", options.rounds)
    table("4B parameters, to tmpfs", results)
    return results


def on_disk(inputs, options):
    out = inputs / "out"
    commands = {name: job for name, job in our_jobs(inputs, out).items() if name in MAIN_JOBS}
    results = measure(commands, out, options.rounds)
    table("1.1B parameters, to disk, synced", results)
    return results


def at_scale(inputs, options):
    """Both sizes are sparse, so that neither is favoured by the page cache."""
    out, results, flags = inputs / "out", {}, ("--tp", "2", "--allow", "file-has-hole")
    for size in ("1.1B", "11B"):
        make_inputs(inputs / size, size, "sparse", "lora16")
        base, adapter = inputs / size / "sparse", inputs / size / "lora16"
        commands = {
            "floor": script("floor.py", base / "model.safetensors", out),
            "split, TP 2": ours(base, out, *flags),
            "LoRA rank 16": ours(base, out, *flags, "--lora", adapter, "--device", "cpu"),
        }
        gigabytes = (base / "model.safetensors").stat().st_size / 1e9
        measured = measure(commands, out, options.rounds if size == "1.1B" else 1)
        per_gigabyte = {n: r._replace(seconds=r.seconds / gigabytes) for n, r in measured.items()}
        table(f"{size} parameters, sparse, to disk: seconds for each GB", per_gigabyte)
        results |= {f"{name}, {size}": result for name, result in per_gigabyte.items()}
    return results


def with_checksums(inputs, options):
    """SHA-256 is serial within a file, so a source in one file is the worst case."""
    (single := inputs / "single").mkdir()
    for file in (inputs / "base").iterdir():
        (single / file.name).hardlink_to(file)
    with (single / "model.safetensors").open("rb") as weights:
        digest = hashlib.file_digest(weights, "sha256").hexdigest()
    (single / "SHA256SUMS").write_text(f"{digest}  model.safetensors\n")
    once(ours(inputs / "base", shards := inputs / "shards"))
    with scratch(Path("/dev/shm")) as folder:
        out = folder / "out"
        commands = {
            "not verified": ours(shards, out, "--tp", "2", "--no-verify-source"),
            "verified, in shards": ours(shards, out, "--tp", "2"),
            "verified, in one file": ours(single, out, "--tp", "2"),
            "--verify-source, in one file": ours(single, out, "--tp", "2", "--verify-source"),
        }
        results = measure(commands, out, options.rounds)
    table("Verifying the source of a split, to tmpfs", results, floor="not verified")
    return results


SUITES = {
    "memory": in_memory,
    "larger": larger,
    "checksums": with_checksums,
    "disk": on_disk,
    "scale": at_scale,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-rounds", type=int, default=3)
    options = parser.parse_args()
    with scratch(WORK) as inputs:
        if not {"scale", "larger"}.issuperset(options.suites):
            names = ("base", "q4_k_m.gguf", *QUANTIZED.values(), *ADAPTERS.values())
            make_inputs(inputs, "1.1B", *names)
        for suite in options.suites:
            (WORK / f"{suite}.json").write_text(json.dumps(SUITES[suite](inputs, options)))
