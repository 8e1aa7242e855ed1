"""A Hugging Face folder."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from normalize_ckpt.converters import side_files
from normalize_ckpt.converters.weight_files import WeightFiles, read_tensors, strip_wrappers
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.mappings.names import WRAPPERS, unwrapped
from normalize_ckpt.model import Model, Source


def read_description(folder: Path, role: str) -> Model:
    """The config and side files, with no weights."""
    config, files = side_files.require_config(folder), side_files.side_files(folder)
    source = Source.of(role, folder, [config, *files.values()])
    return Model(folder, read_object(config), {}, dict(files), [source])


def read_hf(
    path: Path, files: WeightFiles, role: str, base: Path | None, drop: Sequence[str]
) -> Model:
    """With `base`, what the checkpoint lacks of a config and side files comes from there."""
    folder = path if path.is_dir() else path.parent
    own = not base or (folder / "config.json").exists()
    source = Source.of(role, path, files.paths)
    tensors = read_tensors(files)
    model = read_description(folder, role) if own or not base else read_description(base, "base")
    model.path, model.weights = path, tensors
    if own:
        source.files.update(model.sources.pop().files)
    model.sources.insert(0, source)
    if base and own:
        _complete(model, read_description(base, "base"))
    elif path.is_dir() and not own and (tokenizer := side_files.tokenizer_files(folder)):
        source.files.update(Source.of(role, path, tokenizer.values()).files)
        side_files.adopt_tokenizer(model, tokenizer)
    drop_matching(model, drop)
    _unwrap(model)
    if path.is_dir() and (others := side_files.other_weights(folder, files.shards)):
        others = [name for name in others if not name.startswith(("adapter_model", "consolidated"))]
        if others:
            model.warn("files-left-out", f"left out {some(others)}: not part of this model", others)
    return model


def _complete(model: Model, base: Model) -> None:
    own = {name: file for name, file in model.files.items() if isinstance(file, Path)}
    model.files = base.files
    side_files.adopt_tokenizer(model, own)
    model.sources += base.sources
    if taken := sorted(model.files.keys() - own.keys()):
        model.note("files-from-base", f"took {some(taken)} from the base", taken)


def drop_matching(model: Model, patterns: Sequence[str]) -> None:
    """A pattern may give a name as it is stored, or without its wrappers."""
    for pattern in patterns:
        names = [name for name in model.weights if fnmatchcase(name, pattern)]
        names = names or [name for name in model.weights if fnmatchcase(unwrapped(name), pattern)]
        for name in names:
            del model.weights[name]
        if names:
            model.note("dropped", f"dropped {some(names)}, as --drop asks", names)
        else:
            model.warn("drop-unmatched", f"--drop {pattern} matches no tensor", [pattern])


def _unwrap(model: Model) -> None:
    if wrapped := [name for name in model.weights if unwrapped(name) != name]:
        segments = sorted(WRAPPERS & {segment for name in wrapped for segment in name.split(".")})
        message = f"stripped {', '.join(segments)} from {count(len(wrapped), 'name')}"
        model.note("wrappers-stripped", message, wrapped)
    model.weights = strip_wrappers(model.path, model.weights)
    if (name := model.architecture or "").startswith("FSDP"):
        model.config["architectures"] = [name.removeprefix("FSDP")]
        message = f"renamed the architecture from {name} to {model.architecture}"
        model.note("architecture-renamed", message, ["architectures"])
