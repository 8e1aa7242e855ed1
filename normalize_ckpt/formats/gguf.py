"""GGUF: typed metadata, a table of tensors, then their blocks."""

import re
import struct
from math import prod
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from normalize_ckpt.dtypes import DType
from normalize_ckpt.errors import FETCH_AGAIN, InputError
from normalize_ckpt.formats.access import open_binary
from normalize_ckpt.formats.budget import LONGEST_NAME, Budget, Limit
from normalize_ckpt.formats.refusals import past_limit
from normalize_ckpt.formats.sniff import sniff, truncated
from normalize_ckpt.layout import Shape
from normalize_ckpt.tensors import Extent, Stored


class BlockType(NamedTuple):
    name: str
    values: int
    nbytes: int


# Importing these from the gguf package would add a tenth of a second to every job.
TYPES = {
    number: BlockType(*row)
    for number, row in {
        0: ("F32", 1, 4), 1: ("F16", 1, 2), 28: ("F64", 1, 8), 30: ("BF16", 1, 2),
        2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24),
        8: ("Q8_0", 32, 34), 10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110),
        12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176), 14: ("Q6_K", 256, 210),
        16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74), 18: ("IQ3_XXS", 256, 98),
        19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110),
        22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56),
        34: ("TQ1_0", 256, 54), 35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17),
        40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
    }.items()
}  # fmt: skip
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY, FLOAT = 8, 9, 6
LENGTH = struct.Struct("<Q")
MOST_AXES = 4
MOST_TENSORS, MOST_KEYS = 8192, 4096  # the largest models have 2,000 and 100
MOST_ITEMS = 2_000_000  # in all arrays: Gemma's 262,144 tokens with merges take 1.3 million
BYTES = Limit(32_000_000, "bytes in its header", "convert the original checkpoint instead")
MOST_SHARES = 2
FIRST_READ, LONGEST_READ = 256 << 10, 2 << 20
SPLIT_NAME = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")


class Blocks(NamedTuple):
    """A tensor, its shape in torch's order, and its bytes."""

    kind: BlockType
    shape: Shape
    data: Stored


class Gguf(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, Blocks]


class _Value(NamedTuple):
    """Where a value of the metadata lies. `items` is None unless it is a list."""

    kind: int
    start: int
    items: int | None


def parts_of(path: Path) -> list[Path]:
    """All the files of a model that may be split, given any one."""
    if not (match := SPLIT_NAME.fullmatch(path.name)):
        return [path]
    stem, _, total = match.groups()
    parts = [path.with_name(f"{stem}-{i + 1:05}-of-{total}.gguf") for i in range(int(total))]
    for part in parts:
        sniff(part)
    return parts or [path]


def read_gguf(path: Path) -> Gguf:
    first, *others = parts_of(path)
    head = _read_part(first)
    tensors = dict(head.tensors)
    for other in others:
        tensors |= _read_part(other).tensors
    found = 1 + len(others), len(tensors)
    declared = head.integer("split.count", 1) or 1, head.integer("split.tensors.count", found[1])
    if declared != found:
        raise InputError(
            f"{path} belongs to a model of {declared[0]} files and {declared[1]} tensors, "
            f"but {found[0]} and {found[1]} were found",
            "put all its parts in one folder, named NAME-00001-of-0000N.gguf and so on",
        )
    return Gguf(path, {key: head.decoded(value) for key, value in head.values.items()}, tensors)


def _read_part(path: Path) -> "_Parser":
    if sniff(path) != "gguf":
        raise InputError(f"{path} is not a GGUF file", FETCH_AGAIN)
    with open_binary(path) as file:
        (parser := _Parser(path, file)).parse()
    return parser


