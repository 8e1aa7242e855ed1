"""The places where people keep adapters."""

import os
import re
import shlex
from pathlib import Path

from normalize_ckpt.converters.adapters import mlx, tinker, trainer_files
from normalize_ckpt.converters.adapters.adapter import (
    FROZEN,
    PREFIX,
    TRAINED_COPY,
    Adapter,
    role_of,
)
from normalize_ckpt.converters.adapters.settings import NAME, AdapterSettings
from normalize_ckpt.converters.adapters.side_files import files_beside
from normalize_ckpt.converters.hf.leftovers import subfolders
from normalize_ckpt.converters.hf.weight_files import WeightFiles, find_weights, read_tensors
from normalize_ckpt.converters.locate import locate
from normalize_ckpt.converters.repairs.names import strip_wrappers
from normalize_ckpt.errors import InputError, NormalizeError
from normalize_ckpt.formats.access import REMOTE
from normalize_ckpt.formats.gguf import read_gguf
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.mappings.architectures import EMBEDDING
from normalize_ckpt.model import Model, Source
from normalize_ckpt.paths import folder_of
from normalize_ckpt.tensors import transposed

WEIGHT_NAMES = ("adapter_model.safetensors", "adapter_model.bin")
VERL_FOLDER, VERL_SETTINGS = "lora_adapter", "lora_train_meta.json"
NEW_ROWS = "new_embeddings.safetensors"
NOT_LORA = re.compile(r"\.(ia3_l|hada_|lokr_|oft_|modules_to)")
# Trainers that save under names of their own: whether an adapter is theirs, and its tensors as
# PEFT would name them for this base.
TRAINERS = {"MLX": (mlx.is_own, mlx.as_peft), "Tinker": (tinker.is_own, tinker.as_peft)}
PASS_BASE = "pass --base with the model that it was trained on"


def _weights_in(folder: Path) -> Path | None:
    files = (folder / name for name in WEIGHT_NAMES)
    return next((file for file in files if file.exists() or file.is_symlink()), None)


def is_adapter(path: Path, prefer: bool = False) -> bool:
    """A folder that has a model's weights too counts only with `prefer`."""
    if path.is_dir():
        if _weights_in(path):
            return prefer or not find_weights(path)
        if trainer_files.holds_only_adapters(path):
            return True
        return (path / NAME).exists() and not find_weights(path)
    if sniff(path) == "gguf":
        return prefer and read_gguf(path).metadata.get("general.type") == "adapter"
    return path.name in WEIGHT_NAMES or bool(trainer_files.NAMES.fullmatch(path.name))


def declared_base(path: Path) -> Path:
    """A relative name may be meant from the trainer's folder, which is often above the adapter."""
    settings = read_settings(folder_of(path))
    if not settings.get("base_model_name_or_path"):
        settings.require_supported()  # --base would not help
    if not (name := str(settings.get("base_model_name_or_path", ""))):
        message = f"{path} is an adapter, and does not name its base model"
        raise InputError(message, PASS_BASE, "base-missing")
    for folder in (Path(), *path.absolute().parents[:3]):
        if (folder / name / "config.json").exists():
            plain = Path(os.path.normpath(folder / name))  # a stand-in is known by its plain path
            return plain if plain / "config.json" in REMOTE else folder / name
    try:
        return locate(name, settings.get("revision"))
    except NormalizeError as error:
        message = f"{path} is an adapter, and its base model is not available: {error.message}"
        fix = f"{PASS_BASE}, or {error.fix}"
        raise InputError(message, fix, "base-missing", [name]) from error


def read_settings(folder: Path) -> AdapterSettings:
    if not (folder / NAME).exists():
        if own := trainer_files.settings_in(folder):
            return own
        raise InputError(
            f"{folder} has no {NAME}, so the adapter's lora_alpha is unknown",
            'create it with the values used in training, such as {"r": 8, "lora_alpha": 16}',
        )
    fields = read_object(folder / NAME)
    if fields.keys() & mlx.SETTINGS:
        return mlx.settings_of(folder / NAME, fields)
    for file in _settings_files(folder)[1:]:
        if not fields.get("lora_alpha"):  # verl used to export an alpha of 0
            fields["lora_alpha"] = read_object(file).get("lora_alpha")
    return AdapterSettings(folder / NAME, fields)


def _settings_files(folder: Path) -> list[Path]:
    first = NAME if (folder / NAME).exists() else trainer_files.PARAMS
    files = (folder / first, folder / VERL_SETTINGS, folder.parent / VERL_SETTINGS)
    return [file for file in files if file.exists()]


def weight_files_of(path: Path) -> WeightFiles:
    folder = folder_of(path)
    file = _weights_in(folder) or trainer_files.weights_in(folder) if path.is_dir() else path
    if not (files := WeightFiles([file]) if file else find_weights(folder)):
        inner = f", such as {folder / names[-1]}" if (names := subfolders(folder)) else ""
        message = f"{folder} has no {WEIGHT_NAMES[0]}"
        raise InputError(message, f"give the folder that PEFT saved{inner}")
    if (folder / NEW_ROWS).exists():
        files.shards.append(folder / NEW_ROWS)
    return files


