"""A tiny checkpoint of each family that has rank tables, and of each form that changes them."""

import shutil

import pytest
import torch
import transformers

from tests.support import fixtures, models, vendor_forms, vlms

# transformers cannot write these: the first two are remote code.
STORED = {"chatglm": "chatglm", "glm-4v": "glm4v_9b", "chameleon": "chameleon"}
TEXT = [
    *("llama", "llama-tied", "llama-biased", "mistral", "mistral-tied", "granite", "granite-tied"),
    *("qwen2", "qwen2-tied", "qwen3", "qwen3-tied", "ministral3", "olmo2", "olmo3"),
    *("phi3", "gemma2", "gemma3", "gpt2", "glm", "glm4"),
    *("qwen3.5-text", "nemotron-h", "granite-4-dense"),
]
VISION_MOE = ["qwen3_vl_moe", "qwen3_5_moe", "gemma4", "llama4", "kimi_k25"]
MOE_KINDS = [
    *("mixtral", "qwen2-moe", "qwen3-moe", "qwen3-moe-sparse"),
    *("deepseek-v2", "deepseek-v2-lite", "deepseek-v3", "gpt-oss"),
    *("deepseek-v3.2", "glm-4.5", "glm-4.7-flash", "glm-5", "minimax-m2"),
    *("qwen3-next", "qwen3.5-moe-text", "nemotron-3", "granite-4", "llama4-text", "gemma4-text"),
    *VISION_MOE,
]
VISION = [
    *("llava", "qwen2_5_vl", "gemma3-vision", "qwen3_vl", "qwen3_5", "gemma4-edge", "mistral3"),
    *VISION_MOE,
]
KINDS = list(dict.fromkeys([*TEXT, *MOE_KINDS, *VISION, *STORED]))
WITHOUT_RANKS = ["deepseek-v4"]
# The oracle has no stand-in for the kernels of recurrent layers, or of sparse attention.
WITHOUT_LOGITS = [
    *("qwen3-next", "qwen3.5-text", "qwen3.5-moe-text", "qwen3_5", "qwen3_5_moe"),
    *("nemotron-h", "nemotron-3", "granite-4", "granite-4-dense", "deepseek-v3.2", "glm-5"),
]
RECENT = [
    *("ministral3", "mistral3", "olmo2", "olmo3", "glm-4.5", "glm-4.7-flash", "minimax-m2"),
    *("qwen3_vl", "qwen3_vl_moe", "kimi_k25", "llama4", "llama4-text"),
    *("gemma4", "gemma4-text", "gemma4-edge", *WITHOUT_LOGITS),
]


def sampled(kinds, *quick):
    """`make test` runs only the `quick` ones."""
    return [pytest.param(k, marks=() if k in quick else pytest.mark.engines) for k in kinds]


def save(folder, kind, **changes):
    """As its vendor publishes it, so that vLLM's default loader takes it.

    The product has no part in this, or its faults would be on both sides of a comparison.
    """
    if kind in STORED:
        return shutil.copytree(fixtures("hf") / STORED[kind], folder, copy_function=shutil.copyfile)
    save_as_trained(folder, kind, **changes)
    return vendor_forms.restore(folder)


def tiny(kind, **changes):
    if kind in VISION:
        return vlms.tiny_vlm(kind.removesuffix("-vision"), **changes).to(torch.bfloat16)
    return models.tiny(kind, **changes)


def save_as_trained(folder, kind, **changes):
    """As transformers saves it."""
    model = tiny(kind, **changes)
    vlms.save_vlm(model, folder) if kind in VISION else model.save_pretrained(folder)
    return folder


def deeper(kind):
    """Changes that give it layers that two stages cannot share evenly."""
    if kind in STORED:
        return {}
    own = vlms.VLMS[kind.removesuffix("-vision")][0] if kind in VISION else models.KINDS[kind][1]
    if "num_hidden_layers" in own or "hybrid_override_pattern" in own:
        return {}
    kinds = own.get("layer_types")
    return {"num_hidden_layers": 3} | ({"layer_types": [kinds[0], *kinds]} if kinds else {})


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
