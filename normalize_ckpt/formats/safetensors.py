"""safetensors: the header's length as a u64, a JSON header, then every tensor's bytes."""

import json
from collections.abc import Mapping
from functools import cache
from math import prod
from operator import itemgetter
from pathlib import Path
from typing import Any

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.formats.access import open_binary, read_at
from normalize_ckpt.formats.budget import LONGEST_NAME, MOST_AXES, Budget, Limit
from normalize_ckpt.formats.refusals import damaged, past_limit
from normalize_ckpt.formats.sniff import sniff, truncated
from normalize_ckpt.layout import Slot
from normalize_ckpt.tensors import Extent, Stored

SMALLER = "save the model in smaller shards"
BYTES = Limit(8_000_000, "bytes in its header", SMALLER)  # a tensor takes about 150
VALUES = Limit(330_000, "values in its header", SMALLER)  # a matrix takes 8
MOST_SHARES = 4  # enough for a LoRA on each of 25,000 experts
METADATA = "__metadata__"
DTYPES = dict(DType.__members__)
HeaderEntry = tuple[int, int, str, DType, list[int]]  # its start, end, name, type and shape


def read_header(path: Path) -> dict[str, Stored]:
    """The tensors, in file order. They are proved to cover the file with no gap or overlap."""
    start, listed = _listed(path)
    listed.pop(METADATA, None)
    entries = [_entry(path, name, fields) for name, fields in listed.items()]
    entries.sort(key=itemgetter(0, 1))
    reach, room = 0, path.stat().st_size - start
    for begin, end, name, _, _ in entries:
        if begin != reach:
            raise damaged(path, f"{name} does not start where the tensor before it ends")
        reach = end
    if reach > room:
        cut = next(name for _, end, name, _, _ in entries if end > room)
        raise truncated(path, start + reach, f"its data (from {cut} on)")
    if reach < room:
        raise damaged(path, f"{room - reach:,} bytes follow the last tensor")
    shared = cache(lambda *shape: shape)
    return {
        name: Stored(dtype, shared(*shape), (Extent(path, start + begin, end - begin),))
        for begin, end, name, dtype, shape in entries
    }


def has_metadata(path: Path) -> bool:
    """Writers put it first."""
    with open_binary(path) as file:
        return METADATA.encode() in read_at(file, 0, 32)


def is_for_torch(path: Path) -> bool:
    """transformers 4 refuses metadata that does not name a format, and reads others differently."""
    match _listed(path)[1].get(METADATA):
        case {"format": "pt", **others}:
            return all(type(value) is str for value in others.values())
        case other:
            return other is None


def _listed(path: Path) -> tuple[int, dict[str, Any]]:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            twice = next(key for key, _ in pairs if result.pop(key, result) is result)
            raise damaged(path, f"its header lists {twice[:LONGEST_NAME]} twice")
        return result

    if sniff(path) != "safetensors":
        raise damaged(path, "it is not a safetensors file")
    budget = Budget(path, path.stat().st_size, MOST_SHARES)
    with open_binary(path) as file:
        length = int.from_bytes(file.read(8), "little")
        if 8 + length > path.stat().st_size:
            raise truncated(path, 8 + length, "its header")
        budget.spend(BYTES, length)
        data = file.read(length)
    budget.spend(VALUES, sum(map(data.count, b",[{")))  # counted before they take up memory
    try:
        listed = json.loads(data.decode(), object_pairs_hook=unique, parse_float=str.encode)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its header is not JSON ({error})") from error
    return 8 + length, listed


def _entry(path: Path, name: str, fields: Any) -> HeaderEntry:
    if len(name) > LONGEST_NAME:
        raise past_limit(path, LONGEST_NAME, "characters in a name", FETCH_AGAIN)
    try:
        code, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        if type(code) is not str or len(code) > LONGEST_NAME or type(shape) is not list:
            raise ValueError
        for number in (begin, end, *shape):
            if type(number) is not int or not 0 <= number < 1 << 63:
                raise ValueError
    except (KeyError, TypeError, ValueError):
        raise damaged(path, f"the entry of {name} is malformed") from None
    if len(shape) > MOST_AXES:
        raise past_limit(path, MOST_AXES, f"axes in {name}", FETCH_AGAIN)
    if (dtype := DTYPES.get(code)) is None:
        message = f"{path}: {name} has dtype {code}, which is not supported"
        raise InputError(message, "serve this checkpoint as it is", "format-unsupported", [name])
    if (needed := prod(shape) * dtype.size) != end - begin:
        raise damaged(path, f"{name} needs {needed:,} bytes, but has {end - begin:,}")
    return begin, end, name, dtype, shape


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
