"""Tiny vision-language models."""

from copy import deepcopy

import torch
import transformers

from tests.support import models
from tests.support.models import SIZES, randomize, with_tokenizer

TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 14}
CLIP = TOWER | {"num_attention_heads": 4, "num_hidden_layers": 3, "image_size": 28}
QWEN = TOWER | {"num_heads": 4, "depth": 2, "out_hidden_size": 128}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "head_dim": 16}
DELTA_NET = models.DELTA_NET | {
    "rope_parameters": MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
}
QWEN3 = QWEN | {"num_position_embeddings": 16}
GEMMA4 = TOWER | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "position_embedding_size": 20,
}
AUDIO = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "subsampling_conv_channels": [16, 8],
    "output_proj_dims": 40,
}
LLAMA4 = CLIP | {
    "intermediate_size": 256,
    "projector_input_dim": 80,
    "projector_output_dim": 80,
    "vision_output_dim": 80,
}
VLMS = {
    "qwen3_vl": (
        {"head_dim": 16, "rope_parameters": MROPE},
        QWEN3 | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3_5": (DELTA_NET, QWEN3),
    "qwen3_5_moe": (DELTA_NET | models.GATED_EXPERTS, QWEN3),
    "gemma4": (models.GEMMA_4_MOE, GEMMA4 | {"standardize": True}),
    "gemma4-edge": (models.GEMMA_4_EDGE, GEMMA4 | {"use_clipped_linears": True}),
    "llama4": (models.LLAMA_4 | {"interleave_moe_layer_step": 2}, LLAMA4),
    "mistral3": ({"model_type": "ministral3", "head_dim": 32}, CLIP | {"model_type": "pixtral"}),
    "kimi_k25": (models.LATENT, TOWER | {"num_attention_heads": 4, "num_hidden_layers": 2}),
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
OUTER = {
    "gemma4-edge": {"audio_config": AUDIO},
    "kimi_k25": {"projection_hidden_size": 64, "tie_word_embeddings": False},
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
    return tiny_wrapper(kind.partition("-")[0], **parts, **OUTER.get(kind, {}) | (outer or {}))


def save_vlm(model, folder, **saving):
    model.save_pretrained(folder, **saving)
    (folder / "preprocessor_config.json").write_text("{}")
    return with_tokenizer(folder)
