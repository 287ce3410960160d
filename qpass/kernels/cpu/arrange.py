"""The end of the prologue: a row of activations, put as the tile reads it.

The rows of one tile are interleaved, so that it reads them as one stream: `[runs, height, run]` of the instruction's
element. After them come 32-bit negated sums, which take off what the weights hold too much: `[runs, height]` for the
origins of bare codes, or `[height]` for a weight bias.
"""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from qpass.kernels.cpu.unpack import Reader
from qpass.kernels.cpu.vectors import F32, I32, I64, add, advance, convert, each, load, shuffle, size_of, store

SUM_BYTES = 4


class Row(NamedTuple):
    """The arguments of the generated code."""

    values: ir.Value  # Address of `length` float32; whole numbers, for an integer instruction.
    activations: ir.Value  # Address of the tile's.
    row: ir.Value
    height: ir.Value
    length: ir.Value


def sums_after(builder: ir.IRBuilder, reader: Reader, activations: ir.Value, count: ir.Value) -> ir.Value:
    return advance(builder, activations, count, size_of(reader.dot.element))


def emit_row(builder: ir.IRBuilder, reader: Reader, row: Row) -> None:
    dot = reader.dot
    source, activations = (builder.inttoptr(address, cgutils.voidptr_t) for address in (row.values, row.activations))
    sums = sums_after(builder, reader, activations, builder.mul(row.height, row.length))
    whole_row = cgutils.alloca_once_value(builder, ir.VectorType(I32, reader.run)(None))

    with cgutils.for_range(builder, builder.udiv(row.length, I64(reader.run))) as loop:
        slot = builder.add(builder.mul(loop.index, row.height), row.row)
        values = load(builder, advance(builder, source, loop.index, reader.run * size_of(F32)), F32, reader.run)
        if dot.rounds_input:
            values = convert(builder, values, I32)
            arranged = shuffle(builder, convert(builder, values, dot.element), reader.order)
        else:
            arranged = builder.fmul(values, values.type([2.0 ** -reader.place(code) for code in reader.order]))
        store(builder, arranged, advance(builder, activations, slot, reader.run * size_of(dot.element)))

        if reader.rescales:
            total = _negated_sum(builder, values)
            # An integer `rescale` multiplies both halves of a lane, so the upper one must be empty.
            total = each(builder.and_, total, 0xFFFF) if dot.rounds_input else total
            store(builder, total, advance(builder, sums, slot, SUM_BYTES))
        elif dot.weight_bias:
            builder.store(builder.add(builder.load(whole_row), values), whole_row)

    if dot.weight_bias:
        total = each(builder.mul, _negated_sum(builder, builder.load(whole_row)), dot.weight_bias)
        store(builder, total, advance(builder, sums, row.row, SUM_BYTES))


def _negated_sum(builder: ir.IRBuilder, values: ir.Value) -> ir.Value:
    while half := values.type.count // 2:
        values = add(builder, shuffle(builder, values, range(half)), shuffle(builder, values, range(half, 2 * half)))
    return (builder.fneg if values.type.element == F32 else builder.neg)(values)
