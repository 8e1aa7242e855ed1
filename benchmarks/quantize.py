"""--quantize at 1.1B, beside the floor and llm-compressor's model_free_ptq."""

import argparse
import json
from pathlib import Path

from benchmarks.harness import HERE, WORK, make_inputs, measure, once, ours, scratch, script, table

PEER = HERE.parent / ".tools" / "llmcompressor"
PRESETS = {
    "fp8": "FP8_DYNAMIC",
    "fp8-block": "FP8_BLOCK",
    "w8a8": "W8A8",
    "w8a16": "W8A16",
    "w4a16": "W4A16",
    "mxfp4": "MXFP4A16",
    "nvfp4": "NVFP4A16",
}


def run(inputs, out, options):
    base, alone = inputs / "base", ("--engine-version", "0.35.0", "--device", "cpu")
    flags = ("--tp", "2", *alone)
    merging = ("--lora", inputs / "lora16", *flags)
    commands = {
        "floor": script("floor.py", base / "model.safetensors", out),
        **{
            name + layout: ours(base, out, "--quantize", name, *own)
            for name in options.schemes
            for layout, own in (("", alone), (", TP 2", flags))
        },
        "fp8, TP 2, compiling": [
            "env",
            "XDG_CACHE_HOME=/dev/null",
            *ours(base, out, "--quantize", "fp8", *flags),
        ],
        "fp8, TP 2, with a LoRA": ours(base, out, "--quantize", "fp8", *merging),
        "keep GPTQ, TP 2, with a LoRA": ours(inputs / "gptq", out, "--quantize", "keep", *merging),
    }
    results = measure(commands, out, options.rounds)
    peers = {name: f"model_free_ptq, {name}" for name in options.schemes}
    if options.peer_rounds:
        once(ours(base, shards := inputs / "shards"))  # the peer gives each core a file
        commands = {
            peer: ["env", f"PYTHONPATH={PEER}", *script("peer_quantize.py", shards, out, preset)]
            for name, peer in peers.items()
            for preset in [PRESETS[name]]
        }
        results |= measure(commands, out, options.peer_rounds)
    table("Quantizing 1.1B parameters, to tmpfs", results, peers=peers)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=PRESETS, default=list(PRESETS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer-rounds", type=int, default=1)
    with scratch(WORK) as inputs, scratch(Path("/dev/shm")) as folder:
        make_inputs(inputs, "1.1B", "base", "gptq", "lora16")
        results = run(inputs, folder / "out", parser.parse_args())
        (WORK / "quantize.json").write_text(json.dumps(results))
