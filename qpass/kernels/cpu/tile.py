"""The tile template: a few rows of activations times a strip of tiled codes, with the running sums in registers."""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from qpass.kernels.cpu.arrange import SUM_BYTES, sums_after
from qpass.kernels.cpu.unpack import LINE, PREFETCH_BYTES, Group, Reader, for_groups
from qpass.kernels.cpu.vectors import (
    F32,
    I64,
    add,
    advance,
    broadcast,
    call,
    convert,
    load,
    pin,
    prefetch,
    shuffle,
    size_of,
    store,
)
from qpass.numerics.packing import PANEL, STEP

HEIGHT = 6
STRIP = 64


class Strip(NamedTuple):
    """The arguments of the generated code. The first four are addresses."""

    activations: ir.Value  # As `arrange` leaves them.
    codes: ir.Value  # [panels, lines, LINE]
    words: ir.Value  # [panels, groups, PANEL]
    totals: ir.Value  # [height, STRIP] of float32: the result
    height: ir.Value
    panels: ir.Value
    length: ir.Value
    groups: ir.Value
    group_size: ir.Value


def emit_strip(builder: ir.IRBuilder, reader: Reader, strip: Strip) -> None:
    """One unrolled tile for each height, as wide as the registers allow, swept across the strip."""
    strip = Strip._make([*(builder.inttoptr(address, cgutils.voidptr_t) for address in strip[:4]), *strip[4:]])
    for height in range(1, HEIGHT + 1):
        vectors = _vectors_that_fit(reader, height)
        with builder.if_then(builder.icmp_signed("==", strip.height, I64(height))):
            end, width = builder.mul(strip.panels, I64(PANEL)), I64(vectors * reader.dot.outputs)
            with cgutils.for_range_slice(builder, I64(0), end, width) as (column, _):
                _Tile(builder, reader, strip, column, height, vectors).emit()


def _vectors_that_fit(reader: Reader, height: int) -> int:
    dot, spare = reader.dot, 2  # For the broadcast activations and a product.
    if height == 1 and not reader.word_bytes and 8 * dot.outputs == 2 * PANEL:
        return 8  # One row keeps no weights in registers, and memory is faster when read at two panels than at one.
    fitting = [n for n in (2, 4) if (height + 1) * n + spare <= dot.registers and n * dot.outputs <= STRIP]
    return max(fitting, default=1)


