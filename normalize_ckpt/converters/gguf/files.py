"""Which GGUF files are models."""

from pathlib import Path

from normalize_ckpt.converters.contents import Contents
from normalize_ckpt.converters.hf.leftovers import subfolders
from normalize_ckpt.converters.hf.weight_files import find_weights
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import some
from normalize_ckpt.formats.gguf import Gguf, parts_of, read_gguf
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.mappings.files import CONFIG
from normalize_ckpt.mappings.gguf.dialects import dialects_of
from normalize_ckpt.mappings.gguf.draft import USE_ORIGINAL

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
GIVE_WEIGHTS = "give the file that has the model's weights"
VISION = (
    "is an mmproj file, which holds only the vision tower and projector",
    f"{GIVE_WEIGHTS}, or {USE_ORIGINAL}",
)
# By `general.type`, or by `general.architecture` in older files.
NOT_MODELS = {
    "adapter": ("is an adapter", "give its base model as the source, and this file to --lora"),
    "mmproj": VISION,
    "clip": VISION,
    "imatrix": ("is an importance matrix", GIVE_WEIGHTS),
    "controlvector": ("is a control vector", GIVE_WEIGHTS),
}


def _other_purpose(gguf: Gguf) -> tuple[str, str] | None:
    kinds = (str(gguf.metadata.get(f"general.{key}")) for key in ("type", "architecture"))
    vocabulary = None if gguf.tensors else ("holds only a vocabulary", GIVE_WEIGHTS)
    return next(filter(None, map(NOT_MODELS.get, kinds)), vocabulary)


def require_model(gguf: Gguf) -> None:
    if problem := _other_purpose(gguf):
        raise InputError(f"{gguf.path} {problem[0]}", problem[1], "gguf-not-a-model")
    dialects_of(gguf.path, gguf.metadata)
    if EMBEDDING not in gguf.tensors:
        message = f"{gguf.path} lacks {EMBEDDING}"
        raise InputError(message, GIVE_WEIGHTS, "tensor-missing", [EMBEDDING])


def models_in(folder: Path) -> list[Path]:
    """The first part of each model, going by content. Large ones often have a subfolder each.

    Where there is no model, the other files are returned, so that reading says what they are.
    """
    files = [*folder.glob("[!.]*.gguf"), *folder.glob("[!.]*/[!.]*.gguf")]
    found = sorted({parts_of(file)[0] for file in files})
    return [file for file in found if len(found) == 1 or _may_be_model(file)] or found[:1]


def _may_be_model(path: Path) -> bool:
    try:
        return not _other_purpose(read_gguf(path))
    except InputError:  # it may be the one that was meant, so it must not be passed over
        return True


def find_gguf(path: Path) -> Path | None:
    if not path.is_dir():
        return path if sniff(path) == "gguf" else None
    if not (models := models_in(path)) or find_weights(path):
        return None
    names = [model.relative_to(path).as_posix() for model in models]
    if len(models) > 1:
        message = f"{path} holds several GGUF models: {some(names, 12)}"
        raise InputError(message, "give one of them as the source", "several-weight-sets", names)
    alone = len(subfolders(path)) == 1 and not (path / CONFIG).exists()
    return models[0] if models[0].parent == path or alone else None


def describe_gguf(path: Path) -> Contents:
    gguf = read_gguf(path)
    family = str(gguf.metadata.get("general.architecture"))
    prefixes = (f"{family}.", "general.type", "adapter.")
    settings = {key: value for key, value in gguf.metadata.items() if key.startswith(prefixes)}
    tensors = {name: (t.kind.name, t.shape, t.data.size) for name, t in gguf.tensors.items()}
    return Contents(path, "gguf", family, tensors, settings)
