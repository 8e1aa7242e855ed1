"""Stacks of experts of over 2 GB. `make bench` runs this."""

import sys
from pathlib import Path

from benchmarks.harness import WORK, measure, once, ours, scratch, script, table

COMMON = {"vocab_size": 1024, "num_hidden_layers": 1, "torch_dtype": "bfloat16"}
# One layer of gpt-oss-120b with 72 of its experts, of Llama 4 Scout with 12, and of Qwen3-235B.
MODELS = {
    "gpt-oss": COMMON
    | {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "hidden_size": 2880}
    | {"intermediate_size": 2880, "num_attention_heads": 64, "num_local_experts": 72},
    "Llama 4": COMMON
    | {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text", "hidden_size": 5120}
    | {"intermediate_size": 8192, "intermediate_size_mlp": 16384, "num_attention_heads": 40}
    | {"num_local_experts": 12},
    "Qwen3-MoE": COMMON
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "hidden_size": 4096}
    | {"moe_intermediate_size": 1536, "num_attention_heads": 64, "num_experts": 96},
}
RANKS = ("--layout", "ranks", "--engine-version", "0.35.0", "--gpu-arch", "sm90")


def make(folder, name):
    from benchmarks.inputs import save, slots_of

    config, files = MODELS[name], ("config.json", "model.safetensors")
    save(folder, files, config, slots_of(config))


def made(parent, name):
    """In a process of its own: a child's peak memory starts at its parent's."""
    once([sys.executable, "-m", "benchmarks.experts", parent / name, name])
    return parent / name


def main():
    for name in MODELS:
        with scratch(WORK) as inputs, scratch(Path("/dev/shm")) as folder:
            source, out = made(inputs, name), folder / "out"
            commands = {
                "floor": script("floor.py", source / "model.safetensors", out),
                "TP 1": ours(source, out, *RANKS),
                "TP 2": ours(source, out, *RANKS, "--tp", "2"),
                "TP 2 with EP": ours(source, out, *RANKS, "--tp", "2", "--ep"),
            }
            table(f"One layer of {name}, to tmpfs", measure(commands, out, 5))


if __name__ == "__main__":
    make(Path(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
