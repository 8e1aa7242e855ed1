"""Values that write LLVM vector code when Python computes with them.

Running a formula on these unrolls it into SIMD instructions for whatever processor is at hand.
Integers are 32 bits wide, as they are in Triton.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

INT, FLOAT = ir.IntType(32), ir.FloatType()
Operand = Any  # a Lanes or a Python number
FOLDED = {"mul": operator.mul, "udiv": operator.floordiv, "urem": operator.mod}


def _binary(on_ints: str, on_floats: str = "", swap: bool = False) -> Any:
    def method(self: "Lanes", other: Operand) -> "Lanes":
        a, b = self.align(other)[:: -1 if swap else 1]
        name = on_ints if isinstance(self.element, ir.IntType) else on_floats
        pattern = _pattern(name, self, other) or (name == "add" and _pattern(name, other, self))
        return Lanes(self.builder, getattr(self.builder, name)(a, b), pattern or None)

    return method


def _pattern(instruction: str, left: Operand, right: Operand) -> "Pattern | None":
    if not getattr(left, "pattern", None) or getattr(right, "width", None):
        return None
    base, offsets = left.pattern
    if instruction == "add":
        return right if isinstance(base, int) and not base else base + right, offsets
    if instruction in FOLDED and isinstance(base, int) and isinstance(right, int):
        return 0, [FOLDED[instruction](base + offset, right) for offset in offsets]
    if instruction == "udiv" and isinstance(right, int):  # unless the base's remainder carries
        step = base.multiple_of
        if step % right == 0 or (right % step == 0 and max(offsets) < step):
            return base // right, [offset // right for offset in offsets]
    return None


def _comparison(symbol: str) -> Any:
    def method(self: "Lanes", other: Operand) -> "Lanes":
        compare = self.builder.fcmp_unordered if self.element == FLOAT else self.builder.icmp_signed
        return self.new(compare(symbol, *self.align(other)))

    return method


class Lanes:
    """A scalar or a vector.

    An index vector may have a `pattern`: it equals one scalar plus known offsets, so that
    loading from it is one vector load and not a gather.
    """

    multiple_of = 1

    def __init__(self, builder: Any, value: Any, pattern: "Pattern | None" = None) -> None:
        self.builder, self.value, self.pattern = builder, value, pattern
        self.width: int = value.type.count if isinstance(value.type, ir.VectorType) else 0
        self.element = value.type.element if self.width else value.type

    def new(self, value: Any) -> "Lanes":
        return Lanes(self.builder, value)

    def typed(self, element: Any) -> Any:
        return ir.VectorType(element, self.width) if self.width else element

    def cast(self, instruction: str, element: Any) -> "Lanes":
        return self.new(getattr(self.builder, instruction)(self.value, self.typed(element)))

    def shuffle(self, picks: Sequence[int], other: "Lanes | None" = None) -> "Lanes":
        mask = ir.VectorType(INT, len(picks))(list(picks))
        return self.new(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def spread(self, width: int) -> "Lanes":
        if self.width == width:
            return self
        single = ir.VectorType(self.element, 1)(ir.Undefined)
        return self.new(self.builder.insert_element(single, self.value, INT(0))).shuffle(
            [0] * width
        )

    def align(self, other: Operand) -> tuple[Any, Any]:
        """Both as LLVM values of one type."""
        other = other if isinstance(other, Lanes) else self.new(self.element(other))
        width = max(self.width, other.width)
        return self.spread(width).value, other.spread(width).value

    def call(self, intrinsic: str, *others: "Lanes") -> "Lanes":
        name = f"llvm.{intrinsic}.{f'v{self.width}' if self.width else ''}"
        name += self.element.intrinsic_name
        values = [self.value, *(other.spread(self.width).value for other in others)]
        signature = ir.FunctionType(self.value.type, [value.type for value in values])
        module = self.builder.module
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.new(self.builder.call(function, values))

    def reduced(self, operation: str) -> "Lanes":
        """All the lanes as one scalar."""
        name = f"llvm.vector.reduce.{operation}.v{self.width}{self.element.intrinsic_name}"
        function = ir.Function(
            self.builder.module, ir.FunctionType(self.element, [self.value.type]), name
        )
        return self.new(self.builder.call(function, [self.value]))

    def ramp(self, width: int) -> "Lanes":
        """This scalar, and the next `width - 1` integers."""
        ramp: Lanes = iota(self.builder, width) + self
        return ramp

    def address(self, index: Operand, kind: Any) -> Any:
        """Where element `index` of the array at this pointer is."""
        index = index.value if isinstance(index, Lanes) else INT(index)
        return self.builder.gep(self.value, [index], source_etype=kind)

    def load(self, index: Operand, element: Any) -> "Lanes":
        if not isinstance(index, Lanes) or not index.width:
            return self.new(self.builder.load(self.address(index, element), typ=element, align=1))
        if index.pattern:
            base, offsets = index.pattern
            run = ir.VectorType(element, max(offsets) + 1)
            loaded = self.builder.load(self.address(base, element), typ=run, align=1)
            return self.new(loaded).shuffle(offsets)
        return index.map(lambda one: self.load(one, element))

    def prefetch(self, index: Operand, element: Any) -> None:
        """Any address will do: nothing is read from one that is not valid."""
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType(), INT, INT, INT])
        module, name = self.builder.module, "llvm.prefetch.p0"
        function = module.globals.get(name) or ir.Function(module, signature, name)
        self.builder.call(function, [self.address(index, element), INT(0), INT(2), INT(1)])

    def map(self, function: Callable[["Lanes"], "Lanes"]) -> "Lanes":
        """Lane by lane."""
        lanes = (self.builder.extract_element(self.value, INT(i)) for i in range(self.width))
        results = [function(self.new(lane)) for lane in lanes]
        vector = self.typed(results[0].element)(ir.Undefined)
        for i, result in enumerate(results):
            vector = self.builder.insert_element(vector, result.value, INT(i))
        return self.new(vector)

    def store(self, index: Operand, values: "Lanes") -> None:
        """Write `values` to consecutive elements."""
        self.builder.store(values.value, self.address(index, values.element), align=1)

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __truediv__, __rtruediv__ = _binary("", "fdiv"), _binary("", "fdiv", swap=True)
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rlshift__ = _binary("shl"), _binary("shl", swap=True)
    __rshift__, __rrshift__ = _binary("ashr"), _binary("ashr", swap=True)
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __hash__ = None  # type: ignore[assignment]


Pattern = tuple[Operand, list[int]]


def iota(builder: Any, width: int) -> Lanes:
    offsets = list(range(width))
    return Lanes(builder, ir.VectorType(INT, width)(offsets), (0, offsets))


def where(condition: Lanes, a: Operand, b: Operand) -> Lanes:
    a = a if isinstance(a, Lanes) else condition.new(INT(a))
    choices = a.spread(max(a.width, condition.width)).align(b)
    return condition.new(condition.builder.select(condition.value, *choices))


class Variable:
    """A value that a loop updates."""

    def __init__(self, initial: Lanes) -> None:
        self._builder = initial.builder
        with self._builder.goto_entry_block():
            self._slot = self._builder.alloca(initial.value.type)
        self.set(initial)

    def get(self) -> Lanes:
        return Lanes(self._builder, self._builder.load(self._slot))

    def set(self, value: Lanes) -> None:
        self._builder.store(value.value, self._slot)

    def update(self, change: Callable[[Lanes], Lanes]) -> None:
        self.set(change(self.get()))


@contextmanager
def each(stop: Lanes, step: int = 1) -> Iterator[Lanes]:
    """`for i in range(0, stop, step)`, where `stop` is at least 1."""
    builder, counter = stop.builder, Variable(stop.new(INT(0)))
    body, after = builder.append_basic_block(), builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    count = counter.get()
    index = count * step  # a product, so that LLVM sees which low bits are zero
    index.multiple_of = step
    yield index
    counter.set(count + 1)
    builder.cbranch(((count + 1) * step < stop).value, body, after)
    builder.position_at_end(after)
