"""Formats that are not read, named by their files so that no refusal blames something else."""

import re
from pathlib import Path
from typing import NoReturn

from normalize_ckpt.converters.hf.leftovers import subfolders
from normalize_ckpt.errors import InputError
from normalize_ckpt.mappings.files import TRAINING

ORIGINAL = "convert the model that it was made from"
EXPORT = "export it to Hugging Face's format with the tool that saved it"
# The name of a file or folder that gives a format away, what the format is called, and the remedy.
FORMATS = {
    r".*\.nemo|model_weights(\.ckpt)?": ("a NeMo 1 checkpoint", EXPORT),
    r"model_optim_rng\.pt": ("one rank of a checkpoint in Megatron's older format", EXPORT),
    r"latest_universal": ("a DeepSpeed universal checkpoint", "give the one that it was made from"),
    r"_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt": ("an Orbax (JAX) checkpoint", EXPORT),
    r".*\.msgpack": ("a Flax checkpoint", EXPORT),
    r".*\.(h5|keras|data-\d{5}-of-\d{5})|saved_model\.pb": ("a TensorFlow or Keras model", EXPORT),
    r".*\.pdparams": ("a PaddlePaddle checkpoint", EXPORT),
    r"(adapters|weights)\.npz": ("weights in MLX's early npz format", "save it again with mlx-lm"),
    r"rank\d+\.(engine|safetensors)": ("a TensorRT-LLM engine or checkpoint", ORIGINAL),
    r".*\.onnx(_data|\.data)?": ("an ONNX model", ORIGINAL),
    r"openvino_.*\.(xml|bin)": ("an OpenVINO model", ORIGINAL),
    r".*\.(mlpackage|mlmodelc?)": ("a Core ML model", ORIGINAL),
    r".*\.(tflite|litertlm)": ("a LiteRT (TensorFlow Lite) model", ORIGINAL),
    r".*\.pte": ("an ExecuTorch program", ORIGINAL),
    r"mlc-chat-config\.json|params_shard_\d+\.bin": ("an MLC LLM model", ORIGINAL),
    r".*\.ggml(v\d\..*)?|ggml-.*\.bin": ("a GGML model from before GGUF", ORIGINAL),
    r".*\.llamafile": ("a llamafile", "take its GGUF file out with unzip, and convert that"),
    r".*\.(tar|tgz|tar\.(gz|zst|xz|bz2))": ("an archive", "unpack it, and give its folder"),
}
READ = re.compile(r".*\.(safetensors|bin|pt|pth|gguf|distcp|index\.json)|latest|actor")


def find_unread(path: Path) -> Path | None:
    """Weights in a format that is read come first, so that a folder may have both."""
    if not (marks := _marks(path)):
        return None
    others = (name for name in _names(path) if name not in marks)
    readable = any(READ.fullmatch(n) and (n == "latest" or not TRAINING.match(n)) for n in others)
    return None if readable or (path.is_dir() and subfolders(path)) else path


def refuse_unread(path: Path, *_: object) -> NoReturn:
    name, (what, fix) = next(iter(_marks(path).items()))
    verb = "holds" if path.is_dir() else "is"
    message = f"{path} {verb} {what} ({name}), which is not read"
    raise InputError(message, fix, "format-unsupported", [name])


def _names(path: Path) -> list[str]:
    return sorted(entry.name for entry in path.iterdir()) if path.is_dir() else [path.name]


def _marks(path: Path) -> dict[str, tuple[str, str]]:
    names = _names(path)
    return {n: told for mark, told in FORMATS.items() for n in names if re.fullmatch(mark, n)}
