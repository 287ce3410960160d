"""Narrow grouped codes as tiled int8 levels. With many rows, doing this once a strip beats unpacking in every tile."""

import dataclasses
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from qpass.kernels.cpu.unpack import LINE, PREFETCH_BYTES, Reader, for_groups
from qpass.kernels.cpu.vectors import I8, I32, I64, advance, prefetch, store
from qpass.numerics.packing import PANEL, RUN, STEP


class Panel(NamedTuple):
    """The arguments of the generated code. The first three are addresses."""

    codes: ir.Value
    words: ir.Value
    levels: ir.Value  # [length / STEP, LINE]: the result
    length: ir.Value
    group_size: ir.Value


def emit_panel(builder: ir.IRBuilder, reader: Reader, panel: Panel) -> None:
    """`reader` is of the portable form, whose operands are plain levels."""
    reader = dataclasses.replace(reader, dot=dataclasses.replace(reader.dot, outputs=PANEL, element=I8))
    codes, words, levels = (builder.inttoptr(address, cgutils.voidptr_t) for address in panel[:3])
    with for_groups(builder, panel.length, panel.group_size) as (index, first_run, end):
        group = reader.group(builder, advance(builder, words, index, PANEL * reader.word_bytes))
        with cgutils.for_range_slice(builder, first_run, end, I64(1)) as (run, _):
            source, target = (
                advance(builder, codes, run, reader.lines * LINE),
                advance(builder, levels, run, RUN * PANEL),
            )
            for line in range(reader.lines):
                prefetch(builder, advance(builder, source, PREFETCH_BYTES + line * LINE))
            operands = [reader.weights(builder, source, first, group) for first in range(0, RUN, STEP)]
            for line in range(RUN // STEP):
                places = [divmod(reader.order.index(line * STEP + byte), STEP) for byte in range(STEP)]
                store(builder, _gather(builder, operands, places), advance(builder, target, line, LINE))


def _gather(builder: ir.IRBuilder, operands: list[ir.Value], places: list[tuple[int, int]]) -> ir.Value:
    """A line whose every lane has the bytes that `places` names, each by its operand and its byte in the lane."""
    line = operands[0].type(None)
    for byte, (operand, source) in enumerate(places):
        picks = [LINE + at - byte + source if at % STEP == byte else at for at in range(LINE)]
        line = builder.shuffle_vector(line, operands[operand], ir.VectorType(I32, LINE)(picks))
    return line
