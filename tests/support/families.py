"""A tiny checkpoint of each family that has rank tables, and of each form that changes them."""

import shutil

import torch
import transformers

from normalize_ckpt import convert
from tests.support import FIXTURES, models, unavailable, vlms

# transformers cannot write these: the first two are remote code.
STORED = {"chatglm": "chatglm", "glm-4v": "glm4v_9b", "chameleon": "chameleon"}
TEXT = [
    *("llama", "llama-tied", "llama-biased", "mistral", "mistral-tied", "granite", "granite-tied"),
    *("qwen2", "qwen2-tied", "qwen3", "qwen3-tied"),
    *("phi3", "gemma2", "gemma3", "gpt2", "glm", "glm4"),
]
MIXTURES = [
    *("mixtral", "qwen2-moe", "qwen3-moe", "qwen3-moe-sparse"),
    *("deepseek-v2", "deepseek-v2-lite", "deepseek-v3", "gpt-oss"),
]
VISION = ["llava", "qwen2_5_vl", "gemma3-vision"]
KINDS = [*TEXT, *MIXTURES, *VISION, *STORED]


def save(folder, kind, **changes):
    """Under the names that its vendor publishes, so that vLLM's default loader takes it."""
    if kind in STORED:
        if not (stored := FIXTURES / "hf" / STORED[kind]).is_dir():
            unavailable("the fixtures are absent; set NORMALIZE_CKPT_FIXTURES")
        shutil.copytree(stored, folder, copy_function=shutil.copyfile)
        return folder
    saved = folder.with_name(f"{folder.name}-saved")
    if kind in VISION:
        model = vlms.tiny_vlm(kind.removesuffix("-vision"), **changes)
        vlms.save_vlm(model.to(torch.bfloat16), saved)
    else:
        models.save_tiny(saved, kind, **changes)
    convert(saved, folder, target="hf")
    for name in ("SHA256SUMS", "normalize-ckpt.json", ".normalize-ckpt-state.json"):
        (folder / name).unlink()
    shutil.rmtree(saved)
    return folder


def deeper(kind):
    """Changes that give it layers that two stages cannot share evenly."""
    kinds = {"layer_types": None} if kind == "gemma3" else {}
    return {} if kind in STORED else {"num_hidden_layers": 3} | kinds


def reference(folder, kind):
    """transformers' model, in float32."""
    if kind in ("chatglm", "glm-4v"):
        return _as_glm(folder)
    vision = kind in (*VISION, "chameleon")
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    return models.load(folder, auto)


CHATGLM_WORDS = {
    "transformer.embedding.word_embeddings": "model.embed_tokens",
    "transformer.encoder.final_layernorm": "model.norm",
    "transformer.output_layer": "lm_head",
    "transformer.encoder": "model",
    "self_attention.dense": "self_attn.o_proj",
    "self_attention": "self_attn",
    "dense_h_to_4h": "gate_up_proj",
    "dense_4h_to_h": "down_proj",
}


def _as_glm(folder):
    """transformers has the same model under other names."""
    sizes = {"vocab_size": 320, "intermediate_size": 384, "rms_norm_eps": 1.5625e-07}
    model, state = models.tiny("glm", torch.float32, **sizes), {}
    for name, tensor in models.tensors_in(folder).items():
        for old, new in CHATGLM_WORDS.items():
            name = name.replace(old, new)
        if "query_key_value" in name and ".vision." not in name:
            parts = zip("qkv", tensor.split([128, 64, 64]), strict=True)
            state |= {name.replace("query_key_value", f"{p}_proj"): part for p, part in parts}
        elif ".vision." not in name:
            state[name] = tensor
    model.load_state_dict(state)
    return model
