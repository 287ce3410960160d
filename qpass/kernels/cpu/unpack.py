"""How an instruction reads a format: from tiled codes and words to its operands, in registers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from qpass.kernels.cpu.isa import DOTS, Dot
from qpass.kernels.cpu.vectors import F32, I8, I16, I32, I64, advance, call, convert, each, load, shuffle, view
from qpass.numerics import groups
from qpass.numerics.packing import PANEL, RUN, STEP

LINE = PANEL * STEP
# Far enough ahead to hide the latency of memory, which is what bounds a single row.
PREFETCH_BYTES = 1024
_LANE_BITS = 8 * STEP
_EACH_BYTE = 0x01010101

Group = tuple[ir.Value, ir.Value]  # Each output's step and origin, in the form that they are used in.


@contextlib.contextmanager
def for_groups(builder: ir.IRBuilder, length: ir.Value, group_size: ir.Value) -> Iterator[tuple[ir.Value, ...]]:
    """A loop that gives each group's index, its first run, and the end of its runs. The last may be short."""
    runs, group_runs = (builder.udiv(inputs, I64(RUN)) for inputs in (length, group_size))
    with cgutils.for_range_slice(builder, I64(0), runs, group_runs) as (first, index):
        yield index, first, call(builder, "llvm.smin.i64", I64, builder.add(first, group_runs), runs)


@dataclass(frozen=True)
class Reader:
    """A 32-bit lane of a line holds consecutive codes of one output. They are taken out in the cheapest way, and the
    activations make up for it: `order` and `place` say how."""

    dot: Dot
    bits: int
    word_bytes: int  # 0 for int8 codes, which have no groups.

    @classmethod
    def of(cls, form: str, bits: int, word_bytes: int) -> "Reader":
        dot = DOTS[form]
        return cls(dot.small_codes if word_bytes and dot.small_codes else dot, bits, word_bytes)

    @property
    def run(self) -> int:
        """The inputs of one turn of the loop. For int8, two lines share its arithmetic; four measured slower."""
        return RUN if self.word_bytes else 2 * STEP

    @property
    def lines(self) -> int:
        """Of one run."""
        return self.run * self.bits // _LANE_BITS

    @property
    def rescales(self) -> bool:
        """Whether the instruction is given bare codes, as opposed to levels."""
        return self.word_bytes > 0 and self.dot.rescale is not None

    @property
    def order(self) -> list[int]:
        """A run's inputs as the instruction meets them. One shift and mask takes the same code from each byte."""
        if not self.dot.rounds_input or 8 % self.bits:
            return list(range(self.run))
        in_byte = 8 // self.bits
        return sorted(range(self.run), key=lambda code: (code // (STEP * in_byte), code % in_byte))

    def place(self, code: int) -> int:
        """The bit at which a code stands when it becomes a float. Its activation is as many halvings smaller."""
        if not self.word_bytes:
            return _LANE_BITS - 8
        bit = code * self.bits % _LANE_BITS
        return bit if bit + self.bits < _LANE_BITS else 0

    def group(self, builder: ir.IRBuilder, pointer: ir.Value) -> Group:
        """The twin is `groups.decode`."""
        half = 4 * self.word_bytes
        words = load(builder, pointer, ir.IntType(2 * half), self.dot.outputs)
        if self.dot.rounds_input:  # Both halves of a lane need the result, so they each work it out.
            words = shuffle(builder, words, [lane // 2 for lane in range(2 * self.dot.outputs)])
        words = builder.zext(words, ir.VectorType(I16 if self.dot.rounds_input else I32, words.type.count))
        step, zero = each(builder.add, each(builder.lshr, words, half), 1), each(builder.and_, words, 2**half - 1)
        if self.word_bytes == groups.NARROW.itemsize:
            half_steps = each(builder.add, zero, groups.first_half_step(self.bits))
            origin = each(builder.ashr, builder.mul(step, half_steps), 1)
        else:
            origin = builder.mul(step, zero)

        if not self.dot.rounds_input:
            return convert(builder, step, F32), convert(builder, origin, F32)
        if self.rescales:
            return step, origin
        origin = each(builder.and_, each(builder.sub, origin, self.dot.weight_bias), 255)
        return step, view(builder, each(builder.mul, origin, 0x0101), I8)

    def weights(self, builder: ir.IRBuilder, run: ir.Value, first: int, group: Group | None) -> ir.Value:
        """The operand for the inputs from `order[first]` on, of the run that starts at the pointer `run`."""

        @functools.cache
        def lanes(line: int) -> ir.Value:
            return load(builder, advance(builder, run, line, LINE), I32, self.dot.outputs)

        if not self.dot.rounds_input:
            return convert(builder, self._one_code(builder, lanes, first, self.place(first)), F32)
        weights = view(builder, self._four_codes(builder, lanes, first), I8)
        if group is None:
            weights = each(builder.xor, weights, -self.dot.weight_bias)
        elif not self.rescales:
            # A code times its step fits a byte, so a 16-bit product does two. The difference wraps to the level.
            step, origin = group
            weights = builder.sub(view(builder, builder.mul(view(builder, weights, I16), step), I8), origin)
        return convert(builder, weights, self.dot.element)

    def _one_code(self, builder: ir.IRBuilder, lanes: Callable[[int], ir.Value], code: int, place: int) -> ir.Value:
        """A code of each output, alone in its lane, with its lowest bit at `place`."""
        line, bit = divmod(code * self.bits, _LANE_BITS)
        source = lanes(line)
        if not self.word_bytes:
            count = STEP * self.dot.outputs
            picks = [byte - place // 8 + bit // 8 if byte % STEP == place // 8 else count for byte in range(count)]
            return view(builder, shuffle(builder, view(builder, source, I8), picks), I32)
        if bit + self.bits > _LANE_BITS:
            shifts = source.type([bit] * self.dot.outputs)
            source = call(builder, f"llvm.fshr.v{self.dot.outputs}i32", source.type, lanes(line + 1), source, shifts)
            bit = 0
        moved = each(builder.lshr if bit > place else builder.shl, source, abs(bit - place))
        return each(builder.and_, moved, 2**self.bits - 1 << place)

    def _four_codes(self, builder: ir.IRBuilder, lanes: Callable[[int], ir.Value], first: int) -> ir.Value:
        """A code in each byte of each output's lane."""
        if 8 % self.bits:
            codes = (self._one_code(builder, lanes, first + byte, 8 * byte) for byte in range(STEP))
            return functools.reduce(builder.or_, codes)
        line, bit = divmod(self.order[first] * self.bits, _LANE_BITS)
        return each(builder.and_, each(builder.lshr, lanes(line), bit), (2**self.bits - 1) * _EACH_BYTE)
