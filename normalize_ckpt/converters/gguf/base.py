"""The config that --base supplies, checked against what a GGUF file records."""

import json
from pathlib import Path

from normalize_ckpt.converters.hf.metadata import read_description
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.mappings.families import FAMILIES
from normalize_ckpt.mappings.gguf.config import contradictions, omissions
from normalize_ckpt.mappings.gguf.dialects import Dialect
from normalize_ckpt.mappings.gguf.draft import Draft
from normalize_ckpt.model import Model

RIGHT_BASE = "give --base the model that this GGUF file was made from, or omit --base"
SHARED_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings")


def read_base(folder: Path, path: Path, dialect: Dialect) -> Model:
    base = read_description(folder, "base")
    names, text = (dialect.architecture, *dialect.siblings), base.text_config
    by_type = {FAMILIES[name].model_type: name for name in names}
    if text is not base.config and (name := by_type.get(str(text.get("model_type")))):
        message = f"used the text_config of {base.architecture}, as the GGUF file is text-only"
        shared = {key: base.config[key] for key in SHARED_KEYS if base.config.get(key) is not None}
        base.config = text | shared | {"architectures": [name]}
        base.log.note("text-config-taken", message, ["text_config"])
    if base.architecture not in names:
        found = f"{folder / 'config.json'} describes {base.architecture or 'no architecture'}"
        message = f"{path} holds a {' or '.join(names)}, but {found}"
        raise InputError(message, RIGHT_BASE, "base-contradicts", ["architectures"])
    base.config.pop("quantization_config", None)
    return base


def check_against(base: Model, draft: Draft) -> Model:
    if differences := contradictions(draft):
        listed = (
            f"{name} is {_brief(ours)} in the file and {_brief(theirs)} in the base"
            for name, (ours, theirs) in differences.items()
        )
        message = f"{base.path / 'config.json'} contradicts {draft.path}: {some(listed)}"
        raise InputError(message, RIGHT_BASE, "base-contradicts", differences)
    if missing := omissions(draft):
        base.config |= missing
        message = f"took {some(missing)} from the GGUF file, as the base's config.json has no value"
        base.log.note("config-completed", message, missing)
    return base


def _brief(value: object) -> str:
    return f"[{some(value)}]" if isinstance(value, list) else json.dumps(value)
