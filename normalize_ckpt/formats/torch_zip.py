"""torch.save's zip: a pickle that describes tensors, and one uncompressed member per storage.

The pickle is given only the stand-ins in this file, so nothing that it names is imported or run.
"""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.formats.sniff import sniff
from normalize_ckpt.layout import dense
from normalize_ckpt.tensors import Extent, Stored, Tensor, strided

LONGEST_PICKLE = 100_000_000
RESAVE = "load it with torch where you trust it, and save its state dict as safetensors"
STORAGES = {
    "Bool": DType.BOOL, "Byte": DType.U8, "Char": DType.I8, "Short": DType.I16, "Int": DType.I32,
    "Long": DType.I64, "BFloat16": DType.BF16, "Half": DType.F16, "Float": DType.F32,
    "Double": DType.F64,
}  # fmt: skip


class _Storage(NamedTuple):
    dtype: DType
    key: str


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Made anew for each use, because a pickle can set attributes on what it is given.
        stand_ins: dict[str, Any] = {
            "collections.OrderedDict": lambda *items: OrderedDict(*items),
            "torch._utils._rebuild_tensor_v2": lambda *fields: _View(*fields[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            **{f"torch.{kind}Storage": dtype.name for kind, dtype in STORAGES.items()},
        }
        if f"{module}.{name}" not in stand_ins:
            raise pickle.UnpicklingError(f"it names {module}.{name}, and no code is ever run")
        return stand_ins[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(DType[pid[1]], str(pid[2]))


def read_state_dict(path: Path) -> dict[str, Tensor]:
    if sniff(path) != "zip":
        raise InputError(f"{path} is not in the format that torch has saved since 1.6", RESAVE)
    try:
        with zipfile.ZipFile(path) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
            if "data.pkl" not in members or members["data.pkl"].file_size > LONGEST_PICKLE:
                raise zipfile.BadZipFile("it has no usable data.pkl")
            if "byteorder" in members and archive.open(members["byteorder"]).read(3) == b"big":
                raise InputError(f"{path} is big-endian", RESAVE)
            description = archive.read(members["data.pkl"])
    except (zipfile.BadZipFile, NotImplementedError, EOFError, ValueError) as error:
        raise InputError(f"{path} is truncated or damaged: {error}", FETCH_AGAIN) from error
    try:
        state = _Unpickler(io.BytesIO(description)).load()
        views = {name: view for name, view in state.items() if type(view) is _View}
        if other := state.keys() - views.keys():
            raise ValueError(f"{min(map(str, other))} is not a tensor")
        with path.open("rb") as file:
            return {str(name): _tensor(path, file, members, view) for name, view in views.items()}
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is not a plain state dict: {error}", RESAVE) from error


def _tensor(
    path: Path, file: io.BufferedReader, members: dict[str, zipfile.ZipInfo], view: _View
) -> Tensor:
    (dtype, key), offset, shape, strides = view.storage, view.offset, view.shape, view.strides
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise ValueError(f"a view of storage {key} is malformed")
    member, reach = members[f"data/{key}"], min(1, prod(shape))
    axes = [(stride, size) for size, stride in zip(shape, strides, strict=True) if size > 1]
    for stride, size in sorted(axes * reach):
        if stride < reach:
            raise ValueError(f"a view of storage {key} overlaps itself")
        reach += (size - 1) * stride
    if member.compress_type or (offset + reach) * dtype.size > member.file_size:
        raise ValueError(f"storage {key} is compressed or too short")
    file.seek(member.header_offset + 26)  # the lengths of the name and the extra field
    start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
    extents = (Extent(path, start + offset * dtype.size, reach * dtype.size),)
    steps = zip(shape, strides, dense(shape), strict=True)
    if not reach or all(size == 1 or stride == plain for size, stride, plain in steps):
        return Stored(dtype, tuple(shape), extents)
    return strided(Stored(dtype, (reach,), extents), tuple(shape), tuple(strides))
