"""A Hugging Face folder, or a trainer's. What is wrong with its files is gathered, not raised."""

import fnmatch
from pathlib import Path

from normalize_ckpt.converters import trainers
from normalize_ckpt.converters.hf import leftovers
from normalize_ckpt.converters.hf.metadata import CHOSEN_WEIGHTS, describe
from normalize_ckpt.converters.hf.weight_files import (
    find_pickle,
    find_weights,
    placeholders,
    read_tensors,
)
from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import Refusals
from normalize_ckpt.findings import some
from normalize_ckpt.formats.checksums import inside
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.mappings.files import CONFIG, PICKLES
from normalize_ckpt.mappings.names import KEEP_FLOAT32
from normalize_ckpt.model import Amend, Config, Model, Source
from normalize_ckpt.paths import folder_of
from normalize_ckpt.tensors import cast


def read_hf(
    path: Path, role: str, base: Path | None, bare: bool = False, amend: Amend = lambda _: None
) -> Model:
    """With `base`, what the checkpoint lacks of a config and side files comes from there.

    The model has no weights if they could not be read; nor, unless `bare`, if the config could not.
    """
    model = Model(path, {}, {}, sources=[Source(role, path, {})])
    home, own_config, master_copy = folder_of(path), None, False
    with model.log.refusals.kept("weights-missing"):
        if checkpoint := _read_weights(model, base, amend):
            home, own_config = checkpoint.home, checkpoint.config
            master_copy = checkpoint.master_copy
    if not model.weights and not any((f / CONFIG).exists() for f in (home, base) if f):
        return model  # it is no checkpoint, and one refusal says so
    if not describe(model, home, base, own_config) and not bare:
        model.weights = {}
    amend(model)
    if master_copy:
        _cast_master_copy(model)
    return model


def config_if_readable(folder: Path | None) -> Config | None:
    """What is wrong with the config is told when it is read in earnest."""
    with Refusals().kept():
        return read_object(folder / CONFIG) if folder else None
    return None


def _read_weights(model: Model, base: Path | None, amend: Amend) -> trainers.Checkpoint | None:
    path, source = model.path, model.sources[0]
    config = config_if_readable(path) if path.is_dir() else None
    chosen = (config or {}).get(CHOSEN_WEIGHTS)
    files = find_weights(path / inside(path / CONFIG, chosen) if type(chosen) is str else path)
    nested: set[Path] = set()
    stale: dict[str, Path] = {}
    if files:
        source.add(file for file in files.paths if file.exists())
        model.weights = read_tensors(files, nested, stale)
    if stale:
        _tell_stale_copies(model, stale)
    gathered = model.weights and all(w.size for n, w in model.weights.items() if "weight" in n)
    if not gathered and path.is_dir():
        amend(early := Model(path, config or config_if_readable(base) or {}, {}))
        if checkpoint := trainers.read_checkpoint(path, early.config or None):
            source.add(checkpoint.paths)
            return _take_checkpoint(model, checkpoint)
        if not files and (files := find_pickle(path)):
            source.add(files.paths)
            model.weights = read_tensors(files, nested)
    if not files:
        raise leftovers.no_weights(path)
    if not model.weights:
        raise placeholders(files.shards[0], [])
    home = folder_of(path)
    config = config_if_readable(home) or config_if_readable(base)
    if checkpoint := trainers.as_consolidated(home, files.paths, model.weights, config):
        source.add(checkpoint.paths)
        return _take_checkpoint(model, checkpoint)
    model.format = "pytorch" if files.shards[0].suffix in PICKLES else "safetensors"
    leftovers.judge_folder(model, files, bool(nested))
    return None


def _tell_stale_copies(model: Model, stale: dict[str, Path]) -> None:
    shards = some(sorted({shard.name for shard in stale.values()}))
    copies = f"the copies of {some(stale)} in {shards}, which the index assigns to another shard"
    wrong = f"an engine would also load {copies}, and keep whichever it reads last"
    model.log.repair("stale-copies", wrong, f"ignored {copies}", stale)


def _take_checkpoint(model: Model, checkpoint: trainers.Checkpoint) -> trainers.Checkpoint:
    model.weights, model.format = checkpoint.tensors, checkpoint.what
    model.log.findings += checkpoint.findings
    names, done = [path.name for path in checkpoint.paths], f"read {checkpoint.what}"
    if (model.path / "params.json").exists() and fnmatch.filter(names, "consolidated*.safetensors"):
        model.log.note("format-converted", done, names)
        message = "whether the engine loads Mistral's own format was not checked"
        model.log.skipped("format-unjudged", message)
    else:
        model.log.repair("format-converted", f"no engine loads {checkpoint.what}", done, names)
    return checkpoint


def _cast_master_copy(model: Model) -> None:
    if (dtype := model.declared_dtype) and dtype is not DType.F32:
        wide = (name for name, weight in model.weights.items() if weight.dtype is DType.F32)
        names = [name for name in wide if not KEEP_FLOAT32.search(name)]
        model.weights |= {name: cast(model.weights[name], dtype) for name in names}
        model.log.note("cast", f"cast the float32 master weights to {dtype.label}", names)
