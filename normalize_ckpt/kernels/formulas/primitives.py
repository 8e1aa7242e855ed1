"""The operations that formulas are written in. Each back end supplies its own of each.

A formula is a plain function that is never called as it stands: `bind` makes a copy of it for a
back end. Besides these it may use integer operators, `+ - *` on floats, and `if` on constants.
Operands of `//` and `%` must not be negative, and a float literal must go through `real`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

# A number or a pointer, or a vector (CPU) or a tile (GPU) of them.
Value = Any


@dataclass(frozen=True)
class Primitive:
    """Declares an operation. A back end defines it under the name that it has here."""

    meaning: str


at: Any = Primitive("(pointer, n): the pointer n bytes on")
u8: Any = Primitive("(pointer, i): element i of an array of uint8")
i8: Any = Primitive("(pointer, i): the same for int8")
u16: Any = Primitive("(pointer, i): the same for uint16")
i32: Any = Primitive("(pointer, i): the same for int32")
f32: Any = Primitive("(pointer, i): the same for float32")
f64: Any = Primitive("(pointer, i): element i of an array of float64, rounded to float32")
level_i8: Any = Primitive("(pointer, i): as i8, for a table of 16 and a run of 16 indices")
level_f32: Any = Primitive("(pointer, i): the same for float32")
real: Any = Primitive("(integer): its value as a float32")
as_float: Any = Primitive("(integer): the float32 with these low 32 bits")
as_bits: Any = Primitive("(float32): its bits as an int32")
from_f16: Any = Primitive("(integer): the value of the float16 with these bits")
to_f16: Any = Primitive("(float32): the bits of the nearest float16")
divide: Any = Primitive("(a, b): a / b in float32, correctly rounded")
where: Any = Primitive("(condition, a, b): a where the condition holds, else b")


def bind(formula: Callable[..., Any], backend: Mapping[str, Any], jit: Callable[[Any], Any]) -> Any:
    """`jit` a copy of `formula` in which the primitives, and the helpers, are `backend`'s."""
    assert isinstance(formula, FunctionType)
    own = formula.__globals__
    names = {**own, **backend}
    for name in formula.__code__.co_names:
        if isinstance(own.get(name), FunctionType):
            names[name] = bind(own[name], backend, jit)
    return jit(FunctionType(formula.__code__, names, formula.__name__))
