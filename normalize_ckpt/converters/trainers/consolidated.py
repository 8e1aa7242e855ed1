"""Mistral's and Meta's own files: `consolidated*` beside `params.json`."""

import re
from collections.abc import Iterator
from pathlib import Path

from normalize_ckpt.converters.trainers.checkpoint import Checkpoint
from normalize_ckpt.converters.trainers.chunks import assemble, chunk_of, misfit
from normalize_ckpt.converters.trainers.folders import matching, rank_files, several
from normalize_ckpt.converters.trainers.params import USE_BASE, USE_HF, agreed, config_of, recorded
from normalize_ckpt.converters.trainers.vendor_names import (
    EMBEDDING,
    KEYS,
    QUERIES,
    ROTARY_CACHE,
    Weight,
    weight_named,
)
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.formats.jsonfile import read_object
from normalize_ckpt.formats.safetensors import read_header
from normalize_ckpt.formats.torch_zip import read_state_dict
from normalize_ckpt.model import DTYPE_KEYS, Config
from normalize_ckpt.tensors import Tensor, reshaped, strided

FILES = re.compile(r"consolidated(?:\.(\d+)|-\d+-of-(\d+))?\.(safetensors|pth|pt)")
FIRST_QUERIES = "layers.0.attention.wq.weight"
Part = dict[str, Tensor]


def read_consolidated(folder: Path, config: Config | None) -> Checkpoint | None:
    if not (files := matching(folder, FILES)):
        return None
    listing = folder / "params.json"
    if config is None and not listing.exists():
        message = f"{folder} has {files[0][0]}, but neither params.json nor config.json"
        raise InputError(
            message, f"copy params.json here, or {USE_BASE}", "config-missing", [listing]
        )
    params = read_object(listing) if listing.exists() else {}
    sizes = recorded(listing, params) if config is None else agreed(listing, params, config)
    paths, parts = _read_parts(folder, files, sizes)
    stale = [name for name in parts[0] if ROTARY_CACHE.fullmatch(name)]
    tensors = dict(_renamed(folder, parts, sizes, stale))
    message = "gave the weights their Hugging Face names, and its order of the Q and K rows"
    findings = [Finding("vendor-names", message, tuple(path.name for path in paths))]
    if stale:
        findings.append(Finding("idle-dropped", f"dropped {some(stale)}: rotary caches", (*stale,)))
    own = None
    if config is None:
        own, assumed = config_of(listing, params, _measured(tensors))
        findings += assumed
    used = [*paths, listing] if params else paths
    return Checkpoint("consolidated weights", used, tensors, folder, False, own, tuple(findings))


def _read_parts(
    folder: Path, files: list[re.Match[str]], sizes: Config
) -> tuple[list[Path], list[Part]]:
    """`consolidated.NN` each have a slice of every weight; `-N-of-M` each have some weights."""
    forms = {re.sub(r"(?<=^consolidated[.-])\d+", "*", match[0]): match for match in files}
    if len(forms) > 1:
        raise several(folder, "sets of weights", sorted(forms), "move away all but one")
    (form, match), (number, total, suffix) = forms.popitem(), files[0].groups()
    read = read_header if suffix == "safetensors" else read_state_dict
    if number is None:
        template = form.replace("*", f"{{:0{len(total or '')}}}")
        paths = rank_files(folder, template, int(total), first=1) if total else [folder / match[0]]
        whole: Part = {}
        for path in paths:
            if twice := sorted(whole.keys() & (part := read(path)).keys()):
                raise misfit(folder, twice[0], "are in more than one file")
            whole |= part
        return paths, [whole]
    template = form.replace("*", f"{{:0{len(number)}}}")
    paths = rank_files(folder, template, 1 + max(int(match[1]) for match in files))
    parts: list[Part] = [dict(read(path)) for path in paths]
    # Only the size of a slice shows that the last parts are missing.
    if (queries := parts[0].get(FIRST_QUERIES)) and queries.size:
        needed = sizes[QUERIES] * sizes["head_dim"] * sizes["hidden_size"] // queries.size
        rank_files(folder, template, max(needed, len(paths)))
    return paths, parts


def _renamed(
    folder: Path, parts: list[Part], sizes: Config, stale: list[str]
) -> Iterator[tuple[str, Tensor]]:
    names = [name for name in dict.fromkeys(n for part in parts for n in part) if name not in stale]
    if unknown := [name for name in names if not weight_named(name)]:
        message = f"{folder}: there is no Hugging Face name for {some(unknown)}"
        raise InputError(message, USE_HF, "format-unsupported", unknown)
    for name in dict.fromkeys([EMBEDDING, *names]):
        weight = weight_named(name)
        assert weight
        if not all(name in part for part in parts):
            raise misfit(folder, name, "are not in every file", "shard-missing")
        slices = [part[name] for part in parts]
        if name == EMBEDDING and slices[0].shape[1:] != (sizes["hidden_size"],):
            weight = weight._replace(axis=1)  # as before Llama 3
        if weight.heads == KEYS and len(parts) % sizes[KEYS] == 0:
            slices = _distinct(slices, sizes[KEYS], sizes["head_dim"])
        tensor = _joined(folder, name, weight, slices)
        heads = sizes.get(weight.heads)
        if heads and tensor.shape != (shape := (heads * sizes["head_dim"], sizes["hidden_size"])):
            message = f"{folder}: {name} is {list(tensor.shape)}, but its heads need {list(shape)}"
            raise InputError(message, "use this model's own params.json", "config-mismatch", [name])
        yield weight.name, _halved(tensor, sizes[weight.heads]) if weight.paired else tensor


def _distinct(slices: list[Tensor], heads: int, head_dim: int) -> list[Tensor]:
    """Where there are more parts than key/value heads, neighbours hold copies of one head."""
    return slices[:: len(slices) // heads] if slices[0].shape[:1] == (head_dim,) else slices


def _joined(folder: Path, name: str, weight: Weight, slices: list[Tensor]) -> Tensor:
    first, axis = slices[0], weight.axis
    if any((other.dtype, other.shape) != (first.dtype, first.shape) for other in slices):
        raise misfit(folder, name, "differ in type or shape")
    if axis is None:
        return first
    if len(first.shape) != 2:
        raise misfit(folder, name, "are not matrices")
    rows, columns = first.shape
    shape = (rows, columns * len(slices)) if axis else (rows * len(slices), columns)
    starts = ((0, n * columns) if axis else (n * rows, 0) for n in range(len(slices)))
    chunks = (chunk_of(start, t.shape, t) for start, t in zip(starts, slices, strict=True))
    return assemble(folder, name, first.dtype, shape, chunks)


def _halved(matrix: Tensor, heads: int) -> Tensor:
    """In each head, the even rows and then the odd ones."""
    rows, width = matrix.shape
    half = rows // heads // 2
    steps = (2 * half * width, width, 2 * width, 1)
    return reshaped(strided(matrix, (heads, 2, half, width), steps), matrix.shape)


def _measured(tensors: Part) -> Config:
    embedding = tensors["model.embed_tokens.weight"]
    measured: Config = dict.fromkeys(DTYPE_KEYS, embedding.dtype.label)
    if gate := tensors.get("model.layers.0.mlp.gate_proj.weight"):
        measured["intermediate_size"] = gate.shape[0]
    return measured | {"vocab_size": embedding.shape[0]}