def read_adapter(path: Path, weight: float, model: Model) -> Adapter:
    path = trainer_files.as_trained(path, model)
    if not path.is_dir() and sniff(path) == "gguf":
        return _read_gguf(path, weight, model)
    folder, files = folder_of(path), weight_files_of(path)
    beside = files_beside(folder)
    paths = [*files.paths, *beside.values(), *_settings_files(folder)]
    source = Source.of("adapter", path, paths)
    adapter = Adapter(source, read_settings(folder), weight, files=beside)
    adapter.keys = list(tensors := read_tensors(files))
    for trainer, (is_own, as_peft) in TRAINERS.items():
        if not adapter.trainer and is_own(adapter, model):
            adapter.trainer, tensors = trainer, as_peft(adapter, model, tensors)
            message = f"converted {trainer}'s names in the adapter to the base's"
            model.log.note("adapter-renamed", message, adapter.keys)
    adapter.add(strip_wrappers(path, tensors))
    return adapter


def _read_gguf(path: Path, weight: float, model: Model) -> Adapter:
    from normalize_ckpt.converters.gguf import adapter as gguf

    source, file = Source.of("adapter", path, [path]), read_gguf(path)
    if file.metadata.get("adapter.type") != "lora":
        raise InputError(f"{path} is not a LoRA adapter", "give it as the source instead")
    fields = {
        "lora_alpha": file.metadata.get("adapter.lora.alpha"),
        "peft_version": "0.18.0",  # llama.cpp too scales an embedding with its change
        "alora_invocation_tokens": file.metadata.get("adapter.alora.invocation_tokens"),
    }
    architecture = gguf.table_for(model, file)
    rows, tensors = {row.gguf: row for row in architecture.rows(every_bias=True)}, {}
    for key, blocks in file.tensors.items():
        name, _, side = key.partition(".lora_")
        row = rows.get(name)
        permuted = row and side != "a" and blocks.shape[0] == row.shape[0]
        heads = gguf.permuted_heads(file, architecture, name) if permuted else 0
        tensor = gguf.decoded(blocks, heads)
        name = row.name if row else name
        if name == EMBEDDING and side:
            tensor = transposed(tensor) if side == "a" else tensor
            name = name.replace(".weight", f".lora_embedding_{side.upper()}")
        elif side:
            name = name.replace(".weight", f".lora_{side.upper()}.weight")
        tensors[name] = tensor
    adapter = Adapter(source, AdapterSettings(path, fields), weight)
    adapter.add(tensors)
    return adapter


def find_within(model: Model, named: list[Path], already_merged: bool) -> list[Adapter]:
    """Adapters that lie in a model's own folder or state dict, less those `named` by the user."""
    folder = folder_of(model.path)
    if any(map(role_of, model.weights)):
        wrong = "the checkpoint is a PEFT state dict whose adapter is not merged"
        model.log.repairable("adapter-unmerged", wrong)
        return [_split_state_dict(model, folder)]
    _strip_peft_names(model)
    taken = {folder_of(path).resolve() for path in named}
    places = [p for p in (folder, folder / VERL_FOLDER) if _weights_in(p) and model.path.is_dir()]
    if not (places := [place for place in places if place.resolve() not in taken]):
        return []
    if already_merged:
        message = "ignored the adapter in the model's folder because of --already-merged"
        model.log.note("adapter-left-out", message)
        return []
    if places[0] == folder:
        quoted = shlex.quote(str(folder))
        raise InputError(
            f"{folder} holds a full model and an adapter, and nothing says if it is merged already",
            f"pass --already-merged if it is (as from torchtune), or --lora {quoted} if it is not",
            "adapter-beside-model",
        )
    wrong = f"an engine would serve the base model, and ignore the adapter in {VERL_FOLDER}/"
    model.log.repairable("adapter-unmerged", wrong, [VERL_FOLDER])
    return [read_adapter(places[0], 1.0, model)]  # verl exports the untouched base beside it


def _split_state_dict(model: Model, folder: Path) -> Adapter:
    places = (folder, folder / VERL_FOLDER, folder / "actor" / VERL_FOLDER)
    settings = read_settings(next((place for place in places if (place / NAME).exists()), folder))
    source = Source.of("adapter", model.path, _settings_files(settings.path.parent))
    adapter = Adapter(source, settings)
    trained = [name for name in model.weights if role_of(name) or TRAINED_COPY.search(name)]
    adapter.add({name: model.weights.pop(name) for name in trained})
    _strip_peft_names(model)
    if not model.weights:
        fix = "give its base model as the source, and pass the adapter to --lora"
        raise InputError(f"{model.path} is an adapter", fix)
    return adapter


def _strip_peft_names(model: Model) -> None:
    names = {name: FROZEN.sub("", name.removeprefix(PREFIX)) for name in model.weights}
    if not (renamed := [old for old, new in names.items() if old != new]):
        return
    if left := list(filter(NOT_LORA.search, names)):
        message = f"{model.path}: {left[0]} cannot be merged from a full PEFT state dict"
        fix = "save the adapter with PEFT's save_pretrained, and pass it to --lora"
        raise InputError(message, fix)
    if len(set(names.values())) < len(names):
        message = f"{model.path} has a tensor under both its plain name and its PEFT name"
        raise InputError(f"{message} (like {renamed[0]})", "remove one of the two with --drop")
    model.weights = {names[old]: weight for old, weight in model.weights.items()}
    wrong = f"PEFT's wrapper names are in {len(renamed)} tensor names, such as {renamed[0]}"
    done = f"removed PEFT's wrapper names (base_model, base_layer) from {len(renamed)} tensor names"
    model.log.repair("peft-names-stripped", wrong, done, renamed)
