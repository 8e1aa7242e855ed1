"""Tiny vision-language models."""

from copy import deepcopy

import torch
import transformers

from tests.support.models import SIZES, randomize, with_tokenizer

TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 14}
CLIP = TOWER | {"num_attention_heads": 4, "num_hidden_layers": 3, "image_size": 28}
QWEN = TOWER | {"num_heads": 4, "depth": 2, "out_hidden_size": 128}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "head_dim": 16}
VLMS = {
    "llava": ({"model_type": "llama"}, CLIP | {"model_type": "clip_vision_model"}),
    "gemma3": ({"head_dim": 16}, CLIP),
    "qwen2_5_vl": ({"rope_parameters": MROPE}, QWEN),
    "qwen3_vl_moe": (
        EXPERTS | {"rope_parameters": MROPE},
        QWEN | {"deepstack_visual_indexes": [0]},
    ),
    "glm4v": (
        {"rope_parameters": MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
        QWEN,
    ),
}


def tiny_wrapper(model_type, auto=transformers.AutoModelForImageTextToText, **settings):
    torch.manual_seed(0)
    settings = deepcopy(settings | {"text_config": SIZES | settings["text_config"]})
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    randomize(model.named_parameters())
    return model.eval()


def tiny_vlm(kind, tower=None, outer=None, **changes):
    text, vision = VLMS[kind]
    parts = {"text_config": text | changes, "vision_config": vision | (tower or {})}
    return tiny_wrapper(kind, **parts, **(outer or {}))


def save_vlm(model, folder, **saving):
    model.save_pretrained(folder, **saving)
    (folder / "preprocessor_config.json").write_text("{}")
    return with_tokenizer(folder)
