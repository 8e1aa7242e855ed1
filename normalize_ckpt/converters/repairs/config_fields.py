"""Config fields that no shape bears out, and that stop a loader or change its answers."""

from typing import Any

from normalize_ckpt.dtypes import FLOATS
from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.families import family_of
from normalize_ckpt.model import DTYPE_KEYS, Config, Model

NUMBERS = ("rms_norm_eps", "rope_theta", "max_position_embeddings", "attention_dropout")
DTYPES = [prefix + dtype.label for dtype in FLOATS for prefix in ("", "torch.")]
ACTIVATIONS = ("silu", "swish", "gelu", "relu", "quick_gelu")  # and their variants


def require_sound_fields(model: Model) -> None:
    """Only for the families that we know, and whose code is not the checkpoint's own."""
    family, config = family_of(model), model.config
    if not family or "auto_map" in config:
        return
    given = (key for key, value in config.items() if value is not None)
    wanted = {key: what for key in given if (what := _wanted(config, key))}
    # Mistral's and Llama's classes compute the same, and conversions mix their names.
    if len(types := {model.model_type, family.model_type}) > 1 and types != {"llama", "mistral"}:
        wanted["model_type"] = f"{family.model_type}, the model type of {model.architecture}"
    for key, what in wanted.items():
        message = f"{model.path}: {key} is {config.get(key)!r} in the config"
        model.log.refusals.append(InputError(message, f"set it to {what}", "config-invalid", [key]))


def _wanted(config: Config, key: str) -> str | None:
    value: Any = config[key]
    rows, depth = config.get("vocab_size"), config.get("num_hidden_layers")
    if key in NUMBERS and type(value) not in (int, float):
        return "a number"
    if key in DTYPE_KEYS and value not in DTYPES:
        return "bfloat16, float16 or float32"
    if key == "hidden_act" and not str(value).startswith(ACTIVATIONS):
        return "the name that transformers has for the activation, such as silu"
    if key == "layer_types" and not (isinstance(value, list) and depth in (None, len(value))):
        return f"a list of {depth} layer types, one for each layer"
    if key == "pad_token_id" and type(value) is type(rows) is int and value >= rows:
        return f"an id below vocab_size, {rows}, or to null"
    return None