class _Parser:
    """`data` is the start of the file, and grows as the header turns out to be longer.

    Values are only stepped over, so that a bad file is refused before they take up memory.
    """

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file, self.size = path, file, path.stat().st_size
        self.data, self.position, self.items = bytearray(), 4, 0
        self.budget, self.paid = Budget(path, self.size, MOST_SHARES), 0
        self.values: dict[str, _Value] = {}
        self.tensors: dict[str, Blocks] = {}

    def parse(self) -> None:
        if (version := self.number("I")) not in (2, 3):
            what = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version}"
            message = f"{self.path} {what}; only little-endian GGUF 2 and 3 are supported"
            raise InputError(message, "convert the original checkpoint instead")
        tensors, keys = self.entries("tensors", MOST_TENSORS), self.entries("keys", MOST_KEYS)
        self.values = {self.name(): self.value() for _ in range(keys)}
        entries = [self.entry() for _ in range(tensors)]
        alignment = self.integer("general.alignment", 32)
        if alignment < 1 or alignment & alignment - 1:
            raise self.damaged(f"its alignment, {alignment}, is not a power of two")
        self.tensors = self.locate(entries, alignment)

    def entry(self) -> tuple[int, str, BlockType, Shape]:
        name, axes = self.name(), self.number("I")
        if not 1 <= axes <= MOST_AXES:
            raise self.damaged(f"{name} has {axes} dimensions")
        shape, number, offset = self.numbers("Q", axes)[::-1], self.number("I"), self.number("Q")
        if number not in TYPES:
            raise InputError(
                f"{self.path}: {name} has ggml type {number}, which is not supported",
                "use another quantization of this model, such as Q8_0 or Q4_K_M",
            )
        if shape[-1] % TYPES[number].values or 0 in shape:
            raise self.damaged(f"{name} is {list(shape)}, which {TYPES[number].name} cannot hold")
        return offset, name, TYPES[number], shape

    def locate(
        self, entries: list[tuple[int, str, BlockType, Shape]], alignment: int
    ) -> dict[str, Blocks]:
        start = end = self.position + -self.position % alignment
        tensors = {}
        for offset, name, kind, shape in sorted(entries):
            # Forks of ggml reuse type numbers with other block sizes. A gap gives them away.
            if start + offset != end + -end % alignment or name in tensors:
                raise self.damaged(f"{name} is listed twice, or is not at the expected offset")
            extent = Extent(self.path, start + offset, prod(shape) // kind.values * kind.nbytes)
            if (end := extent.offset + extent.length) > self.size:
                raise truncated(self.path, end, name)
            tensors[name] = Blocks(kind, shape, Stored(DType.U8, (extent.length,), (extent,)))
        return tensors

    def name(self) -> str:
        if (length := self.number("Q")) > LONGEST_NAME:
            raise past_limit(self.path, LONGEST_NAME, "bytes in a name", FETCH_AGAIN)
        return bytes.decode(self.numbers("s", length)[0], errors="replace")

    def value(self) -> _Value:
        items = None
        if (kind := self.number("I")) == ARRAY:
            kind, items = self.number("I"), self.count()
        start, count = self.position, 1 if items is None else items
        if kind == STRING:
            self.skip_strings(count)
        elif kind in SCALARS:
            self.position += count * struct.calcsize(SCALARS[kind])
        else:
            raise self.damaged(f"its metadata has a value of unknown type {kind}")
        self.reach(self.position)
        return _Value(kind, start, items)

    def skip_strings(self, count: int) -> None:
        position, unpack, data = self.position, LENGTH.unpack_from, self.data
        for _ in range(count):
            try:
                position += 8 + unpack(data, position)[0]
            except (struct.error, OverflowError):
                position += 8 + unpack(self.reach(position + 8), position)[0]
        self.position = position

    def decoded(self, value: _Value) -> Any:
        (kind, position, items), data, unpack = value, self.data, LENGTH.unpack_from
        count, result = 1 if items is None else items, []
        if kind == STRING:
            for _ in range(count):
                position = (start := position + 8) + unpack(data, position)[0]
                result.append(data[start:position].decode("utf-8", "replace"))
            return result[0] if items is None else result
        numbers = struct.unpack_from(f"<{count}{SCALARS[kind]}", data, position)
        if items is None:
            return shortest_float32(numbers[0]) if kind == FLOAT else numbers[0]
        return list(numbers)

    def integer(self, key: str, default: int) -> int:
        if not (value := self.values.get(key)):
            return default
        if value.items is not None or SCALARS.get(value.kind, "f") in "fd":
            raise self.damaged(f"its {key} is not an integer")
        return int(self.decoded(value))

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        form, start = struct.Struct(f"<{count}{code}"), self.position
        self.position += form.size
        return form.unpack_from(self.reach(self.position), start)

    def reach(self, end: int) -> bytearray:
        if (known := len(self.data)) < end <= self.size:
            self.budget.spend(BYTES, end - self.paid)
            self.paid = end
            self.data += self.file.read(max(end - known, min(known, LONGEST_READ), FIRST_READ))
        if end > len(self.data):
            message = f"{self.path} is truncated or damaged: it ends within its header"
            raise InputError(message, FETCH_AGAIN)
        return self.data

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def entries(self, what: str, most: int) -> int:
        if (count := self.number("Q")) > most:
            raise past_limit(self.path, most, what, FETCH_AGAIN)
        return count

    def count(self) -> int:
        self.items += (count := self.number("Q"))
        if self.items > MOST_ITEMS:
            raise past_limit(self.path, MOST_ITEMS, "items in its metadata arrays", FETCH_AGAIN)
        return count

    def damaged(self, how: str) -> InputError:
        return InputError(f"{self.path} is damaged: {how}", FETCH_AGAIN)


def shortest_float32(value: float) -> float:
    """1e-05, where float32 holds 9.99999975e-06."""
    bits = struct.pack("<f", value)
    decimals = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next((x for x in decimals if abs(x) < 3.4e38 and struct.pack("<f", x) == bits), value)
