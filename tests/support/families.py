"""A tiny checkpoint of each family that has rank tables, and of each form that changes them."""

import re
import shutil

import torch
import transformers

from tests.support import fixtures, models, vlms

# transformers cannot write these: the first two are remote code.
STORED = {"chatglm": "chatglm", "glm-4v": "glm4v_9b", "chameleon": "chameleon"}
TEXT = [
    *("llama", "llama-tied", "llama-biased", "mistral", "mistral-tied", "granite", "granite-tied"),
    *("qwen2", "qwen2-tied", "qwen3", "qwen3-tied"),
    *("phi3", "gemma2", "gemma3", "gpt2", "glm", "glm4"),
]
MOE_KINDS = [
    *("mixtral", "qwen2-moe", "qwen3-moe", "qwen3-moe-sparse"),
    *("deepseek-v2", "deepseek-v2-lite", "deepseek-v3", "gpt-oss"),
]
VISION = ["llava", "qwen2_5_vl", "gemma3-vision"]
KINDS = [*TEXT, *MOE_KINDS, *VISION, *STORED]
# What vendors publish and transformers 5 does not save: keys of the config, and a level in names.
UNSAVED = {"deepseek-v3": {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}}
TOWER = re.compile(r"^vision_tower\.(?!vision_model\.)")


def save(folder, kind, **changes):
    """As its vendor publishes it, so that vLLM's default loader takes it.

    The product has no part in this, or its faults would be on both sides of a comparison.
    """
    if kind in STORED:
        return shutil.copytree(fixtures("hf") / STORED[kind], folder, copy_function=shutil.copyfile)
    if kind in VISION:
        model = vlms.tiny_vlm(kind.removesuffix("-vision"), **changes)
        vlms.save_vlm(model.to(torch.bfloat16), folder)
        models.edit_tensors(
            folder / "model.safetensors",
            lambda tensors: {TOWER.sub(r"\g<0>vision_model.", n): t for n, t in tensors.items()},
        )
    else:
        models.save_tiny(folder, kind, **changes)
    config = models.read_json(folder / "config.json")
    experts = {"num_experts": config["num_local_experts"]} if "qwen3-moe" in kind else {}
    models.edit_json(folder / "config.json", **UNSAVED.get(kind, {}), **experts)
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
