"""A model that MLX saved: a Hugging Face folder, but quantized or with its tensors rearranged."""

import re
from pathlib import Path

from normalize_ckpt.converters.contents import Contents, contents_of
from normalize_ckpt.converters.hf.reader import config_if_readable, read_hf
from normalize_ckpt.converters.quantized.mlx import dequantize_mlx, mlx_settings
from normalize_ckpt.converters.repairs.architecture import infer_architecture
from normalize_ckpt.converters.trainers.folders import matching
from normalize_ckpt.converters.trainers.mlx import is_known, refuse_unknown, restored
from normalize_ckpt.converters.transforms.text_only import take_language_config
from normalize_ckpt.converters.unread import ORIGINAL
from normalize_ckpt.findings import count, some
from normalize_ckpt.formats.access import open_binary, read_at
from normalize_ckpt.mappings.language_models import TOWER
from normalize_ckpt.mappings.mlx import FORMAT, WRAPPERS
from normalize_ckpt.model import Amend, Model
from normalize_ckpt.paths import folder_of

SHARDS = re.compile(r"(model|weights)\b.*\.safetensors")
MARK = re.compile(rb'"format" ?: ?"mlx"')


def find_mlx(path: Path) -> Path | None:
    """Its files say so at their start. Early ones do not, but have their settings in the config."""
    files = [path / match[0] for match in matching(path, SHARDS)] if path.is_dir() else [path]
    if not files or files[0].suffix != ".safetensors" or not files[0].is_file():
        return (
            path
            if path.name.endswith(".safetensors.index.json") and find_mlx(path.parent)
            else None
        )
    with open_binary(files[0]) as file:
        marked = MARK.search(read_at(file, 0, 256))
    return path if marked or mlx_settings(config_if_readable(folder_of(path)) or {}) else None


def describe_mlx(path: Path) -> Contents:
    model = read_hf(path, "source", None, bare=True)
    settings = mlx_settings(model.config)
    facts = {key: settings.get(key) for key in ("bits", "group_size", "mode")}
    return contents_of(model, **facts)._replace(format=FORMAT)


def read_mlx(path: Path, role: str, base: Path | None, _: object, amend: Amend) -> Model:
    model = read_hf(path, role, base, amend=amend)
    if model.weights:
        with model.log.refusals.kept():
            _restore(model)
        if model.log.refusals:
            model.weights = {}
    return model


def _restore(model: Model) -> None:
    stored = dict(model.weights)
    dequantize_mlx(model)
    infer_architecture(model)
    decoded, model.weights = model.weights, {}
    if model.model_type in WRAPPERS:
        tower = list(filter(TOWER.match, decoded))
        take_language_config(model, tower, "MLX")
        decoded = {name: tensor for name, tensor in decoded.items() if not TOWER.match(name)}
    if model.text_config is model.config and is_known(model):
        model.weights = restored(model, decoded)
    else:
        refuse_unknown(model, model.path, FORMAT, ORIGINAL, decoded)
        model.weights = decoded
    if changed := [name for name, tensor in decoded.items() if model.weights.get(name) != tensor]:
        wrong = f"MLX renamed or rearranged {some(changed)}"
        done = f"converted {count(len(changed), 'tensor')} from MLX's form to Hugging Face's"
        model.log.repair("format-converted", wrong, done, changed)
    if model.weights != stored:
        model.format = FORMAT
