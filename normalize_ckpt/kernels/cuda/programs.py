"""The GPU's kernels: Triton programs around the shared formulas.

Formulas load without a mask. Items past the end are clamped, and the few lanes past the end
read the slack that every device buffer has.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from normalize_ckpt.dtypes import FLOATS
from normalize_ckpt.kernels.device import SUMS_PART, Kernel, Sizes
from normalize_ckpt.kernels.formulas import FORMULAS, TRANSPOSED, floats
from normalize_ckpt.kernels.formulas.primitives import bind

Value: TypeAlias = tl.tensor  # Triton evaluates annotations, and knows only its own names
# A GPU rounds to bfloat16 in one instruction. Triton's interpreter would truncate instead.
ROUNDS_NATIVELY = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def at(pointer: Value, n: Value) -> Value:
    return pointer + n


@triton.jit
def _typed(pointer: Value, kind: tl.constexpr) -> Value:
    return pointer.to(tl.pointer_type(kind))


@triton.jit
def u8(pointer: Value, i: Value) -> Value:
    return tl.load(pointer + i).to(tl.int32)


@triton.jit
def i8(pointer: Value, i: Value) -> Value:
    return tl.load(_typed(pointer, tl.int8) + i).to(tl.int32)


@triton.jit
def u16(pointer: Value, i: Value) -> Value:
    return tl.load(_typed(pointer, tl.uint16) + i).to(tl.int32)


@triton.jit
def i32(pointer: Value, i: Value) -> Value:
    return tl.load(_typed(pointer, tl.int32) + i)


@triton.jit
def f32(pointer: Value, i: Value) -> Value:
    return tl.load(_typed(pointer, tl.float32) + i)


@triton.jit
def f64(pointer: Value, i: Value) -> Value:
    return tl.load(_typed(pointer, tl.float64) + i).to(tl.float32)


level_i8, level_f32 = i8, f32


@triton.jit
def real(x: Value) -> Value:
    return tl.cast(x, tl.float32)


@triton.jit
def as_float(x: Value) -> Value:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def as_bits(x: Value) -> Value:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_f16(bits: Value) -> Value:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def to_f16(x: Value) -> Value:
    return x.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def divide(a: Value, b: Value) -> Value:
    return tl.div_rn(a, b)


@triton.jit
def where(condition: Value, a: Value, b: Value) -> Value:
    return tl.where(condition, a, b)


@cache
def _bound(formula: Callable[..., Any]) -> Any:
    return bind(formula, globals(), triton.jit)


number, rounded, overflows_f16 = map(_bound, (floats.number, floats.rounded, floats.overflows_f16))


@triton.jit
def put(out: Value, overflow: Value, index: Value, x: Value, mask: Value, kind: Value) -> None:
    """A negative `kind` is the size of a type that is no float."""
    if kind == -1:
        tl.store(out + index, x.to(tl.uint8), mask)
    elif kind == -4:
        tl.store(_typed(out, tl.int32) + index, x, mask)
    elif kind == 0 and ROUNDS_NATIVELY:
        tl.store(_typed(out, tl.bfloat16) + index, x.to(tl.bfloat16), mask)
    elif kind == 2:
        tl.store(_typed(out, tl.int32) + index, rounded(x, kind), mask)
    else:
        tl.store(_typed(out, tl.int16) + index, rounded(x, kind).to(tl.int16), mask)
    if kind == 1:
        tl.store(overflow, 1, tl.max((overflows_f16(x) & mask).to(tl.int32)) > 0)


@triton.jit
def decode(
    parts: Value, out: Value, overflow: Value, total: Value, sizes: Value,
    value: tl.constexpr, kind: tl.constexpr, items: tl.constexpr, run: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0) * items + tl.arange(0, items)[:, None]
    lane = tl.arange(0, run)[None, :]
    x = value(parts, sizes, tl.minimum(item, (total - 1) // run), lane)
    index = item * run + lane
    put(out, overflow, index, x, index < total, kind)


@triton.jit
def decode_by_row(
    parts: Value, out: Value, overflow: Value, sizes: Value,
    value: tl.constexpr, kind: tl.constexpr, items: tl.constexpr, run: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0) * items + tl.arange(0, items)[:, None]
    lane, runs = tl.arange(0, run)[None, :], tl.cdiv(sizes[1], run)
    row, column = item // runs, item % runs * run + lane
    x = value(parts, sizes, (tl.minimum(row, sizes[0] - 1), item % runs), lane)
    put(out, overflow, row * sizes[1] + column, x, (row < sizes[0]) & (column < sizes[1]), kind)


@triton.jit
def decode_transposed(
    parts: Value, out: Value, overflow: Value, sizes: Value,
    value: tl.constexpr, kind: tl.constexpr, height: tl.constexpr, width: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * width + tl.arange(0, width)[:, None]
    row = tl.program_id(1) * height + tl.arange(0, height)[None, :]
    x = value(parts, sizes, tl.minimum(column, sizes[1] - 1), row)
    put(out, overflow, row * sizes[1] + column, x, (row < sizes[0]) & (column < sizes[1]), kind)


@triton.jit
def merge(
    parts: Value, out: Value, overflow: Value, rows: Value, columns: Value, scale: Value,
    rank: tl.constexpr, base: tl.constexpr, kind: tl.constexpr,
    height: tl.constexpr, width: tl.constexpr,
) -> None:  # fmt: skip
    across = tl.cdiv(columns, width)
    row = tl.program_id(0) // across * height + tl.arange(0, height)[:, None]
    column = tl.program_id(0) % across * width + tl.arange(0, width)[None, :]
    inside = tl.minimum(row, rows - 1)
    weight = number(parts[0], inside * columns + column, base)
    down, up = _typed(parts[1], tl.float32), _typed(parts[2], tl.float32)
    k = tl.arange(0, 16)
    product = tl.zeros((height, width), tl.float32)
    for start in range(0, rank, 16):
        left = tl.load(up + inside * rank + start + k[None, :], start + k[None, :] < rank, 0.0)
        line = start + k[:, None]
        right = tl.load(down + line * columns + column, line < rank, 0.0)
        product = tl.dot(left, right, product, input_precision="ieee")  # not TF32
    mask = (row < rows) & (column < columns)
    put(out, overflow, row * columns + column, weight + product * scale, mask, kind)


@triton.jit
def rescale(
    parts: Value, out: Value, overflow: Value, columns: Value,
    kind: tl.constexpr, steps: tl.constexpr, width: tl.constexpr,
) -> None:  # fmt: skip
    row, lane = tl.program_id(0), tl.arange(0, width)
    values = _typed(parts[0], tl.float32) + row * columns
    squares = tl.zeros((width,), tl.float64)
    for step in range(steps):
        column = step * width + lane
        wide = tl.load(values + column, column < columns, 0.0).to(tl.float64)
        squares += wide * wide
    factor = tl.div_rn(f32(parts[1], row), tl.sqrt(tl.sum(squares)).to(tl.float32))
    for step in range(steps):
        column = step * width + lane
        x = tl.load(values + column, column < columns, 0.0) * factor
        put(out, overflow, row * columns + column, x, column < columns, kind)


@triton.jit
def measure(
    parts: Value, out: Value, overflow: Value, rows: Value, columns: Value,
    base: tl.constexpr, height: tl.constexpr, width: tl.constexpr,
    items: tl.constexpr, run: tl.constexpr,
) -> None:  # fmt: skip
    across, item = columns // width, tl.program_id(0) * items + tl.arange(0, items)
    top, left = (item // across * height)[:, None], (item % across * width)[:, None]
    largest = tl.zeros((items, run), tl.int32)
    for row in range(height):
        for start in range(0, width, run):
            column = left + tl.minimum(start + tl.arange(0, run)[None, :], width - 1)
            x = number(parts[0], tl.minimum(top + row, rows - 1) * columns + column, base)
            largest = tl.maximum(largest, as_bits(x) & 0x7FFFFFFF)
    inside = item < tl.cdiv(rows, height) * across
    tl.store(_typed(out, tl.int32) + item, tl.max(largest, 1), inside)


@triton.jit
def encode(
    parts: Value, out: Value, overflow: Value, sizes: Value,
    value: tl.constexpr, sums: tl.constexpr, tallied: tl.constexpr,
    items: tl.constexpr, run: tl.constexpr,
) -> None:  # fmt: skip
    item = tl.program_id(0) * items + tl.arange(0, items)[:, None]
    lane, runs = tl.arange(0, run)[None, :], sizes[1] // run
    inside = item < sizes[0] * runs
    code, terms = value(parts, sizes, (tl.minimum(item // runs, sizes[0] - 1), item % runs), lane)
    put(out, overflow, item * run + lane, code, inside, -1)
    taken = inside & ((item // runs + item % runs) % tallied == 0)
    for i in tl.static_range(len(terms)):
        tl.atomic_add(_typed(parts[sums], tl.float32) + i, tl.sum(tl.where(taken, terms[i], 0.0)))


class Launch(NamedTuple):
    """A program, its grid, and the arguments that follow (parts, out, overflow)."""

    program: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warps: int


# Tile sizes, then warps: the best of a sweep on an H100.
TUNING = {"flat": (2048, 2), "transposed": (32, 64, 1), "merge": (64, 64, 4), "rescale": (4096, 8)}


def plan_launch(kernel: Kernel, sizes: Sizes) -> Launch:
    total, columns, rank, scale = sizes
    rows, constants = total // columns, kernel.codec.constants
    kind = FLOATS.index(kernel.dtype) if kernel.dtype in FLOATS else -kernel.dtype.size
    if kernel.step == "measure":
        (values, warps), height, width = TUNING["flat"], constants[1], min(constants[2], columns)
        run = min(values, triton.next_power_of_2(width))
        programs = triton.cdiv(triton.cdiv(rows, height) * (columns // width), values // run)
        shape = (rows, columns, constants[0], height, width, values // run, run)
        return Launch(measure, (programs,), shape, warps)
    if kernel.step == "merge":
        height, width, warps = TUNING["merge"]
        tiles = triton.cdiv(rows, height) * triton.cdiv(columns, width)
        arguments = (rows, columns, scale, rank, constants[0], kind, height, width)
        return Launch(merge, (tiles,), arguments, warps)
    if kernel.step == "rescale":
        width, warps = TUNING["rescale"]
        return Launch(rescale, (rows,), (columns, kind, triton.cdiv(columns, width), width), warps)
    formula = FORMULAS[kernel.codec.name]
    shared = ((rows, columns, *map(tl.constexpr, constants)), _bound(formula.value), kind)
    if formula.run == TRANSPOSED:
        height, width, warps = TUNING["transposed"]
        grid = (triton.cdiv(columns, width), triton.cdiv(rows, height))
        return Launch(decode_transposed, grid, (*shared, height, width), warps)
    values, warps = TUNING["flat"]
    tile = (values // formula.run, formula.run)
    if formula.by_row:
        grid = (triton.cdiv(rows * triton.cdiv(columns, formula.run), tile[0]), 1)
        if kernel.step == "encode":
            return Launch(encode, grid, (*shared[:2], SUMS_PART, formula.tallied, *tile), warps)
        return Launch(decode_by_row, grid, (*shared, *tile), warps)
    return Launch(decode, (triton.cdiv(total, values),), (total, *shared, *tile), warps)
