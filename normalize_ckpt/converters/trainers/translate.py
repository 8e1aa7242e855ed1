"""From weights as Meta and Mistral name, order and slice them to Hugging Face's."""

from collections.abc import Iterator
from pathlib import Path

from normalize_ckpt.converters.trainers.chunks import assemble, chunk_of, misfit
from normalize_ckpt.converters.trainers.params import USE_HF
from normalize_ckpt.converters.trainers.vendor_names import (
    EMBEDDING,
    KEYS,
    ROPE_CACHE,
    VendorWeight,
    weight_named,
)
from normalize_ckpt.errors import InputError
from normalize_ckpt.findings import Finding, some
from normalize_ckpt.model import Config
from normalize_ckpt.tensors import Tensor, reshaped, strided

StateDict = dict[str, Tensor]


def translated(
    folder: Path, parts: list[StateDict], sizes: Config
) -> tuple[StateDict, list[Finding]]:
    """Each part has a slice of every weight. `sizes` has the width and the heads."""
    stale = [name for name in parts[0] if ROPE_CACHE.fullmatch(name)]
    tensors = dict(_renamed(folder, parts, sizes, stale))
    message = "converted the tensor names and the RoPE order of q_proj and k_proj to Hugging Face's"
    findings = [Finding("vendor-names", message, tuple(tensors))]
    if stale:
        findings.append(Finding("idle-dropped", f"dropped the RoPE cache {some(stale)}", (*stale,)))
    return tensors, findings


def _renamed(
    folder: Path, parts: list[StateDict], sizes: Config, stale: list[str]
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
        # Under GQA with more shards than KV heads, neighbours hold replicas of one head.
        one_head = slices[0].shape[:1] == (sizes["head_dim"],)
        if weight.heads == KEYS and one_head and len(parts) % sizes[KEYS] == 0:
            slices = slices[:: len(parts) // sizes[KEYS]]
        tensor = _joined(folder, name, weight, slices)
        heads = sizes.get(weight.heads)
        if heads and tensor.shape != (shape := (heads * sizes["head_dim"], sizes["hidden_size"])):
            message = f"{folder}: {name} is {list(tensor.shape)}, but its heads imply {list(shape)}"
            raise InputError(message, "use this model's own params.json", "config-mismatch", [name])
        yield weight.name, unpermuted(tensor, sizes[weight.heads]) if weight.paired else tensor


def _joined(folder: Path, name: str, weight: VendorWeight, slices: list[Tensor]) -> Tensor:
    first, axis = slices[0], weight.axis
    if any((other.dtype, other.shape) != (first.dtype, first.shape) for other in slices):
        raise misfit(folder, name, "differ in dtype or shape")
    if axis is None:
        return first
    if len(first.shape) != 2:
        raise misfit(folder, name, "are not matrices")
    rows, columns = first.shape
    shape = (rows, columns * len(slices)) if axis else (rows * len(slices), columns)
    starts = ((0, n * columns) if axis else (n * rows, 0) for n in range(len(slices)))
    chunks = (chunk_of(start, t.shape, t) for start, t in zip(starts, slices, strict=True))
    return assemble(folder, name, first.dtype, shape, chunks)


def unpermuted(matrix: Tensor, heads: int) -> Tensor:
    """In each head, the even rows and then the odd ones. A bias has rows of one value."""
    return _transposed_in_heads(matrix, heads, matrix.shape[0] // heads // 2, 2)


def permuted(matrix: Tensor, heads: int) -> Tensor:
    """The reverse of `unpermuted`."""
    return _transposed_in_heads(matrix, heads, 2, matrix.shape[0] // heads // 2)


def _transposed_in_heads(matrix: Tensor, heads: int, outer: int, inner: int) -> Tensor:
    """Each head's rows, stored in the order (outer, inner), in the order (inner, outer)."""
    width = matrix.size // matrix.shape[0]
    steps = (outer * inner * width, width, inner * width, 1)
    return reshaped(strided(matrix, (heads, inner, outer, width), steps), matrix.shape)
