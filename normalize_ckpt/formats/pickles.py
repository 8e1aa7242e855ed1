"""Reads a pickle into plain containers and inert records. Nothing is imported or called.

The standard unpickler will not do, even with stand-ins for classes: a few bytes make it allocate
gigabytes for its memo, or hash a nested tuple for hours.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from normalize_ckpt.formats.budget import LONGEST_NAME, Budget, Limit
from normalize_ckpt.formats.refusals import cut_short, damaged, past_limit

BYTES = Limit(8_000_000, "bytes in its pickle")
STEPS = Limit(250_000, "steps in its pickle")  # a tensor takes about 30
MOST_NAMES = 4096
LARGEST_KEY = 255
STEPS_BETWEEN_CHECKS = 1000


@dataclass(eq=False, repr=False, slots=True)
class Record:
    """Stands for a class or function, or for what calling it with `args` would have made.

    `state` is what the object would have been given, and `entries` its items if it is a mapping.
    """

    name: str
    args: tuple[Any, ...] = ()
    state: Any = None
    entries: dict[Any, Any] | None = None


def unpickle(file: BinaryIO, budget: Budget, outside: list[Record] | None = None) -> Any:
    """The pickle that starts at the file's position. Sets come back as lists.

    `outside` collects its persistent ids.
    """
    machine, path = _Machine(file, budget, [] if outside is None else outside), budget.path
    try:
        return machine.run()
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        if not file.read(1):
            raise cut_short(path, "its pickle has no end") from error
        raise damaged(path, f"its pickle is invalid at byte {file.tell() - 1:,}") from error


class _Stop(Exception):  # noqa: N818 (not an error)
    pass


class _Machine:
    """No step takes longer than its own bytes, and those of the values that it uses up."""

    def __init__(self, file: BinaryIO, budget: Budget, outside: list[Record]) -> None:
        self.file, self.read, self.path, self.outside = file, file.read, budget.path, outside
        self.budget, self.paid = budget, file.tell()
        self.names: dict[str, str] = {}
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: list[Any] = []

    def run(self) -> Any:
        read, step = self.read, 0
        try:
            while True:
                for step in range(STEPS_BETWEEN_CHECKS):  # noqa: B007 (the last ones are paid for)
                    OPCODES[read(1)](self)
                self.budget.spend(STEPS, STEPS_BETWEEN_CHECKS)
                self.require_room(0)
        except _Stop:
            self.budget.spend(STEPS, step)
            self.require_room(0)
            return self.stack.pop()

    def require_room(self, length: int) -> None:
        end = self.file.tell() + length
        self.budget.spend(BYTES, end - self.paid)
        self.paid = end

    def line(self) -> str:
        return self.file.readline(LONGEST_NAME).removesuffix(b"\n").decode()

    def marked(self) -> list[Any]:
        mark = self.marks.pop()
        values = self.stack[mark:]
        del self.stack[mark:]
        return values

    def stop(self) -> None:
        raise _Stop

    def remember(self, index: int) -> None:
        if index == len(self.memo):
            self.memo.append(self.stack[-1])
        elif index < len(self.memo):
            self.memo[index] = self.stack[-1]
        elif index == 1:  # Python 2 counts from there
            self.memo += None, self.stack[-1]
        else:
            raise past_limit(self.path, len(self.memo), "as the next index of its pickle's memo")

    def refer(self, module: str, name: str) -> None:
        if len(module) + len(name) > LONGEST_NAME:
            raise past_limit(self.path, LONGEST_NAME, "characters in a name")
        full = module + "." + name  # shared, since three steps can make 4 kB of it
        self.stack.append(Record(self.names.setdefault(full, full)))
        if len(self.names) > MOST_NAMES:
            raise past_limit(self.path, MOST_NAMES, "classes and functions in its pickle")

    def refer_outside(self) -> None:
        self.outside.append(Record("a persistent id", (self.stack.pop(),)))
        self.stack.append(self.outside[-1])

    def call(self) -> None:
        args, name = self.stack.pop(), self.stack[-1].name
        if type(args) is not tuple:
            raise TypeError
        self.stack[-1] = CONTAINERS[name](*args[:1]) if name in CONTAINERS else Record(name, args)

    def call_with_keywords(self) -> None:
        self.stack.pop()
        self.call()

    def call_marked(self) -> None:
        callee, *args = self.marked()
        self.stack += callee, tuple(args)
        self.call()

    def build(self) -> None:
        state = self.stack.pop()
        if type(self.stack[-1]) is Record:  # a state dict's own attributes are only versions
            self.stack[-1].state = state

    def extend(self, values: list[Any]) -> None:
        if type(target := self.stack[-1]) is Record:
            self.update([part for value in values for part in (None, value)])
        else:
            target.extend(values)

    def update(self, values: list[Any]) -> None:
        if type(target := self.stack[-1]) is Record:
            target.entries = target.entries or {}
            target = target.entries
        for key, value in zip(values[::2], values[1::2], strict=True):
            target[_hashable(key)] = value

    def popped(self, count: int) -> list[Any]:
        values = self.stack[-count:]
        del self.stack[-count:]
        return values


def _hashable(key: Any) -> Any:
    """Keys whose hashes could be slow, or made to collide, go by their identity."""
    if type(key) is Record or (type(key) is str and len(key) <= LONGEST_NAME):
        return key
    return key if type(key) is int and 0 <= key <= LARGEST_KEY else Record("a key", (key,))


def _ordered(pairs: list[Any] | None = None) -> dict[Any, Any]:
    """Python 2 gives the items as a list. It is used up, so that it cannot be copied again."""
    result = {_hashable(key): value for key, value in pairs or ()}
    if pairs:
        pairs.clear()
    return result


Step = Callable[[_Machine], object]


def _number(layout: str) -> Step:
    unpack, size = struct.Struct(layout).unpack, struct.calcsize(layout)
    return lambda m: m.stack.append(unpack(m.read(size))[0])


def _sized(width: int, decode: Callable[[bytes], Any]) -> Step:
    def step(m: _Machine) -> None:
        if (length := int.from_bytes(m.read(width), "little")) > 255:
            m.require_room(length)
        m.stack.append(decode(m.read(length)))

    return step


def _text(data: bytes) -> str:
    return data.decode("utf-8", "replace")


def _integer(data: bytes) -> int | Record:
    small = len(data) <= 32
    return int.from_bytes(data, "little", signed=True) if small else Record("a huge number")


def _as_given(members: Any = ()) -> Any:
    return members


CONTAINERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _ordered,
    "collections.defaultdict": lambda *_: {},
    "torch.Size": _as_given,
    "builtins.set": _as_given,
    "__builtin__.set": _as_given,
}
# Protocols 2 to 5, under the names that pickletools gives them.
OPCODES: dict[bytes, Step] = {
    b"\x80": lambda m: m.read(1),  # PROTO
    b"\x95": lambda m: m.read(8),  # FRAME
    b".": _Machine.stop,
    b"(": lambda m: m.marks.append(len(m.stack)),  # MARK
    b"0": lambda m: m.stack.pop(),  # POP
    b"1": _Machine.marked,  # POP_MARK
    b"N": lambda m: m.stack.append(None),
    b"\x88": lambda m: m.stack.append(True),
    b"\x89": lambda m: m.stack.append(False),
    b"K": lambda m: m.stack.append(m.read(1)[0]),  # BININT1
    b"M": _number("<H"),  # BININT2
    b"J": _number("<i"),  # BININT
    b"G": _number(">d"),  # BINFLOAT
    b"I": lambda m: m.stack.append(int(m.line())),  # INT
    b"\x8a": _sized(1, _integer),  # LONG1
    b"\x8b": _sized(4, _integer),  # LONG4
    b"U": _sized(1, _text),  # SHORT_BINSTRING
    b"T": _sized(4, _text),  # BINSTRING
    b"\x8c": _sized(1, _text),  # SHORT_BINUNICODE
    b"X": _sized(4, _text),  # BINUNICODE
    b"\x8d": _sized(8, _text),  # BINUNICODE8
    b"C": _sized(1, bytes),  # SHORT_BINBYTES
    b"B": _sized(4, bytes),  # BINBYTES
    b"\x8e": _sized(8, bytes),  # BINBYTES8
    b"\x96": _sized(8, bytes),  # BYTEARRAY8
    b")": lambda m: m.stack.append(()),
    b"\x85": lambda m: m.stack.append((m.stack.pop(),)),  # TUPLE1
    b"\x86": lambda m: m.stack.append((m.stack.pop(-2), m.stack.pop())),  # TUPLE2
    b"\x87": lambda m: m.stack.append(tuple(m.popped(3))),  # TUPLE3
    b"t": lambda m: m.stack.append(tuple(m.marked())),  # TUPLE
    b"]": lambda m: m.stack.append([]),
    b"a": lambda m: m.extend(m.popped(1)),  # APPEND
    b"e": lambda m: m.extend(m.marked()),  # APPENDS
    b"\x8f": lambda m: m.stack.append([]),  # EMPTY_SET
    b"\x90": lambda m: m.extend(m.marked()),  # ADDITEMS
    b"\x91": lambda m: m.stack.append(m.marked()),  # FROZENSET
    b"}": lambda m: m.stack.append({}),
    b"s": lambda m: m.update(m.popped(2)),  # SETITEM
    b"u": lambda m: m.update(m.marked()),  # SETITEMS
    b"\x94": lambda m: m.memo.append(m.stack[-1]),  # MEMOIZE
    b"q": lambda m: m.remember(m.read(1)[0]),  # BINPUT
    b"r": lambda m: m.remember(int.from_bytes(m.read(4), "little")),  # LONG_BINPUT
    b"h": lambda m: m.stack.append(m.memo[m.read(1)[0]]),  # BINGET
    b"j": lambda m: m.stack.append(m.memo[int.from_bytes(m.read(4), "little")]),  # LONG_BINGET
    b"c": lambda m: m.refer(m.line(), m.line()),  # GLOBAL
    b"\x93": lambda m: m.refer(m.stack.pop(-2), m.stack.pop()),  # STACK_GLOBAL
    b"Q": _Machine.refer_outside,  # BINPERSID
    b"R": _Machine.call,  # REDUCE
    b"\x81": _Machine.call,  # NEWOBJ
    b"\x92": _Machine.call_with_keywords,  # NEWOBJ_EX
    b"o": _Machine.call_marked,  # OBJ
    b"b": _Machine.build,
}
