"""Weights from the pieces of them that lie in rank files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, product
from math import prod
from typing import NamedTuple

from normalize_ckpt.converters.ranks.files import FROM_SOURCE, RankFiles
from normalize_ckpt.converters.ranks.origin import Origin
from normalize_ckpt.dtypes import DType, holds
from normalize_ckpt.errors import InputError
from normalize_ckpt.formats.stored import read_bytes
from normalize_ckpt.layout import PRIME, Piece, Shape, Slot, View, signature
from normalize_ckpt.tensors import Gathered, Stored, Supplied, Tensor, cast
from normalize_ckpt.trace import NEGATIVE_EXP

# vLLM rounds these to the model's dtype under either layout, so they come back as it served them.
SCALE = re.compile(r"[._]scale(s|_inv)?$")
SAMPLE_BYTES = 4096
SAMPLES = 16  # of each kind and rank: on the Hub, each is a request
LARGEST_OVERLAPPED = 1 << 19  # values: they are counted one by one


class RankTensor(NamedTuple):
    """One rank's tensor. `tensor` is `stored`, in the order in which it was loaded."""

    gpu: int
    name: str
    stored: Stored
    tensor: Tensor


class Join(NamedTuple):
    """How to join a weight. The numbers count its pieces; each of the `copies` repeats another."""

    whole: bool
    pieces: list[tuple[int, Piece]]
    copies: list[tuple[int, int]]


Found = list[tuple[RankTensor, Piece]]


