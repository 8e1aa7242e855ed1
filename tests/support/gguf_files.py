"""GGUF files of the architectures and forms that llama.cpp's fixtures lack.

llama.cpp's answers to them are kept in `llamacpp.json`, so tests do not need it. To record again:

    python -m tests.support.gguf_files FOLDER_OF_LLAMA_CPP_BINARIES
"""

import json
import re
import subprocess
import sys
import tempfile
import zlib
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

from normalize_ckpt.mappings.gguf.split_rules import SPLIT_RULES
from tests.support.models import read_json, tensors_in

ANSWERS = Path(__file__).with_name("llamacpp.json")
PROMPT = "A window of eight is shorter than this prompt."
KEPT_LOGITS = 48
BYTES = sorted(ByteLevel.alphabet())

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-6,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_MOE = EXPERTS | {"num_experts": 4, "head_dim": 32, "norm_topk_prob": True}
GEMMA2 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 8,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_type": "yarn"}
DEEPSEEK_V2 = EXPERTS | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.5,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707, "rope_theta": 5000.0},
}
# The GGUF architecture, the model type, and its settings. llama.cpp tells Gemma 27B and
# DeepSeek's Lite by their layers.
CASES = {
    "qwen3moe": ("qwen3moe", "qwen3_moe", QWEN3_MOE),
    "qwen3moe-scaled": ("qwen3moe", "qwen3_moe", QWEN3_MOE),
    "gemma2": ("gemma2", "gemma2", GEMMA2),
    "gemma2-27b": (
        "gemma2",
        "gemma2",
        GEMMA2 | {"num_hidden_layers": 46, "query_pre_attn_scalar": 16},
    ),
    "deepseek-v2": ("deepseek2", "deepseek_v2", DEEPSEEK_V2),
    "deepseek-v2-fused": ("deepseek2", "deepseek_v2", DEEPSEEK_V2),
    "deepseek-v2-lite-unsplit": (
        "deepseek2",
        "deepseek_v2",
        DEEPSEEK_V2 | {"num_hidden_layers": 27, "first_k_dense_replace": 25, "q_lora_rank": None},
    ),
}
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length attention.value_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_experts": "expert_count",
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "first_k_dense_replace": "leading_dense_block_count",
    "routed_scaling_factor": "expert_weights_scale",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
}


@cache
def answers():
    return read_json(ANSWERS)


