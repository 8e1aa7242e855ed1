"""From a source of any kind to one model, with its adapters merged."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from normalize_ckpt.converters import adapters, hf
from normalize_ckpt.converters.conform import conform, find_tie
from normalize_ckpt.converters.gguf import read_gguf_model
from normalize_ckpt.converters.locate import locate
from normalize_ckpt.converters.quantized import settle_quantization
from normalize_ckpt.converters.weight_files import find_weights
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats.gguf import parts_of
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.model import Model

# What a folder without readable weights may hold instead, and the way on from there.
UNREADABLE = {
    "model-rank-*": ("vLLM rank files", "convert the checkpoint that they were made from"),
    "*.distcp": ("a torch DCP checkpoint", "consolidate it with `accelerate merge-weights`"),
    "*fsdp*/*.distcp": ("a torch DCP checkpoint", "consolidate it with `accelerate merge-weights`"),
    "global_step*/*_states.pt": ("DeepSpeed shards", "consolidate them with zero_to_fp32.py"),
    "model_world_size_*": ("verl shards", "consolidate them with verl.model_merger"),
    "consolidated*": (
        "weights in a vendor's own format",
        "use the Hugging Face format of the model",
    ),
    "*/*config.json": ("only subfolders with checkpoints", "give one of those as the source"),
}


class Request(NamedTuple):
    """The options that bear on reading. With `strict`, unmapped tensors are refused."""

    base: str | None = None
    lora: Sequence[tuple[str, float]] = ()
    dequantize: bool = False
    drop: Sequence[str] = ()
    already_merged: bool = False
    residual_base: bool = False
    strict: bool = False


def load_model(source: str, request: Request) -> Model:
    path, base = locate(source), locate(request.base) if request.base else None
    merges = [(locate(name), weight) for name, weight in request.lora]
    role = "source"
    if adapters.is_adapter(path, prefer=base is not None and not request.already_merged):
        merges.insert(0, (path, 1.0))
        path, base, role = base or adapters.declared_base(path), None, "base"
    model = _read(path, role, base, request.drop)
    inner = adapters.find_within(model, [path for path, _ in merges], request.already_merged)
    settle_quantization(model, request.dequantize)
    find_tie(model)
    read = [adapters.read_adapter(path, weight, model) for path, weight in merges]
    adapters.merge_all(model, [*inner, *read], request.residual_base)
    conform(model, request.strict)
    return model


def _read(path: Path, role: str, base: Path | None, drop: Sequence[str]) -> Model:
    if base and not base.is_dir():
        raise InputError(f"{base} is not a folder", "give --base a folder with a config.json")
    files = find_weights(path) if path.is_dir() or sniff(path) != "gguf" else None
    if files:
        return hf.read_hf(path, files, role, base, drop)
    model = read_gguf_model(_gguf_in(path) if path.is_dir() else path, role, base)
    hf.drop_matching(model, drop)
    return model


def _gguf_in(folder: Path) -> Path:
    files = [f for f in sorted(folder.glob("[!.]*.gguf")) if not f.name.startswith("mmproj")]
    if len(models := sorted({parts_of(file)[0] for file in files})) > 1:
        message = f"{folder} holds several GGUF models: {some((m.name for m in models), 12)}"
        raise InputError(message, "give one of them as the source")
    if models:
        return models[0]
    if adapters.is_adapter(folder):
        raise InputError(f"{folder} is an adapter, not a base model", "pass it to --lora instead")
    for pattern, (what, fix) in UNREADABLE.items():
        if any(folder.glob(pattern)):
            raise InputError(f"{folder} holds {what}, which cannot be read", fix)
    raise InputError(f"{folder} holds no weights", "give a folder with safetensors or GGUF files")