class Inverse:
    def __init__(self, files: RankFiles, origin: Origin) -> None:
        self._files, self._trace = files, origin.trace
        self._found: defaultdict[str, Found] = defaultdict(list)
        self.rounded: list[str] = []
        self._joins: dict[tuple[int, ...], Join] = {}
        for gpu, layout in enumerate(origin.trace.ranks):
            for name, slot in layout.items():
                tensor: Tensor = (stored := files.ranks[gpu][name])
                if order := origin.rearranged.get((name, slot.shape)):
                    tensor = Gathered(slot.dtype, slot.shape, tuple((stored, p) for p in order))
                held = RankTensor(gpu, name, stored, tensor)
                for weight, piece in slot.pieces:
                    self._found[weight].append((held, piece))

    def weights(self, known: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Those that the files have, and those that are `known` without them."""
        names = (name for name in self._trace.weights if name in known or name in self._found)
        return {name: known.get(name) or self._weight(name) for name in names}

    def _weight(self, name: str) -> Tensor:
        (dtype, shape), found = self._trace.weights[name], self._found[name]
        groups: defaultdict[str, Found] = defaultdict(list)  # it may be whole in each of several
        for pair in found:
            groups[pair[0].name].append(pair)
        why = "they do not hold all of its values"
        for own in (*groups.values(), found):
            kinds = {(held.name, held.stored.dtype) for held, _ in own}
            needed = own[0][0].stored.dtype if SCALE.search(name) else dtype
            if losses := list(filter(None, (self._loss(needed, *kind) for kind in kinds))):
                why = min(losses)
            elif len({kept for _, kept in kinds}) == 1 and (join := self._join(shape, own)).whole:
                pieces = tuple((own[i][0].tensor, piece) for i, piece in join.pieces)
                self.rounded += [name] * (not holds(needed, dtype))
                joined: Tensor = Gathered(pieces[0][0].dtype, shape, pieces)
                if self._is_exponential(own[0][0].name):
                    self.rounded += [name] * (dtype is DType.F32)
                    joined = Supplied(DType.F32, shape, _log_of_negative, (joined,))
                return cast(joined, dtype)
        message = f"{self._files.folder}: {name} cannot be recovered from the rank files: {why}"
        raise InputError(message, FROM_SOURCE, "ranks-irreversible", [name])

    def _is_exponential(self, name: str) -> bool:
        """Mamba's A. Its logarithm comes back to within 1e-7, which only float32 can tell."""
        return self._trace.steps.get(name) == NEGATIVE_EXP

    def _loss(self, dtype: DType, name: str, kept: DType) -> str:
        """What the loader did on the way into this tensor that cannot be undone bit for bit."""
        steps = () if self._is_exponential(name) else self._trace.steps.get(name, ())
        if done := [step.operation for step in steps if step.operation != "round"]:
            return f"{name} holds it only after vLLM's {done[0]} step"
        narrower = (t for t in (*(step.dtype for step in steps), kept) if not holds(t, dtype))
        return next((f"{name} holds it only rounded to {t.label}" for t in narrower), "")

    def _join(self, shape: Shape, found: Found) -> Join:
        """Layers share their pieces, so a large MoE has few different joins."""
        key = (prod(shape), *[id(piece) for _, piece in found])
        if key not in self._joins:
            self._joins[key] = _join(key[0], [piece for _, piece in found])
        return self._joins[key]

    def require_consistent(self) -> None:
        """By samples: copies must agree, and padding must be zero."""
        taken: Counter[int] = Counter()
        for name, found in self._found.items():
            for i, j in self._join(self._trace.weights[name].shape, found).copies:
                (one, piece), (other, copy) = found[i], found[j]
                if taken[other.gpu] < SAMPLES and self._comparable(one, other):
                    taken[other.gpu] += 1
                    if _start_of(one.stored, piece) != _start_of(other.stored, copy):
                        files = f"{one.stored.path} and {other.stored.path.name}"
                        why = f"{files} should both hold {name}, and they differ"
                        raise _inconsistent(why, "use the files of one save", name)
        for gpu, layout in enumerate(self._trace.ranks):
            for name, end in islice(_padded(layout), SAMPLES):
                stored = self._files.ranks[gpu][name]
                if any(read_bytes(stored, end, SAMPLE_BYTES)):
                    why = f"{stored.path}: {name} has values where the config calls for padding"
                    raise _inconsistent(why, "use the config that they were saved with", name)

    def _comparable(self, one: RankTensor, other: RankTensor) -> bool:
        ours, theirs = (self._trace.steps.get(tensor.name) for tensor in (one, other))
        alike = one.stored.dtype is other.stored.dtype and ours == theirs
        return alike and one.tensor is one.stored and other.tensor is other.stored


def _log_of_negative(data: bytes) -> bytes:
    import numpy as np  # `inspect` needs none

    with np.errstate(all="ignore"):
        exact = np.log(-np.frombuffer(data, np.float32), dtype=np.float64)
        return bytes(exact.astype(np.float32).data)


def _inconsistent(why: str, fix: str, name: str) -> InputError:
    return InputError(why, f"{fix}, or {FROM_SOURCE}", "ranks-inconsistent", [name])


def _join(size: int, pieces: Sequence[Piece]) -> Join:
    first: dict[int, int] = {}
    kept, copies = [], []
    for i, (shape, source, target) in enumerate(pieces):
        if (j := first.setdefault(signature(shape, source), i)) == i:
            kept.append((i, Piece(shape, target, source).simplified()))
        elif pieces[j][:2] == (shape, source) and pieces[j].target.strides == target.strides:
            copies.append((j, i))
    whole = sum(first) % PRIME == signature((size,), View(0, (1,)))
    views = frozenset(pieces[i][:2] for i, _ in kept)
    whole = whole or (size <= LARGEST_OVERLAPPED and _count_elements(views) == size)
    return Join(whole, sorted(kept, key=lambda pair: pair[1].target.offset), copies)


@lru_cache(maxsize=256)
def _count_elements(views: frozenset[tuple[Shape, View]]) -> int:
    """Ranks share a scale where their border runs through its block, so views may overlap."""
    seen: set[int] = set()
    for shape, (offset, strides) in views:
        axes = zip(shape, strides, strict=True)
        steps = ([i * stride for i in range(size)] for size, stride in axes)
        seen.update(map(sum, product([offset], *steps)))
    return len(seen)


def _start_of(stored: Stored, piece: Piece) -> bytearray:
    run, size = piece.shape[-1] if piece.target.strides[-1] == 1 else 1, stored.dtype.size
    return read_bytes(stored, piece.target.offset * size, min(run * size, SAMPLE_BYTES))


def _padded(layout: dict[str, Slot]) -> Iterator[tuple[str, int]]:
    """The tensors that end in padding, and the byte at which it starts."""
    for name, slot in layout.items():
        if not slot.constant and ".experts." not in name:  # vLLM may not clear their padding
            ends = (piece.span("target")[1] for _, piece in slot.pieces)
            if (end := max(ends, default=0) * slot.dtype.size) < slot.nbytes:
                yield name, end
