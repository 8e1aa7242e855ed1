"""A checkpoint's own code, where vLLM builds the model from transformers' classes.

With --trust-remote-code, its model class would run instead of the stock one, and its config class
would decide how the weights are split. vLLM's own classes take neither.
"""

from normalize_ckpt.mappings.families import family_of
from normalize_ckpt.model import Model

CODE, DISABLED_CODE = "auto_map", "original_auto_map"  # no loader looks at the second


def _names(model: Model, kind: str) -> bool:
    return isinstance(named := model.config.get(CODE), dict) and kind in named


def has_own_model(model: Model) -> bool:
    """vLLM asks only for the class without a head."""
    return _names(model, "AutoModel")


def has_own_type(model: Model) -> bool:
    family = family_of(model)
    return bool(family and family.model_type != model.model_type and _names(model, "AutoConfig"))


def disable_remote_code(model: Model) -> None:
    if CODE in model.config:
        model.config[DISABLED_CODE] = model.config.pop(CODE)
        message = f"renamed {CODE} to {DISABLED_CODE}: the rank files fit only the stock classes"
        model.log.note("remote-code-shelved", message, [CODE])


def restore_remote_code(model: Model) -> None:
    if DISABLED_CODE in model.config:
        model.config[CODE] = model.config.pop(DISABLED_CODE)
