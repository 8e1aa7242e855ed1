"""A Hugging Face folder, or a trainer's. What is wrong with its files is gathered, not raised."""

from pathlib import Path

from normalize_ckpt.converters import leftovers, side_files, trainers
from normalize_ckpt.converters.weight_files import (
    WeightFiles,
    find_pickle,
    find_weights,
    placeholders,
    read_tensors,
)
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError, Refusals
from normalize_ckpt.findings import some
from normalize_ckpt.formats.checksums import inside
from normalize_ckpt.formats.jsonfile import foreign_encoding, read_object, read_text
from normalize_ckpt.mappings.files import (
    CONFIG,
    LOADED_JSON,
    PICKLES,
    PROCESSORS,
    TEMPLATE,
    VOCABULARIES,
)
from normalize_ckpt.mappings.names import KEEP_FLOAT32
from normalize_ckpt.model import Config, Model, Source
from normalize_ckpt.tensors import cast

NEEDED = {CONFIG, TEMPLATE, *PROCESSORS, *VOCABULARIES}
CHOSEN_WEIGHTS = "transformers_weights"  # a config key that names the weights' file


def read_description(folder: Path, role: str) -> Model:
    """The config and side files, with no weights."""
    model = Model(folder, {}, {}, sources=[Source(role, folder, {})])
    _describe(model, folder, None)
    model.refusals.raise_any()
    return model


def read_hf(path: Path, role: str, base: Path | None, bare: bool = False) -> Model:
    """With `base`, what the checkpoint lacks of a config and side files comes from there.

    The model has no weights if they could not be read; nor, unless `bare`, if the config could not.
    """
    model = Model(path, {}, {}, sources=[Source(role, path, {})])
    home, own_config, master_copy = path if path.is_dir() else path.parent, None, False
    with model.refusals.kept("weights-missing"):
        if checkpoint := _read_weights(model, base):
            home, own_config, master_copy = (
                checkpoint.home,
                checkpoint.config,
                checkpoint.master_copy,
            )
    if not model.weights and not any((f / CONFIG).exists() for f in (home, base) if f):
        return model  # it is no checkpoint, and one refusal says so
    if not _describe(model, home, base, own_config) and not bare:
        model.weights = {}
    if master_copy:
        _cast_master_copy(model)
    return model


def _peek(folder: Path | None) -> Config | None:
    """What is wrong with the config is told when it is read in earnest."""
    with Refusals().kept():
        return read_object(folder / CONFIG) if folder else None
    return None


def _read_weights(model: Model, base: Path | None) -> trainers.Checkpoint | None:
    path, stamps = model.path, model.sources[0].files
    config = _peek(path) if path.is_dir() else None
    chosen = (config or {}).get(CHOSEN_WEIGHTS)
    files = find_weights(path / inside(path / CONFIG, chosen) if type(chosen) is str else path)
    if files:
        stamps |= Source.of("", path, filter(Path.exists, files.paths)).files
        model.weights = read_tensors(files)
    gathered = model.weights and all(w.size for n, w in model.weights.items() if "weight" in n)
    if not gathered and path.is_dir():
        if checkpoint := trainers.read_checkpoint(path, config or _peek(base)):
            stamps |= Source.of("", path, checkpoint.paths).files
            return _adopt(model, checkpoint)
        if not files and (files := find_pickle(path)):
            stamps |= Source.of("", path, files.paths).files
            model.weights = read_tensors(files)
    if not files:
        raise leftovers.no_weights(path)
    _note_files(model, files)
    return None


def _note_files(model: Model, files: WeightFiles) -> None:
    if not model.weights:
        raise placeholders(files.shards[0], [])
    model.format = "pytorch" if files.shards[0].suffix in PICKLES else "safetensors"
    leftovers.judge_folder(model, files)


