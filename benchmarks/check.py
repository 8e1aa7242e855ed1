"""How long `check` and planning take on folders of real size. The weights are sparse files."""

import json
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import WORK, measure, ours, scratch, table
from normalize_ckpt.dtypes import DType
from normalize_ckpt.formats.safetensors import header_bytes
from normalize_ckpt.formats.tokenizer_json import STAGES
from normalize_ckpt.layout import Slot

LLAMA_70B = 8192, 28672, 80, 64, 8, 128256
KIMI_K2 = (
    {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "vocab_size": 163840}
    | {"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048}
    | {"num_hidden_layers": 61, "first_k_dense_replace": 1, "num_attention_heads": 64}
    | {"n_routed_experts": 384, "n_shared_experts": 1, "q_lora_rank": 1536, "kv_lora_rank": 512}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"torch_dtype": "bfloat16", "num_nextn_predict_layers": 0, "tie_word_embeddings": False}
    | {
        "quantization_config": {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    }
)
RANKS = ("--layout", "ranks", "--engine-version", "0.35.0", "--gpu-arch", "sm90")
HEADERS = """
import pathlib, sys
from normalize_ckpt.formats.safetensors import read_header
headers = [read_header(file) for file in pathlib.Path(sys.argv[1]).glob("*.safetensors")]
"""


def save(folder, config, everything, shards):
    folder.mkdir()
    names, places = list(everything), {}
    for i in range(shards):
        own = names[len(names) * i // shards : len(names) * (i + 1) // shards]
        slots = {name: everything[name] for name in own}
        places |= dict.fromkeys(own, name := f"model-{i + 1:05}-of-{shards:05}.safetensors")
        with (folder / name).open("wb") as file:
            file.truncate(file.write(header_bytes(slots)) + sum(s.nbytes for s in slots.values()))
    words = {f"\u0120w{i:x}": i for i in range(config["vocab_size"])}
    merges = [[word[:2], word[2:]] for word in words] * 2  # as many as Llama 3 has
    stages = dict.fromkeys(STAGES)
    for name, content in {
        "config.json": config,
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "model.safetensors.index.json": {"weight_map": places},
        "tokenizer.json": stages
        | {"added_tokens": [], "model": {"vocab": words, "merges": merges}},
    }.items():
        (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False), "utf-8")
    return len(names)


def in_fp8(slots):
    for name, slot in slots.items():
        if "_proj" in name:
            blocks = tuple(-(-size // 128) for size in slot.shape)
            yield f"{name}_scale_inv", Slot(DType.F32, blocks)
        yield name, slot._replace(dtype=DType.F8_E4M3) if "_proj" in name else slot


def make(folder):
    """Prints each model's name and its number of tensors."""
    from benchmarks.inputs import Size, config_of, slots_of

    llama = config_of(Size(*LLAMA_70B))
    models = {
        "Llama 70B": (llama, slots_of(llama), 30),
        "Kimi K2": (KIMI_K2, dict(in_fp8(slots_of(KIMI_K2))), 61),
    }
    print(json.dumps({name: save(folder / name, *made) for name, made in models.items()}))


def main():
    with scratch(WORK) as folder:
        # A child's peak memory starts at its parent's, so this process loads no numpy or models.
        made = subprocess.check_output([sys.executable, "-m", "benchmarks.check", folder])
        for name, tensors in json.loads(made).items():
            source, out = folder / name, folder / "out"
            commands = {
                "reading its headers": [sys.executable, "-c", HEADERS, source],
                "check": ours("check", source, "--tp", "8"),
                "a dry run": ours(source, out, "--tp", "8", *RANKS, "--dry-run"),
            }
            results = measure(commands, out, 5)
            table(f"{name}, {tensors:,} tensors", results, floor="reading its headers")


if __name__ == "__main__":
    make(Path(sys.argv[1])) if sys.argv[1:] else main()
