"""What tensors without values hold: pieces of the checkpoint's weights, and constants."""

from collections.abc import Iterable, Iterator
from math import prod
from typing import NamedTuple

from torch import Tensor

from normalize_ckpt.dtypes import DType
from normalize_ckpt.layout import Piece, View, dense
from normalize_ckpt.probe.geometry import through
from normalize_ckpt.trace import Step

DTYPES = {f"torch.{dtype.label}": dtype for dtype in DType}


class UntraceableError(Exception):
    """The loader does what no layout can express."""


class Weight(NamedTuple):
    """Values of the checkpoint, after some steps."""

    name: str
    steps: tuple[Step, ...] = ()


class Opaque(NamedTuple):
    """The result of an operator that is not followed. `of` is a weight that went into it."""

    operator: str
    of: str | None


Origin = Weight | Opaque | float
Content = list[tuple[Origin, Piece]]


def dtype_of(tensor: Tensor) -> DType:
    if str(tensor.dtype) not in DTYPES:
        raise UntraceableError(f"it uses {tensor.dtype}, which safetensors cannot hold")
    return DTYPES[str(tensor.dtype)]


def window(tensor: Tensor) -> View:
    return View(int(tensor.storage_offset()), tensor.stride())


def everywhere(tensor: Tensor) -> Piece:
    """The piece that maps a tensor's part of its storage onto itself."""
    return Piece(tuple(tensor.shape), window(tensor), window(tensor)).simplified()


def identity(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def weight_in(content: Iterable[tuple[Origin, Piece]]) -> str | None:
    origins = (origin for origin, _ in content if not isinstance(origin, float))
    return next(filter(None, (o.name if isinstance(o, Weight) else o.of for o in origins)), None)


class Memory:
    """The writes to each storage, in order. What none covers has the storage's own values."""

    def __init__(self) -> None:
        # A storage is held, so that its identity is not given to another.
        self._storages: dict[int, tuple[object, object, Content]] = {}

    def writes(self, tensor: Tensor) -> Content:
        return self._storages.get(identity(tensor), (None, 0, []))[2]

    def write(self, tensor: Tensor, content: Content) -> None:
        """The pieces' targets are places in the tensor's storage."""
        storage = tensor.untyped_storage()
        _, dtype, writes = self._storages.setdefault(storage._cdata, (storage, tensor.dtype, []))
        if dtype != tensor.dtype:
            raise UntraceableError(f"it writes {weight_in(content)} as bytes of another type")
        if tensor.nbytes == storage.nbytes():
            writes.clear()
        writes += content

    def fill(self, tensor: Tensor, origin: Origin) -> None:
        if tensor.numel():
            self.write(tensor, [(origin, everywhere(tensor))])

    def read(self, tensor: Tensor, into: View | None = None) -> Content:
        """What it holds, as pieces whose targets lie in `into`, by default a dense tensor."""
        shape = tuple(tensor.shape)
        if not tensor.numel() or not (writes := self.writes(tensor)):
            return []
        into = into or View(0, dense(shape))
        repeats = any(size > 1 and not s for size, s in zip(shape, tensor.stride(), strict=True))
        if repeats or self._storages[identity(tensor)][1] != tensor.dtype:
            how = "a broadcast" if repeats else "a view as another type"
            return [(Opaque(how, weight_in(writes)), Piece(shape, into, into).simplified())]
        reading = Piece(shape, window(tensor), into)
        return [(o, part) for o, piece in writes for part in through(piece, reading)]


def size_of(content: Iterable[tuple[Origin, Piece]]) -> int:
    return sum(prod(piece.shape) for _, piece in content)


def visible(content: Content) -> Content:
    """Without the writes that later ones hide. What is left does not overlap, but for fills.

    A fill stays under what was later written on part of it.
    """
    hidden = set()
    for earlier, later in _neighbours(content):
        (origin, below), (_, above) = content[earlier], content[later]
        shared = sum(prod(p.shape) for p in through(below, above._replace(source=above.target)))
        if shared == prod(below.shape):
            hidden.add(earlier)
        elif shared and not isinstance(origin, float):
            name = weight_in([content[earlier]])
            content[earlier] = Opaque("a write over part of it", name), below
    return [write for index, write in enumerate(content) if index not in hidden]


def _neighbours(content: Content) -> Iterator[tuple[int, int]]:
    """The pairs whose spans overlap. A stack has hundreds of experts, so not all are compared."""
    reaching: list[tuple[int, int]] = []
    for (start, stop), index in sorted((p.span("target"), i) for i, (_, p) in enumerate(content)):
        reaching = [(end, other) for end, other in reaching if end > start]
        yield from ((min(index, other), max(index, other)) for _, other in reaching)
        reaching.append((stop, index))
