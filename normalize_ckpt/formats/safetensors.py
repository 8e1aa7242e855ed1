"""safetensors: the header's length as a u64, a JSON header, then every tensor's bytes."""

import json
from collections import Counter
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.formats.refusals import damaged, past_limit
from normalize_ckpt.formats.sniff import sniff, truncated
from normalize_ckpt.layout import Slot
from normalize_ckpt.tensors import Extent, Stored

LONGEST_HEADER = 25_000_000  # a tensor takes about 150
MOST_VALUES = 1_300_000  # a matrix takes 8: enough for a LoRA on each of 25,000 experts
MOST_AXES = 16
SMALLER = f"{FETCH_AGAIN}, or save the model in more files"
METADATA = "__metadata__"


def read_header(path: Path) -> dict[str, Stored]:
    """The tensors, in file order. They are proved to cover the file with no gap or overlap."""
    start, entries = _entries(path)
    tensors = {name: _tensor(path, start, name, entry) for name, entry in entries.items()}
    tensors = dict(sorted(tensors.items(), key=lambda item: item[1].extents))
    end, size = start, path.stat().st_size
    for name, tensor in tensors.items():
        if tensor.extents[0].offset != end:
            raise damaged(path, f"{name} does not start where the tensor before it ends")
        end += tensor.nbytes
    if end > size:
        cut = next(name for name, t in tensors.items() if t.extents[0].offset + t.nbytes > size)
        raise truncated(path, end, f"its data (from {cut} on)")
    if end < size:
        raise damaged(path, f"{size - end:,} bytes follow the last tensor")
    return tensors


def has_metadata(path: Path) -> bool:
    """Writers put it first."""
    with open_binary(path) as file:
        return METADATA.encode() in file.read(32)


def _entries(path: Path) -> tuple[int, dict[str, Any]]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            twice = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise damaged(path, f"its header lists {twice} twice")
        return result

    if sniff(path) != "safetensors":
        raise damaged(path, "it is not a safetensors file")
    with open_binary(path) as file:
        length = int.from_bytes(file.read(8), "little")
        if length > LONGEST_HEADER:
            raise past_limit(path, LONGEST_HEADER, "bytes in its header", SMALLER)
        if len(text := file.read(length)) < length:
            raise truncated(path, 8 + length, "its header")
    if sum(map(text.count, b",[{")) > MOST_VALUES:  # counted before they take up memory
        raise past_limit(path, MOST_VALUES, "values in its header", SMALLER)
    try:
        entries = json.loads(text.decode(), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its header is not JSON ({error})") from error
    entries.pop(METADATA, None)
    return 8 + length, entries


def _tensor(path: Path, start: int, name: str, entry: Any) -> Stored:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [begin, end]} if all(
            type(number) is int and 0 <= number < 1 << 63 for number in (*shape, begin, end)
        ):
            if len(shape) > MOST_AXES:
                raise past_limit(path, MOST_AXES, f"axes in {name}", FETCH_AGAIN)
            if code not in DType.__members__:
                message = f"{path}: {name} has type {code}, which is not supported"
                raise InputError(message, "serve this checkpoint as it is")
            if (needed := prod(shape) * DType[code].size) != end - begin:
                raise damaged(path, f"{name} needs {needed:,} bytes, but has {end - begin:,}")
            return Stored(DType[code], tuple(shape), (Extent(path, start + begin, needed),))
    raise damaged(path, f"the entry of {name} is malformed")


def header_bytes(slots: Mapping[str, Slot]) -> bytes:
    """The start of a file that holds these tensors in this order, from a multiple of 8."""
    entries: dict[str, Any] = {METADATA: {"format": "pt"}}
    offset = 0
    for name, slot in slots.items():
        span = [offset, offset := offset + slot.nbytes]
        entries[name] = {"dtype": slot.dtype.name, "shape": slot.shape, "data_offsets": span}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
