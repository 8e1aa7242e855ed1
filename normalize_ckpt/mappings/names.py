"""Rules about tensor names that hold across architectures."""

import re

from normalize_ckpt.model import Model

# Segments that DDP, torch.compile, FSDP and activation checkpointing put into names.
WRAPPERS = frozenset(
    {"module", "_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"}
)
# Segments that come and go with the class that loaded a model, and with transformers' version.
CONTAINERS = frozenset({"model", "language_model", "transformer", "vision_model", "thinker"})
# Mixtral's names on disk, and in transformers' memory.
SYNONYMS = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}

EMBEDDINGS = re.compile(r"(?:^|\.)(shared|embed_tokens|wte|word_embeddings|embed_in)\.weight$")
HEADS = re.compile(r"(?:^|\.)(lm_head|embed_out)\.weight$")
LAYER_NUMBER = re.compile(r"(?:^|\.)(?:layers|layer|h)\.(\d+)\.")
# Loaders keep these in float32 whatever the model's dtype, and rounding them changes answers.
KEEP_FLOAT32 = re.compile(r"(?:^|\.)(e_score_correction_bias|A_log|dt_bias|inv_freq)$")
CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "btlm", "jais")
CONV1D_MODULES = (".c_attn", ".q_attn", ".c_proj", ".c_fc", ".c_fc2")
STALE_ROTARY = re.compile(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")


def unwrapped(name: str) -> str:
    *path, last = name.split(".")
    return ".".join([*(segment for segment in path if segment not in WRAPPERS), last])


def essence(name: str, model_type: str) -> str:
    """What is left of a name when everything that varies between savers is taken away."""
    kept = (s for s in name.split(".") if s not in CONTAINERS and s != model_type)
    return ".".join(SYNONYMS.get(segment, segment) for segment in kept)


def is_conv1d(model: Model, module: str) -> bool:
    """Whether the weight is stored as [in, out]. Shapes cannot tell when it is square."""
    return model.config.get("model_type") in CONV1D_TYPES and module.endswith(CONV1D_MODULES)
