"""The files that travel with the weights: tokenizer, templates, remote code, model card."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from normalize_ckpt.errors import Refusals
from normalize_ckpt.formats.jsonfile import read_json, read_object
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.mappings.files import (
    COPIES,
    GENERATION,
    LOADED_JSON,
    MEDIA,
    NAMED_TEMPLATES,
    PROCESSOR_TEMPLATE,
    REPLACED,
    SETTINGS,
    TEMPLATE,
    TOKENIZER,
    TRAINING,
    UNFINISHED,
    VOCABULARIES,
    WEIGHTS,
)
from normalize_ckpt.model import Config, Model

TEMPLATES = (TEMPLATE, PROCESSOR_TEMPLATE, NAMED_TEMPLATES)
BUILT_IN_ADAPTERS = ("speech-lora", "vision-lora")  # Phi-4-multimodal's


def side_files(folder: Path) -> dict[str, Path]:
    """A subfolder with weights is another checkpoint, unless modules.json makes it part of this."""
    wanted = [*_modules(folder), *BUILT_IN_ADAPTERS]
    files: list[Path] = []
    for entry in _visible(folder):
        if entry.is_dir():
            files += _walk(entry) if entry.name in wanted or not _has_weights(entry) else ()
        elif not any(kind.fullmatch(entry.name) for kind in (WEIGHTS, REPLACED, UNFINISHED)):
            files.append(entry)
    kept = (file for file in files if file.is_file() or not MEDIA.fullmatch(file.name))
    return {file.relative_to(folder).as_posix(): file for file in kept}


def require_arrived(files: Mapping[str, Path]) -> None:
    refusals = Refusals()
    for name, file in files.items():
        empty = file.is_file() and not file.stat().st_size
        if not MEDIA.fullmatch(name) and (not empty or name in VOCABULARIES | LOADED_JSON):
            with refusals.kept():
                sniff(file)
    refusals.raise_any()


def other_weights(folder: Path, used: list[Path]) -> list[str]:
    """The files and subfolders with weights that are neither used nor a copy of what is."""
    tops = (file.relative_to(folder).parts[0] for file in used)
    known = {*_modules(folder), *BUILT_IN_ADAPTERS, *tops}
    rest = (e for e in _visible(folder) if e.name not in known and not COPIES.fullmatch(e.name))
    return [e.name for e in rest if (_has_weights(e) if e.is_dir() else WEIGHTS.fullmatch(e.name))]


def _modules(folder: Path) -> list[str]:
    modules = read_json(listing) if (listing := folder / "modules.json").exists() else []
    listed = modules if type(modules) is list else []
    return [str(module.get("path")) for module in listed if type(module) is dict]


def _has_weights(folder: Path) -> bool:
    return any(WEIGHTS.fullmatch(file.name) for file in _walk(folder))


def _visible(folder: Path) -> list[Path]:
    entries = (e for e in sorted(folder.iterdir()) if e.name[0] != "." and e.name != "lost+found")
    return [entry for entry in entries if not _is_training(entry.name)]


def _is_training(name: str) -> bool:
    """Remote code may well be called sampler.py."""
    return bool(TRAINING.fullmatch(name)) and (not name.endswith(".py") or "zero_to" in name)


def _walk(folder: Path) -> Iterator[Path]:
    for entry in _visible(folder):
        if not entry.is_dir():
            yield entry
        elif not entry.is_symlink():  # a link may lead back up
            yield from _walk(entry)


def of_tokenizer(name: str) -> bool:
    return name in TOKENIZER or name.startswith((*TEMPLATES, GENERATION))


def tokenizer_files(folder: Path) -> dict[str, Path]:
    found = {name: file for name, file in side_files(folder).items() if of_tokenizer(name)}
    require_arrived(found)
    return found


def adopt_tokenizer(model: Model, files: Mapping[str, Path]) -> None:
    """Files of two tokenizers must not mix. The old chat template stays if the new has none."""
    template = chat_template(files) or chat_template(model.files)
    if VOCABULARIES & files.keys():
        model.files = {name: file for name, file in model.files.items() if name not in TOKENIZER}
    if chat_template(files) or PROCESSOR_TEMPLATE in files:
        model.files = {name: f for name, f in model.files.items() if not name.startswith(TEMPLATES)}
    model.files.update(files)
    if template and chat_template(model.files) != template:
        model.files[TEMPLATE] = template.encode(errors="replace")


def chat_template(files: Mapping[str, Path | bytes]) -> str:
    """The one that transformers would use, in whatever encoding it was saved. May be empty."""
    if (file := files.get(TEMPLATE)) is not None:
        data = file if isinstance(file, bytes) else file.read_bytes()
        return data.decode(json.detect_encoding(data), errors="replace")
    template = object_in(files, SETTINGS).get("chat_template")
    if isinstance(template, list):  # named templates
        named = {str(t.get("name")): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else ""


def object_in(files: Mapping[str, Path | bytes], name: str) -> Config:
    """The content of a JSON file, which is empty if there is none."""
    file = files.get(name, b"{}")
    return read_object(file) if isinstance(file, Path) else dict(json.loads(file))
