"""The CPU's kernels: loops around the shared formulas.

Loads and stores are whole vectors. At the end of a band they reach into the slack that every
buffer has.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir

from normalize_ckpt.dtypes import FLOATS, DType
from normalize_ckpt.kernels.cpu.lanes import FLOAT, INT, Lanes, Variable, each, iota, where
from normalize_ckpt.kernels.cpu.operations import as_bits, primitives
from normalize_ckpt.kernels.cpu.tile import ENTRY, MOST_PARTS, PANEL, SQUARE, STRIP, WIDEST
from normalize_ckpt.kernels.device import SUMS, SUMS_PART, Kernel
from normalize_ckpt.kernels.formulas import FORMULAS, TRANSPOSED, floats
from normalize_ckpt.kernels.formulas.primitives import bind

LONG = ir.IntType(64)
WIDE = 64  # columns that a transpose writes before it goes down: whole cache lines of any type


class Program:
    """Writes `int kernel(parts, out, total, columns, rank, scale)`; 1 is a float16 overflow."""

    def __init__(self, kernel: Kernel, f16_instructions: bool, wide: bool) -> None:
        self.panels = WIDEST if wide else 1
        self.kernel, self.primitives = kernel, primitives(f16_instructions)
        self.module, pointer = ir.Module(), ir.PointerType()
        signature = ir.FunctionType(INT, [pointer, pointer, INT, INT, INT, FLOAT])
        function = ir.Function(self.module, signature, ENTRY)
        function.args[1].add_attribute("noalias")
        self.builder = builder = ir.IRBuilder(function.append_basic_block())
        arguments = (Lanes(builder, argument) for argument in function.args)
        parts, self.out, self.total, self.columns, self.rank, self.scale = arguments
        self.parts = [parts.load(i, pointer) for i in range(MOST_PARTS)]
        self.rows: Lanes = self.total // self.columns
        self.overflow = Variable(parts.new(INT(0)))
        result = getattr(self, kernel.step)() or (self.overflow.get() != 0).cast("zext", INT)
        builder.ret(result.value)

    def bound(self, formula: Callable[..., Any]) -> Any:
        return bind(formula, self.primitives, lambda function: function)

    def put(self, index: Lanes, x: Lanes, room: Lanes, spill: bool = False) -> None:
        """Round `x` and store its first `room` lanes at `index`; with `spill`, the rest too."""
        dtype, inside = self.kernel.dtype, iota(self.builder, x.width) < room
        bits = self.bound(floats.rounded)(x, FLOATS.index(dtype)) if dtype in FLOATS else x
        bits = bits.cast("trunc", ir.IntType(8 * dtype.size)) if dtype.size < 4 else bits
        if dtype is DType.F16:
            flags = (self.bound(floats.overflows_f16)(x) & inside).value
            mask = (x.new(self.builder.bitcast(flags, ir.IntType(x.width))) != 0).cast("zext", INT)
            self.overflow.update(lambda seen: seen | mask)
        if spill:
            self.out.store(index, bits)
            return
        with self.builder.if_else((room >= x.width).value, likely=True) as (full, short):
            with full:
                self.out.store(index, bits)
            with short:
                before = self.out.load(index.ramp(x.width), bits.element)
                self.out.store(index, where(inside, bits, before))

    def decode(self) -> None:
        formula = FORMULAS[self.kernel.codec.name]
        sizes = (self.rows, self.columns, *self.kernel.codec.constants)
        value = partial(self.bound(formula.value), self.parts, sizes)
        if formula.run == TRANSPOSED:
            self.decode_transposed(value)
        elif formula.by_row:
            self.decode_by_row(value, formula.run)
        else:
            self.decode_flat(value, formula.run, max(1, formula.block // formula.run))

    def decode_flat(self, value: Callable[..., Lanes], run: int, runs: int) -> None:
        with each((self.total + run - 1) // run, runs) as first:
            for item in (first + i for i in range(runs)):
                x = value(item, iota(self.builder, run))
                self.put(item * run, x, self.total - item * run, spill=True)

    def decode_by_row(self, value: Callable[..., Lanes], run: int) -> None:
        """What a row's last run spills, the next row overwrites."""
        with each(self.rows) as row, each((self.columns + run - 1) // run) as item:
            x = value((row, item), iota(self.builder, run))
            self.put(row * self.columns + item * run, x, self.columns - item * run, spill=True)

    def decode_transposed(self, value: Callable[..., Lanes]) -> None:
        """Whole tiles have a branch of their own, where their columns share words and scales."""
        with each(self.rows, SQUARE) as top, each(self.columns, SQUARE) as left:
            inside = (top + SQUARE - 1 < self.rows) & (left + SQUARE - 1 < self.columns)
            with self.builder.if_else(inside.value, likely=True) as (whole, edge):
                with whole:
                    tile = [value(left + i, top.ramp(SQUARE)) for i in range(SQUARE)]
                    for i, row in enumerate(_transpose(tile)):
                        self.put((top + i) * self.columns + left, row, self.columns, spill=True)
                with edge:
                    self.decode_edge(value, top, left)

    def decode_edge(self, value: Callable[..., Lanes], top: Lanes, left: Lanes) -> None:
        """Value by value, which is quick to compile."""
        most = top.new(INT(SQUARE))
        height = (self.rows - top).call("smin", most)
        width = (self.columns - left).call("smin", most)
        with each(height) as i, each(width) as j:
            x = value(left + j, (top + i).ramp(1))
            self.put((top + i) * self.columns + left + j, x, self.columns, spill=True)

    def merge(self) -> None:
        """At a high rank `down` outgrows the cache, so each part of it serves several strips."""
        width = PANEL * self.panels
        height = (self.rank.call("smin", self.rank.new(INT(256))) + 15) // 16 * STRIP
        with self.builder.goto_entry_block():
            tile = self.rows.new(self.builder.alloca(FLOAT, STRIP * width))
            tile.value.type, tile.value.align = ir.PointerType(), 64  # opaque, as all the others
        with each((self.rows + height - 1) // height) as block, each(self.columns, width) as left:
            rows = (self.rows - block * height).call("smin", height)
            with each(rows, STRIP) as strip:
                top = block * height + strip
                self.multiply(tile, top, left)
                self.add(tile, top, left)

    def multiply(self, tile: Lanes, top: Lanes, left: Lanes) -> None:
        """Each sum runs in rank order wherever the band's edges lie, which no BLAS promises."""
        down, up = self.parts[1:3]
        starts = ((left + i * PANEL) * self.rank for i in range(self.panels))
        panels = [down.new(down.address(start, FLOAT)) for start in starts]
        rows = [(top + i).call("smin", self.rows - 1) for i in range(STRIP)]
        lines = [up.new(up.address(row * self.rank, FLOAT)) for row in rows]
        zero = up.new(FLOAT(0)).spread(PANEL)
        sums = [Variable(zero) for _ in range(STRIP * self.panels)]
        with each(self.rank) as k:
            rights = [panel.load((k * PANEL).ramp(PANEL), FLOAT) for panel in panels]
            pairs = ((line.load(k, FLOAT), right) for line in lines for right in rights)
            for (factor, right), total in zip(pairs, sums, strict=True):
                total.set(right.call("fmuladd", factor, total.get()))
        for i, total in enumerate(sums):
            tile.store(tile.new(INT(i * PANEL)), total.get())

    def add(self, tile: Lanes, top: Lanes, left: Lanes) -> None:
        """A loop over rows, which is much quicker to compile than the whole tile would be."""
        number, kind = self.bound(floats.number), self.kernel.codec.constants[0]
        width = PANEL * self.panels
        with each((self.rows - top).call("smin", top.new(INT(STRIP)))) as row:
            index = (top + row) * self.columns + left
            weight = number(self.parts[0], index.ramp(width), kind)
            product = tile.load((row * width).ramp(width), FLOAT)
            self.put(index, weight + product * self.scale, self.columns - left)

    def rescale(self) -> None:
        """The squares are summed in float64, where their order no longer shows in the result."""
        values, lengths = self.parts[:2]
        with each(self.rows) as row:
            start = row * self.columns
            squares = Variable(row.new(ir.DoubleType()(0)).spread(PANEL))
            with each(self.columns, PANEL) as left:
                x = values.load((start + left).ramp(PANEL), FLOAT)
                x = where(left.ramp(PANEL) < self.columns, x, 0.0).cast("fpext", ir.DoubleType())
                squares.update(lambda total: total + x * x)
            sums = (self.builder.extract_element(squares.get().value, INT(i)) for i in range(PANEL))
            norm = row.new(reduce(self.builder.fadd, list(sums))).call("sqrt")
            factor = lengths.load(row, FLOAT) / norm.cast("fptrunc", FLOAT)
            with each(self.columns, PANEL) as left:
                x = values.load((start + left).ramp(PANEL), FLOAT)
                self.put(start + left, x * factor, self.columns - left)

    def measure(self) -> None:
        """Magnitudes order as their bits do, so they are compared as integers of their width."""
        kind, height, width = self.kernel.codec.constants
        bits = 8 * FLOATS[kind].size
        element, one = ir.IntType(bits), self.rows.new(INT(1))
        wide = (one * width).call("smin", self.columns) if width > 128 else one * width
        across = self.columns // wide
        with each((self.rows + height - 1) // height) as down, each(across) as block:
            largest = Variable(one.new(element(0)).spread(PANEL))
            rows = (self.rows - down * height).call("smin", one * height) if height > 1 else one
            with each(rows) as row, each(wide, PANEL) as left:
                start = (down * height + row) * self.columns + block * wide + left
                if height > 1:  # the processor does not foresee a walk down a block's short rows
                    self.parts[0].prefetch(start + 8 * self.columns, element)
                x = self.parts[0].load(start.ramp(PANEL), element) & (1 << bits - 1) - 1
                largest.update(lambda seen: seen.call("umax", x))
            found = largest.get().reduced("umax")
            if bits == 16:
                found = found.cast("zext", INT)
                found = as_bits(self.primitives["from_f16"](found)) if kind else found << 16
            self.out.store(down * across + block, found)

    def encode(self) -> None:
        """Each run's terms are folded in half, so that their sums take fewer registers."""
        formula = FORMULAS[self.kernel.codec.name]
        sizes, run = (self.rows, self.columns, *self.kernel.codec.constants), formula.run
        low, high = range(run // 2), range(run // 2, run)
        sums = [Variable(self.rows.new(FLOAT(0)).spread(len(low))) for _ in range(SUMS)]
        with each(self.rows) as row, each(self.columns // run) as item:
            # No row is longer than this. Told so, LLVM divides by a row's scale only once.
            lane, item = iota(self.builder, run), item & (1 << 26) - 1
            code, terms = self.bound(formula.value)(self.parts, sizes, (row, item), lane)
            self.put(row * self.columns + item * run, code, self.columns, spill=True)
            with self.builder.if_then(((row + item) % formula.tallied == 0).value, likely=False):
                for total, term in zip(sums, terms, strict=False):
                    total.set(total.get() + (term.shuffle(low) + term.shuffle(high)))
        for i, total in enumerate(sums[: len(terms)]):
            lanes = (self.builder.extract_element(total.get().value, INT(j)) for j in low)
            self.parts[SUMS_PART].store(i, self.rows.new(reduce(self.builder.fadd, list(lanes))))

    def transpose(self) -> None:
        """The parts are the values, and the bytes from one row to the next in them and in `out`.

        A row of `out` is a column of the values, which are `step` elements apart. The last tile on
        either side overlaps the one before it.
        """
        (step,), size = self.kernel.codec.constants, self.kernel.dtype.size
        element, byte = ir.IntType(8 * size), ir.IntType(8)
        pitch, stride = (part.cast("ptrtoint", LONG) for part in self.parts[1:3])
        lanes = iota(self.builder, SQUARE) * step

        def row(array: Lanes, index: Lanes, apart: Lanes) -> Lanes:
            return array.new(array.address(index.cast("zext", LONG) * apart, byte))

        with (
            each(self.columns, WIDE) as block,
            each(self.rows, SQUARE) as down,
            each((self.columns - block).call("smin", block.new(INT(WIDE))), SQUARE) as across,
        ):
            top = down.call("smin", self.rows - SQUARE)
            left = (block + across).call("smin", self.columns - SQUARE)
            lines = [row(self.parts[0], left + i, pitch) for i in range(SQUARE)]
            for i in range(SQUARE):  # the processor does not foresee rows so short and far apart
                row(self.parts[0], left + WIDE + i, pitch).prefetch(top * step, element)
            tile = [line.load(lanes + top * step, element) for line in lines]
            for i, values in enumerate(_transpose(tile)):
                row(self.out, top + i, stride).store(left, values)

    def read_rows(self) -> Lanes:
        """The parts are libc's pread, an offset and a stride. `rank` is the file's descriptor."""
        address, offset, stride = (part.cast("ptrtoint", LONG) for part in self.parts[:3])
        signature = ir.FunctionType(LONG, [INT, ir.PointerType(), LONG, LONG])
        pread = self.builder.inttoptr(address.value, signature.as_pointer())
        length = self.columns.cast("zext", LONG)
        with each(self.rows) as row:
            into = self.out.address(row * self.columns, ir.IntType(8))
            place = offset + row.cast("zext", LONG) * stride
            got = self.builder.call(pread, [self.rank.value, into, length.value, place.value])
            with self.builder.if_then((length != row.new(got)).value, likely=False):
                self.builder.ret(row.value)
        return self.rows


def _transpose(rows: list[Lanes]) -> list[Lanes]:
    """Interleaving the first half with the second, log2(n) times, transposes a square."""
    n = len(rows)
    halves = [[start + i // 2 + i % 2 * n for i in range(n)] for start in (0, n // 2)]
    for _ in range(n.bit_length() - 1):
        rows = [rows[i].shuffle(half, rows[i + n // 2]) for i in range(n // 2) for half in halves]
    return rows