class _Tile:
    """`height` rows by `vectors` of outputs, from `column` on. Sums are kept by cell: a row and a vector."""

    def __init__(
        self, builder: ir.IRBuilder, reader: Reader, strip: Strip, column: ir.Value, height: int, vectors: int
    ) -> None:
        self.builder, self.reader, self.dot, self.strip, self.height = builder, reader, reader.dot, strip, height
        self.column, self.vectors = column, vectors
        self.runs = builder.udiv(strip.length, I64(reader.run))
        self.codes = self._starts(strip.codes, builder.mul(self.runs, I64(reader.lines)), STEP)
        self.words = self._starts(strip.words, strip.groups, reader.word_bytes)
        self.input_sums = sums_after(builder, reader, strip.activations, builder.mul(strip.length, I64(height)))

        cells = [(row, vector) for row in range(height) for vector in range(vectors)]
        self.sums = {cell: cgutils.alloca_once(builder, self.dot.sums) for cell in cells}
        first = advance(builder, strip.totals, column, size_of(F32))
        self.totals = {
            (row, vector): advance(builder, first, row * STRIP + vector * self.dot.outputs, size_of(F32))
            for row, vector in cells
        }

    def emit(self) -> None:
        builder, dot = self.builder, self.dot
        if self.reader.rescales:
            for total in self.totals.values():
                store(builder, dot.totals(None), total)
        else:
            self._clear_sums()

        if self.reader.word_bytes:
            self._emit_groups()
        else:
            with cgutils.for_range(builder, self.runs) as loop:
                self._emit_run(loop.index, None)

        for cell, target in self.totals.items():
            if self.reader.rescales:
                total = load(builder, target, dot.totals.element, dot.outputs)
            else:
                total = _add_parts(builder, builder.load(self.sums[cell]), dot.outputs)
            if dot.weight_bias:
                # This wraps as the instruction's own sum did, which leaves the exact result.
                total = builder.add(total, self._input_sum(I64(0), cell[0]))
            store(builder, convert(builder, total, F32), target)

    def _emit_groups(self) -> None:
        builder, reader = self.builder, self.reader
        with for_groups(builder, self.strip.length, self.strip.group_size) as (group, first, end):
            words = [advance(builder, start, group, PANEL * reader.word_bytes) for start in self.words]
            self._prefetch(words, group, self.strip.groups, PANEL * reader.word_bytes)
            groups = None if reader.rescales else [reader.group(builder, word) for word in words]
            with cgutils.for_range_slice(builder, first, end, I64(1)) as (run, _):
                if reader.rescales:
                    self._clear_sums()
                self._emit_run(run, groups)
                if reader.rescales:
                    self._rescale(run, words)

    def _emit_run(self, run: ir.Value, groups: list[Group] | None) -> None:
        builder, reader, dot = self.builder, self.reader, self.dot
        item = size_of(dot.element)
        codes = [advance(builder, start, run, reader.lines * LINE) for start in self.codes]
        rows = advance(builder, self.strip.activations, run, self.height * reader.run * item)
        if self.vectors * dot.outputs < PANEL:
            self._prefetch_next_panel(run)
        else:
            self._prefetch(codes, run, self.runs, reader.lines * LINE)
        for first in range(0, reader.run, dot.depth):
            weights = [reader.weights(builder, at, first, groups[i] if groups else None) for i, at in enumerate(codes)]
            for row in range(self.height):
                source = advance(builder, rows, row * reader.run + first, item)
                activations = broadcast(builder, source, dot.operand, dot.outputs)
                for vector, weight in enumerate(weights):
                    sums = self.sums[row, vector]
                    result = dot.accumulate(builder, builder.load(sums), weight, activations)
                    builder.store(pin(builder, result, dot.pinned) if dot.pinned else result, sums)

    def _rescale(self, run: ir.Value, words: list[ir.Value]) -> None:
        """Add a run's sums of bare codes to the totals, which stay in memory to leave the registers to the sums."""
        builder, dot = self.builder, self.dot
        assert dot.rescale is not None
        for vector, word in enumerate(words):
            step, origin = self.reader.group(builder, word)
            for row in range(self.height):
                target = self.totals[row, vector]
                total = load(builder, target, dot.totals.element, dot.outputs)
                total = dot.rescale(builder, total, step, builder.load(self.sums[row, vector]))
                store(builder, dot.rescale(builder, total, origin, self._input_sum(run, row)), target)

    def _clear_sums(self) -> None:
        for sums in self.sums.values():
            self.builder.store(self.dot.sums(None), sums)

    def _input_sum(self, run: ir.Value, row: int) -> ir.Value:
        first = advance(self.builder, self.input_sums, run, self.height * SUM_BYTES)
        return broadcast(self.builder, advance(self.builder, first, row, SUM_BYTES), self.dot.totals, self.dot.outputs)

    def _starts(self, tiled: ir.Value, steps: ir.Value, size: int) -> list[ir.Value]:
        """Where each vector begins in `[panels, steps, PANEL x size]`. Past the last panel, that is read again."""
        builder, starts = self.builder, []
        for further in range(0, self.vectors * self.dot.outputs, self.dot.outputs):
            panel = builder.add(builder.udiv(self.column, I64(PANEL)), I64(further // PANEL))
            panel = call(builder, "llvm.smin.i64", I64, panel, builder.sub(self.strip.panels, I64(1)))
            start = advance(builder, tiled, builder.mul(panel, steps), PANEL * size)
            start = advance(builder, start, builder.urem(self.column, I64(PANEL)), size)
            starts.append(advance(builder, start, further % PANEL, size))
        return starts

    def _prefetch(self, vectors: list[ir.Value], index: ir.Value, count: ir.Value, size: int) -> None:
        """For vectors at item `index` of the `count` in their panels, where an item has `size` bytes."""
        builder, panels = self.builder, vectors[:: max(1, PANEL // self.dot.outputs)]
        ahead = PREFETCH_BYTES // (self.reader.lines * LINE)
        # What follows the end of a panel is the same panel of the next tile.
        is_past_end = builder.icmp_signed(">=", builder.add(index, I64(ahead)), count)
        skipped = builder.select(is_past_end, builder.mul(count, I64(len(panels) - 1)), I64(0))
        for pointer in panels:
            for line in range(0, size, LINE):
                prefetch(builder, advance(builder, advance(builder, pointer, skipped, size), ahead * size + line))

    def _prefetch_next_panel(self, run: ir.Value) -> None:
        """The tiles of one panel each fetch a share of the next. Otherwise the first would do all the waiting."""
        builder, width, run_bytes = self.builder, self.vectors * self.dot.outputs, self.reader.lines * LINE
        share = run_bytes * width // PANEL
        start = advance(builder, self.strip.codes, builder.mul(self.column, self.runs), run_bytes // PANEL)
        at = advance(builder, advance(builder, start, self.runs, run_bytes), run, share)
        for line in range(0, share, LINE):
            prefetch(builder, advance(builder, at, line))


def _add_parts(builder: ir.IRBuilder, sums: ir.Value, outputs: int) -> ir.Value:
    while (lanes := sums.type.count) > outputs:
        sums = add(builder, shuffle(builder, sums, range(0, lanes, 2)), shuffle(builder, sums, range(1, lanes, 2)))
    return sums
