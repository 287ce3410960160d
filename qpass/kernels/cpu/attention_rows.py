"""What attention does to rows beside arithmetic: widen them to float32, transpose them, and read their masks."""

import math
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from qpass.kernels.cpu.functions import like
from qpass.kernels.cpu.vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    advance,
    call,
    each,
    for_cases,
    for_steps,
    load,
    prefetch,
    shuffle,
    store,
)

SQUARE = 4  # The side of what is transposed at once.
_FLOAT = 4
# Heads are often interleaved, which puts rows too far apart for the hardware to fetch ahead.
_ROWS_AHEAD = 12


class Copy(NamedTuple):
    """Rows of float32 or bfloat16, as float32. Strides are in bytes."""

    source: ir.Value
    target: ir.Value
    source_stride: ir.Value
    target_stride: ir.Value
    rows: ir.Value
    size: ir.Value
    item: ir.Value  # The bytes in each number of the source.
    factor: ir.Value  # The bits of a float32.


class Transpose(NamedTuple):
    """Contiguous float32, with both sides multiples of `SQUARE`."""

    source: ir.Value
    target: ir.Value
    rows: ir.Value
    columns: ir.Value


class Scan(NamedTuple):
    """Where a row of a mask lets a query attend."""

    mask: ir.Value
    found: ir.Value  # Address of three int64: the first live key, the end of them, and how many are left unchanged.
    keys: ir.Value
    item: ir.Value  # 1 for booleans.
    floor: ir.Value  # The bits of a float32. A key is live unless the mask adds this or less.


class Bias(NamedTuple):
    """Add their masks to a tile's scores."""

    masks: ir.Value  # Address of an address for each row.
    scores: ir.Value
    first: ir.Value  # Key.
    keys: ir.Value
    item: ir.Value
    width: ir.Value
    height: ir.Value


def load_floats(builder: ir.IRBuilder, pointer: ir.Value, item: int, count: int) -> ir.Value:
    """From float32, bfloat16 or booleans, by their bytes. A boolean becomes what it adds to a score."""
    kind = ir.VectorType(F32, count)
    if item == 1:
        return builder.select(_load_booleans(builder, pointer, count), kind(None), kind([-math.inf] * count))
    if item == 2:
        halves = builder.zext(load(builder, pointer, I16, count), ir.VectorType(I32, count))
        return builder.bitcast(each(builder.shl, halves, 16), kind)
    return load(builder, pointer, F32, count)


def _load_booleans(builder: ir.IRBuilder, pointer: ir.Value, count: int) -> ir.Value:
    flags = load(builder, pointer, I8, count)
    return builder.icmp_unsigned("!=", flags, flags.type(None))


def _from_bits(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    return shuffle(builder, builder.bitcast(builder.trunc(bits, I32), ir.VectorType(F32, 1)), [0] * count)


def emit_copy(builder: ir.IRBuilder, copy: Copy) -> None:
    for item in for_cases(builder, copy.item, (2, 4)):
        with cgutils.for_range(builder, copy.rows) as loop:
            source = advance(builder, copy.source, builder.mul(loop.index, copy.source_stride))
            target = advance(builder, copy.target, builder.mul(loop.index, copy.target_stride))
            for column, count in for_steps(builder, copy.size, (16, 1)):
                at = advance(builder, source, column, item)
                prefetch(builder, advance(builder, at, copy.source_stride, _ROWS_AHEAD))
                values = load_floats(builder, at, item, count)
                values = builder.fmul(values, _from_bits(builder, copy.factor, count))
                store(builder, values, advance(builder, target, column, _FLOAT))


def _transposed(builder: ir.IRBuilder, square: list[ir.Value]) -> list[ir.Value]:
    halves = ir.VectorType(I32, SQUARE)([0, 4, 1, 5]), ir.VectorType(I32, SQUARE)([2, 6, 3, 7])
    for _ in range(2):
        square = [builder.shuffle_vector(square[i], square[i + 2], half) for i in range(2) for half in halves]
    return square


def emit_transpose(builder: ir.IRBuilder, transpose: Transpose) -> None:
    def lines(start: ir.Value, row: ir.Value, column: ir.Value, length: ir.Value) -> list[ir.Value]:
        corner = advance(builder, start, builder.add(builder.mul(row, length), column), _FLOAT)
        return [advance(builder, corner, length, line * _FLOAT) for line in range(SQUARE)]

    for row, _ in for_steps(builder, transpose.rows, (SQUARE,)):
        for column, _ in for_steps(builder, transpose.columns, (SQUARE,)):
            square = [load(builder, at, F32, SQUARE) for at in lines(transpose.source, row, column, transpose.columns)]
            targets = lines(transpose.target, column, row, transpose.rows)
            for line, at in zip(_transposed(builder, square), targets, strict=True):
                store(builder, line, at)


def emit_scan(builder: ir.IRBuilder, scan: Scan) -> None:
    first, end, unchanged = (cgutils.alloca_once_value(builder, start) for start in (scan.keys, I64(0), I64(0)))
    for item in for_cases(builder, scan.item, (1, 2, 4)):
        for key, count in for_steps(builder, scan.keys, (32, 1)):
            at = advance(builder, scan.mask, key, item)
            if item == 1:
                is_live = is_unchanged = _load_booleans(builder, at, count)
            else:
                added = load_floats(builder, at, item, count)
                is_live = builder.fcmp_unordered(">", added, _from_bits(builder, scan.floor, count))
                is_unchanged = builder.fcmp_ordered("==", added, like(added, 0))
            live, same = (builder.zext(builder.bitcast(of, ir.IntType(count)), I64) for of in (is_live, is_unchanged))
            with builder.if_then(builder.icmp_unsigned("!=", live, I64(0))):
                lowest = builder.add(key, builder.cttz(live, cgutils.true_bit))
                builder.store(call(builder, "llvm.smin.i64", I64, builder.load(first), lowest), first)
                builder.store(builder.sub(builder.add(key, I64(64)), builder.ctlz(live, cgutils.true_bit)), end)
                builder.store(builder.add(builder.load(unchanged), builder.ctpop(same)), unchanged)
    for index, result in enumerate((first, end, unchanged)):
        store(builder, builder.load(result), advance(builder, scan.found, index, 8))


def emit_bias(builder: ir.IRBuilder, bias: Bias) -> None:
    last = builder.sub(bias.height, I64(1))
    with cgutils.for_range_slice(builder, I64(0), bias.height, I64(SQUARE)) as (top, _):
        rows = (call(builder, "llvm.smin.i64", I64, builder.add(top, I64(row)), last) for row in range(SQUARE))
        addresses = (
            builder.bitcast(advance(builder, bias.masks, row, 8), bias.masks.type.as_pointer()) for row in rows
        )
        masks = [builder.load(address) for address in addresses]
        for item in for_cases(builder, bias.item, (1, 2, 4)):
            for key, count in for_steps(builder, bias.keys, (SQUARE, 1)):
                place = builder.add(bias.first, key)
                square = [load_floats(builder, advance(builder, mask, place, item), item, count) for mask in masks]
                square = [shuffle(builder, line, [lane % count for lane in range(SQUARE)]) for line in square]
                corner = advance(builder, bias.scores, builder.add(builder.mul(key, bias.width), top), _FLOAT)
                for line, added in enumerate(_transposed(builder, square)[:count]):
                    at = advance(builder, corner, bias.width, line * _FLOAT)
                    store(builder, builder.fadd(load(builder, at, F32, SQUARE), added), at)