def write(path, architecture, keys, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if type(value) is int else kind)
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def byte_pairs(tokens, merges, pre="gpt-2"):
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges}
    keys |= {"token_type": [1] * len(tokens), "add_bos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@torch.no_grad()
def save_original(folder, model_type, settings):
    """Its values come from the one generator that numpy promises never to change."""
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        noise = np.random.RandomState(zlib.crc32(name.encode())).randint(-64, 65, parameter.shape)
        parameter.copy_(torch.tensor(noise) / 256 + ("norm" in name and "gemma" not in model_type))
    model.save_pretrained(folder)
    return folder


def _keys(case, settings):
    keys = {
        key: settings[name] for name in KEYS if settings.get(name) for key in KEYS[name].split()
    }
    if case.startswith("deepseek"):
        keys |= {
            "rope.freq_base": 5000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 64,
            "rope.scaling.yarn_log_multiplier": 0.0707,
        }
        sizes = {"key_length": 40, "value_length": 16}
        if "unsplit" not in case:
            sizes = {f"{key}_mla": size for key, size in sizes.items()}
            sizes |= {"key_length": 72, "value_length": 64, "head_count_kv": 1}
        keys |= {f"attention.{key}": size for key, size in sizes.items()}
    return keys


def _tensors(case, original, architecture, layers):
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found = gguf.get_tensor_name_map(kind, layers), {}
    for name, tensor in sorted(tensors_in(original).items()):
        stacked = names.get_name(re.sub(r"experts\.\d+", "experts", name), (".weight",))
        found.setdefault(stacked, []).append(tensor.numpy())
    tensors = {name: np.stack(t) if "_exps" in name else t[0] for name, t in found.items()}
    for name, tensor in list(tensors.items()):
        if "gemma" in case and "norm" in name:
            tensors[name] = tensor + 1
        elif "kv_b" in name and "unsplit" not in case:
            keys, values = np.split(tensors.pop(name).reshape(4, 48, 64), [32], axis=1)
            tensors[name.replace("kv_b", "k_b")] = keys.swapaxes(1, 2)
            tensors[name.replace("kv_b", "v_b")] = values
        elif "fused" in case and "gate_exps" in name:
            halves = [tensors.pop(name), tensors.pop(name.replace("gate", "up"))]
            tensors[name.replace("gate", "gate_up")] = np.concatenate(halves, axis=1)
        elif "scaled" in case and re.search(r"_exps|attn_v\.", name):
            scales = np.float32([2, 0.25, 8, 0.5][: 4 if "_exps" in name else 1])
            tensors[name] = (tensor.T / scales).T
            tensors[name.replace("weight", "scale")] = scales
            tensors[name.replace("weight", "input_scale")] = scales * 3
    return tensors


def save_case(folder, case):
    """The original, and the float32 GGUF file."""
    architecture, model_type, settings = CASES[case]
    settings = SIZES | settings
    original = save_original(folder / "hf", model_type, settings)
    keys = {f"{architecture}.{key}": value for key, value in _keys(case, settings).items()}
    keys |= byte_pairs([*BYTES[:-1], "ab"], ["a b"])
    tensors = _tensors(case, original, architecture, settings["num_hidden_layers"])
    return original, write(folder / "model.gguf", architecture, keys, tensors)


TEXT = (
    "We'RE here: iPhone's HTMLParser   12345 a/b/\n\n x=1;\t$9.50 (ok)...\r\n"
    " \u0928\u092e\u0938\u094d\u0924\u0947 \u4e2d\u6587abc\u304b\u306a \ud55c\uff01 "
    "\u03a9\u03bc \u0645\u0631 .net\u00bd  "
)


def telling_vocabulary():
    """Every short stretch of TEXT is a token that merges reach, so each word becomes one token."""
    text = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(TEXT)[0][0]
    stretches = {text[i : i + n] for i in range(len(text)) for n in range(2, 33)}
    longer = sorted(stretches - set(BYTES), key=lambda token: (len(token), token))
    merges = [f"{token[:cut]} {token[cut:]}" for token in longer for cut in range(1, len(token))]
    return BYTES + longer, merges


def _record(binaries, scratch):
    def run(tool, *arguments):
        return subprocess.run([binaries / tool, *arguments], check=True, capture_output=True).stdout

    recorded = {}
    for case in CASES:
        (folder := scratch / case).mkdir()
        file = save_case(folder, case)[1]
        exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
        saving = "--save-logits", "--logits-output-dir", folder
        run("llama-debug", "-m", file, "-p", PROMPT, *exact, *saving)
        logits = np.fromfile(folder / "llamacpp-model.bin", np.float32)[:KEPT_LOGITS]
        recorded[case] = [round(float(x), 6) for x in logits]
    recorded["prompt"] = np.fromfile(folder / "llamacpp-model-tokens.bin", np.int32).tolist()
    tokens, merges = telling_vocabulary()
    (scratch / "text").write_bytes(TEXT.encode())
    for pre in SPLIT_RULES:
        file = write(scratch / "words.gguf", "llama", byte_pairs(tokens, merges, pre), {})
        ids = run("llama-tokenize", "-m", file, "-f", scratch / "text", "--ids", "--no-escape")
        recorded[f"word lengths of {pre}"] = " ".join(str(len(tokens[i])) for i in json.loads(ids))
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in recorded.items())
    ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        _record(Path(sys.argv[1]), Path(name))
