"""From the record of a pickled tensor to where its bytes are."""

from collections.abc import Mapping
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.budget import LONGEST_NAME, MOST_AXES
from normalize_ckpt.formats.pickles import Record
from normalize_ckpt.formats.refusals import RESAVE, damaged, expecting, past_limit, unsupported
from normalize_ckpt.layout import Shape, dense
from normalize_ckpt.tensors import Extent, Stored, Supplied, Tensor, reshaped, strided

LARGEST_EXPANSION = 64_000_000  # bytes; a view that repeats its elements is made whole in memory
DTYPES = {f"torch.{dtype.label}": dtype for dtype in DType}
STORAGES = {
    "BoolStorage": DType.BOOL, "ByteStorage": DType.U8, "CharStorage": DType.I8,
    "ShortStorage": DType.I16, "IntStorage": DType.I32, "LongStorage": DType.I64,
    "BFloat16Storage": DType.BF16, "HalfStorage": DType.F16, "FloatStorage": DType.F32,
    "DoubleStorage": DType.F64, "ComplexFloatStorage": DType.C64, "UntypedStorage": DType.U8,
}  # fmt: skip
REBUILD = "torch._utils._rebuild_"
TYPED_VIEW = f"{REBUILD}tensor_v3"  # names its dtype, for the types that have no storage class
VIEWS = {f"{REBUILD}tensor": 4, f"{REBUILD}tensor_v2": 6, TYPED_VIEW: 7}  # arguments before flags
WRAPPERS = {
    f"{REBUILD}{kind}"
    for kind in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
}
SUBCLASS = "torch._tensor._rebuild_from_type_v2"
PLAIN_CLASSES = ("torch.Tensor", "torch.nn.parameter.Parameter", "torch.nn.parameter.Buffer")
ALL_RANKS = "give the folder that holds the files of all the ranks"
# What else passes for a tensor, by the last part of its name.
NOT_WHOLE = {
    "DTensor": ("is one rank's shard", ALL_RANKS),
    "ShardedTensor": ("is one rank's shard", ALL_RANKS),
    "_rebuild_meta_tensor_no_storage": (
        "was on the meta device, so it has no values",
        "save the model again, with no weights offloaded",
    ),
}


class TorchStorage(NamedTuple):
    dtype: DType
    key: str
    elements: int


def kind_of(value: Any) -> str:
    """The last part of a record's name: modules move between versions of torch."""
    return value.name.rpartition(".")[2] if type(value) is Record else type(value).__name__


def sizes_of(value: Any) -> Shape:
    """A shape, strides or an index. Raises ValueError for anything else."""
    if type(value) not in (tuple, list) or len(value) > MOST_AXES:
        raise ValueError
    for number in value:
        if type(number) is not int or not 0 <= number < 1 << 63:
            raise ValueError
    return tuple(value)


def name_of(value: Any) -> str:
    if type(value) is not str or len(value) > LONGEST_NAME:
        raise ValueError
    return value


def bare(value: Any) -> Any:
    """Without the wrapping of a parameter. A subclass comes as a record of its own name."""
    for _ in range(3):
        match value:
            case Record(name, (inner, *_)) if name in WRAPPERS:
                value = inner
            case Record(name, (Record(maker), Record(kind), tuple(args), state)) if (
                name == SUBCLASS
            ):
                value = Record(maker if kind in PLAIN_CLASSES else kind, args, state)
                if kind not in PLAIN_CLASSES:
                    break
            case _:
                break
    return value


def is_weight(value: Any) -> bool:
    """Whether this is a tensor of any kind, other than a single number."""
    if type(value) is not Record:
        return False
    inner = bare(value)
    if type(inner) is Record and inner.name in VIEWS:
        return inner.args[2:3] != ((),)
    return value.name.startswith((REBUILD, SUBCLASS)) or kind_of(value) in NOT_WHOLE


def dtype_named(path: Path, name: str, record: Record) -> DType:
    if record.name not in DTYPES:
        raise unsupported(path, f"{name} has unsupported dtype {record.name}", "save it as bf16")
    return DTYPES[record.name]


def storage_of(path: Path, reference: Record) -> TorchStorage:
    _, kind, key, _, elements, *window = reference.args[0][:6]
    if kind_of(kind) not in STORAGES or any(window):
        raise unsupported(path, f"it holds a storage view or an unknown storage ({kind.name})")
    return TorchStorage(STORAGES[kind_of(kind)], name_of(key), *sizes_of([elements]))


def tensor_of(path: Path, name: str, value: Any, storages: Mapping[str, Extent]) -> Tensor:
    view = bare(value)
    if type(view) is not Record or view.name not in VIEWS:
        made = view.name if type(view) is Record else kind_of(view)
        unknown = f"is not a plain tensor: loading it calls {made}, and no code is ever run", RESAVE
        why, fix = NOT_WHOLE.get(kind_of(view), unknown)
        raise InputError(f"{path}: {name} {why}", fix, "format-unsupported", [name])
    with expecting(path, f"the description of {name}"):
        dtype, key, _ = storage_of(path, view.args[0])
        (offset,), shape, strides = map(sizes_of, (view.args[1:2], view.args[2], view.args[3]))
        if view.name == TYPED_VIEW:
            dtype = dtype_named(path, name, view.args[6])
        if any(view.args[VIEWS[view.name] :][:1]):
            raise unsupported(path, f"{name} is a negated or conjugate view")
        axes = [axis for axis in zip(strides, shape, strict=True) if axis[1] > 1]
        _, start, length = storages[key]
    if 0 in shape:
        return Stored(dtype, shape, (Extent(path, start, 0),))
    reach = 1 + sum((size - 1) * stride for stride, size in axes)
    if (offset + reach) * dtype.size > length:
        raise damaged(path, f"{name} reaches past the end of its storage")
    extent = Extent(path, start + offset * dtype.size, reach * dtype.size)
    return _viewed(name, dtype, shape, axes, extent)


def _viewed(
    name: str, dtype: DType, shape: Shape, axes: list[tuple[int, int]], extent: Extent
) -> Tensor:
    """`axes` has the stride and size of each axis that is longer than 1."""
    strides, sizes = tuple(stride for stride, _ in axes), tuple(size for _, size in axes)
    if strides == dense(sizes):
        return Stored(dtype, shape, (extent,))
    flat = Stored(dtype, (extent.length // dtype.size,), (extent,))
    if not _repeats(axes):
        return reshaped(strided(flat, sizes, strides), shape)
    if max(prod(shape), flat.size) * dtype.size > LARGEST_EXPANSION:
        raise past_limit(extent.path, LARGEST_EXPANSION, f"bytes in the expanded tensor {name}")
    return Supplied(dtype, shape, partial(_expanded, sizes, strides, dtype.size), (flat,))


def _repeats(axes: list[tuple[int, int]]) -> bool:
    reach = 1
    for stride, size in sorted(axes):
        if stride < reach:
            return True
        reach += (size - 1) * stride
    return False


def _expanded(sizes: Shape, strides: Shape, width: int, data: memoryview) -> bytes:
    import numpy as np

    return np.ndarray(sizes, f"u{width}", data, 0, [step * width for step in strides]).tobytes()
