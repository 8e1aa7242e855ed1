"""The files that travel with the weights: tokenizer, templates, remote code, model card."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.jsonfile import read_json, read_object
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.model import Model

WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|ckpt|distcp|gguf|h5|msgpack|ot|onnx|onnx_data|tflite)"
    r"(\.index\.json)?"
)
# What we write ourselves, and what would make a loader look for other weights.
REPLACED = re.compile(
    r"config\.json|SHA256SUMS|normalize-ckpt\.json|vllm\.yaml|adapter_config\.json|params\.json"
)
TRAINING = re.compile(
    r"trainer_state\.json|zero_to_fp32\.py|latest|events\.out\..*|runs|logs|wandb|__pycache__"
)
VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"}
SETTINGS, TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
TOKENIZER = VOCABULARIES | {SETTINGS, "merges.txt", "special_tokens_map.json", "added_tokens.json"}
NAMED_TEMPLATES = "additional_chat_templates/"


def side_files(folder: Path) -> dict[str, Path]:
    """A subfolder with weights is another checkpoint, unless modules.json makes it part of this."""
    modules = read_json(listing) if (listing := folder / "modules.json").exists() else []
    wanted = (
        [m.get("path") for m in modules if isinstance(m, dict)] if type(modules) is list else []
    )
    files: list[Path] = []
    for entry in _visible(folder):
        if not entry.is_dir():
            files += (
                [] if WEIGHTS.fullmatch(entry.name) or REPLACED.fullmatch(entry.name) else [entry]
            )
        elif entry.name in wanted or not any(WEIGHTS.fullmatch(f.name) for f in _walk(entry)):
            files += _walk(entry)
    named = {file.relative_to(folder).as_posix(): file for file in files}
    for name in TOKENIZER & named.keys():
        if not named[name].is_file() or named[name].stat().st_size or name in VOCABULARIES:
            sniff(named[name])
    return {name: file for name, file in named.items() if file.is_file()}


def _visible(folder: Path) -> list[Path]:
    entries = sorted(folder.iterdir())
    skipped = ("lost+found",)
    return [
        entry
        for entry in entries
        if not (
            entry.name.startswith(".") or TRAINING.fullmatch(entry.name) or entry.name in skipped
        )
    ]


def _walk(folder: Path) -> Iterator[Path]:
    for entry in _visible(folder):
        if not entry.is_dir():
            yield entry
        elif not entry.is_symlink():  # a link may lead back up
            yield from _walk(entry)


def other_weights(folder: Path, used: list[Path]) -> list[str]:
    """The safetensors files beside the ones that were read."""
    others = (file for file in _visible(folder) if file not in used)
    return [file.name for file in others if file.suffix == ".safetensors"]


def tokenizer_files(folder: Path) -> dict[str, Path]:
    files = side_files(folder).items()
    extras = (TEMPLATE, NAMED_TEMPLATES, "generation_config.json")
    return {name: file for name, file in files if name in TOKENIZER or name.startswith(extras)}


def adopt_tokenizer(model: Model, files: Mapping[str, Path]) -> None:
    """Files of two tokenizers must not mix. The old chat template stays if the new has none."""
    template = _template(files) or _template(model.files)
    if VOCABULARIES & files.keys():
        model.files = {name: file for name, file in model.files.items() if name not in TOKENIZER}
    model.files.update(files)
    if template and _template(model.files) != template:
        model.files[TEMPLATE] = template


def _template(files: Mapping[str, Path | bytes]) -> bytes | None:
    """The one that transformers would use."""
    if (file := files.get(TEMPLATE)) is not None:
        return file if isinstance(file, bytes) else file.read_bytes()
    file = files.get(SETTINGS, b"{}")
    template = (read_object(file) if isinstance(file, Path) else json.loads(file)).get(
        "chat_template"
    )
    return template.encode() if isinstance(template, str) else None


def require_config(folder: Path) -> Path:
    if not (config := folder / "config.json").exists():
        fix = "pass --base with the folder of a model that has this one's config and tokenizer"
        raise InputError(f"{folder} has no config.json", fix)
    return config