def _adopt(model: Model, checkpoint: trainers.Checkpoint) -> trainers.Checkpoint:
    model.weights, model.format = checkpoint.tensors, checkpoint.what
    model.findings += checkpoint.findings
    names, done = [path.name for path in checkpoint.paths], f"read {checkpoint.what}"
    if (model.path / "params.json").exists() and any(n.endswith(".safetensors") for n in names):
        model.note("format-converted", done, names)
        model.doubt("format-unjudged", "vLLM reads Mistral's own format by rules not checked here")
    else:
        model.repair("format-converted", f"no engine loads {checkpoint.what}", done, names)
    return checkpoint


def _cast_master_copy(model: Model) -> None:
    if (dtype := model.declared_dtype) and dtype is not DType.F32:
        wide = (name for name, weight in model.weights.items() if weight.dtype is DType.F32)
        names = [name for name in wide if not KEEP_FLOAT32.search(name)]
        model.weights |= {name: cast(model.weights[name], dtype) for name in names}
        model.note("cast", f"cast the float32 master copy to the config's {dtype.label}", names)


def _describe(model: Model, home: Path, base: Path | None, fallback: Config | None = None) -> bool:
    """Whether a config could be read."""
    own = _side_files(model, home, model.sources[0])
    if not model.path.is_dir() and not (home / CONFIG).exists():  # the folder is not the model's
        own = {name: file for name, file in own.items() if side_files.of_tokenizer(name)}
    config, source = home / CONFIG, model.sources[0]
    if base:
        model.sources.append(spare := Source("base", base, {}))
        model.files = dict(_side_files(model, base, spare))
        if not config.exists() and not config.is_symlink():
            config, source = base / CONFIG, spare
    with model.refusals.kept():
        _take_own_files(model, own, borrowed_config=source is not model.sources[0])
    with model.refusals.kept():
        model.config = _read_config(model, config, source, fallback)
        return True
    return False


def _side_files(model: Model, folder: Path, source: Source) -> dict[str, Path]:
    """Those that are sound."""
    files: dict[str, Path] = {}
    with model.refusals.kept():
        files = side_files.side_files(folder) if folder.is_dir() else {}
    for name, file in list(files.items()):
        with model.refusals.kept():
            del files[name]
            side_files.require_arrived({name: file})
            if name in LOADED_JSON - {"tokenizer.json"}:  # which is read in part, later
                read_object(file)
            source.files.update(Source.of("", folder, [file]).files)
            files[name] = file
    return files


def _take_own_files(model: Model, own: dict[str, Path], borrowed_config: bool) -> None:
    side_files.adopt_tokenizer(model, own)
    if taken := sorted(model.files.keys() - own.keys()) + [CONFIG] * borrowed_config:
        needed = [name for name in taken if name in NEEDED or name.endswith(".py")]
        done = f"took {some(taken)} from the base"
        if needed:
            model.repair(
                "files-from-base", f"it lacks {some(needed)}, which the base has", done, taken
            )
        else:
            model.note("files-from-base", done, taken)


def _read_config(model: Model, path: Path, source: Source, fallback: Config | None) -> Config:
    if not path.exists() and not path.is_symlink():
        if fallback:
            return fallback
        fix = "pass --base with the folder of a model that has this one's config and tokenizer"
        raise InputError(f"{path.parent} has no {CONFIG}", fix, "config-missing", [CONFIG])
    source.files.update(Source.of("", path, [path]).files)
    config = read_object(path)
    config.pop(CHOSEN_WEIGHTS, None)
    if encoding := foreign_encoding(path):
        _note_encoding(model, CONFIG, encoding)
    return config


def reencode_side_files(model: Model) -> None:
    for name in sorted((LOADED_JSON | {TEMPLATE, "modules.json"}) & model.files.keys()):
        file = model.files[name]
        if isinstance(file, Path) and file.stat().st_size and (encoding := foreign_encoding(file)):
            model.files[name] = read_text(file).encode()
            _note_encoding(model, name, encoding)


def _note_encoding(model: Model, name: str, encoding: str) -> None:
    wrong = f"{name} is in {encoding}, which loaders misread"
    model.repair("reencoded", wrong, f"wrote {name} as plain UTF-8", [name])
