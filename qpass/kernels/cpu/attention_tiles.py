"""Attention's arithmetic on one tile: a few query rows against a block of keys. Scores are `[keys, width]`.

A wide tile has a row in each lane, so its queries and sums are `[size, width]` and it takes any size. A narrow tile,
for too few rows to fill the lanes, has them run along each row: `[NARROW, size]`, with whole vectors in a row.
"""

import math
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from qpass.kernels.cpu.attention_rows import load_floats
from qpass.kernels.cpu.functions import builtin, like
from qpass.kernels.cpu.unpack import LINE
from qpass.kernels.cpu.vectors import (
    F32,
    I32,
    I64,
    advance,
    broadcast,
    call,
    for_cases,
    for_steps,
    load,
    prefetch,
    shuffle,
    store,
)

NARROW = 4
_FLOAT = 4
_STREAMS = 4
# A fit to `exp` within half of log 2 of zero, where it is off by 2e-7 at most.
_EXP_TERMS = (1, 0.99999953, 0.49999141, 0.16668114, 0.04189873, 0.00826153)


class Product(NamedTuple):
    """The arguments of `scores = keys @ queries`, and of `sums = sums * decay + scores @ values`."""

    block: ir.Value  # Address of the keys or the values.
    rows: ir.Value  # Address of the queries or the sums.
    scores: ir.Value
    decay: ir.Value  # Address of a float for each row.
    ahead: ir.Value  # Address of the block that a narrow tile prefetches.
    stride: ir.Value  # Of the block, in bytes.
    keys: ir.Value
    size: ir.Value
    height: ir.Value  # The rows in use.


class Softmax(NamedTuple):
    """All but the last two are addresses, and all but `scores` of 32 bits for each row."""

    scores: ir.Value  # Become weights.
    firsts: ir.Value  # A row attends to no key before its first, nor from its end on.
    ends: ir.Value
    maxima: ir.Value  # So far, of the scores.
    totals: ir.Value  # So far, of the weights.
    decay: ir.Value  # Set to what the new maximum makes of earlier weights.
    first: ir.Value
    end: ir.Value


def _repeated(builder: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    return broadcast(builder, pointer, ir.VectorType(F32, lanes), lanes)


def _accumulate(builder: ir.IRBuilder, cell: ir.Value, left: ir.Value, right: ir.Value) -> None:
    builder.store(builtin(builder, "fmuladd", left, right, builder.load(cell)), cell)


def emit_wide(builder: ir.IRBuilder, product: Product, width: int, of_values: bool) -> None:
    """Both products are one loop: numbers of the block, each repeated across the lanes, times rows of vectors."""
    along_keys, along_size = (product.keys, product.stride), (product.size, I64(_FLOAT))
    (results, result_stride), (terms, term_stride) = (along_size, along_keys) if of_values else (along_keys, along_size)
    source, target = (product.scores, product.rows) if of_values else (product.rows, product.scores)
    for first, height in for_steps(builder, results, (6, 4, 2, 1)):
        places = [builder.add(first, I64(i)) for i in range(height)]
        starts = [advance(builder, product.block, builder.mul(place, result_stride)) for place in places]
        targets = [advance(builder, target, place, width * _FLOAT) for place in places]
        cells = [cgutils.alloca_once_value(builder, ir.VectorType(F32, width)(None)) for _ in places]
        with cgutils.for_range(builder, terms) as loop:
            vector = load(builder, advance(builder, source, loop.index, width * _FLOAT), F32, width)
            for start, cell in zip(starts, cells, strict=True):
                number = advance(builder, start, builder.mul(loop.index, term_stride))
                _accumulate(builder, cell, _repeated(builder, number, width), vector)
        for at, cell in zip(targets, cells, strict=True):
            if of_values:
                _accumulate(builder, cell, load(builder, at, F32, width), load(builder, product.decay, F32, width))
            store(builder, builder.load(cell), at)


def emit_narrow(builder: ir.IRBuilder, product: Product, lanes: int, item: int, of_values: bool) -> None:
    """The block is read where it lies, and has `item` bytes in each number."""
    for height in for_cases(builder, product.height, range(1, NARROW + 1)):
        rows = [advance(builder, product.rows, product.size, row * _FLOAT) for row in range(height)]
        (_narrow_sums if of_values else _narrow_scores)(builder, product, rows, lanes, item)


def _narrow_scores(builder: ir.IRBuilder, product: Product, rows: list[ir.Value], lanes: int, item: int) -> None:
    zero, last = ir.VectorType(F32, lanes)(None), builder.sub(product.keys, I64(1))
    with cgutils.for_range_slice(builder, I64(0), product.keys, I64(2)) as (first, _):
        keys = first, call(builder, "llvm.smin.i64", I64, builder.add(first, I64(1)), last)
        starts = [advance(builder, product.block, builder.mul(key, product.stride)) for key in keys]
        cells = [[cgutils.alloca_once_value(builder, zero) for _ in range(NARROW)] for _ in keys]
        rows_ahead = [_in_streams(builder, key, product.keys) for key in keys]
        aheads = [advance(builder, product.ahead, builder.mul(row, product.stride)) for row in rows_ahead]
        with cgutils.for_range_slice(builder, I64(0), product.size, I64(lanes)) as (column, _):
            for ahead in aheads:
                prefetch(builder, advance(builder, ahead, column, item))
            vectors = [load_floats(builder, advance(builder, start, column, item), item, lanes) for start in starts]
            for row, start in enumerate(rows):
                query = load(builder, advance(builder, start, column, _FLOAT), F32, lanes)
                for vector, of_key in zip(vectors, cells, strict=True):
                    _accumulate(builder, of_key[row], vector, query)
        for key, of_key in zip(keys, cells, strict=True):
            a, b, c, d = (builder.load(cell) for cell in of_key)
            parts = _add_neighbours(builder, _add_neighbours(builder, a, b), _add_neighbours(builder, c, d))
            store(builder, _fold(builder, parts, NARROW), advance(builder, product.scores, key, NARROW * _FLOAT))


def _narrow_sums(builder: ir.IRBuilder, product: Product, rows: list[ir.Value], lanes: int, item: int) -> None:
    for column, count in for_steps(builder, product.size, (2 * lanes, lanes)):
        cells = [cgutils.alloca_once_value(builder, ir.VectorType(F32, count)(None)) for _ in rows]
        start = advance(builder, product.block, column, item)
        pieces = builder.mul(product.keys, builder.udiv(product.size, I64(count)))
        earlier = builder.mul(product.keys, builder.udiv(column, I64(count)))
        with cgutils.for_range(builder, product.keys) as loop:
            piece = _in_streams(builder, builder.add(earlier, loop.index), pieces)
            for line in range(0, count * item, LINE):
                prefetch(builder, advance(builder, advance(builder, product.ahead, piece, count * item), line))
            vector = load_floats(builder, advance(builder, start, builder.mul(loop.index, product.stride)), item, count)
            weights = advance(builder, product.scores, loop.index, NARROW * _FLOAT)
            for row, cell in enumerate(cells):
                _accumulate(builder, cell, _repeated(builder, advance(builder, weights, row, _FLOAT), count), vector)
        for row, cell in enumerate(cells):
            at, decay = advance(builder, rows[row], column, _FLOAT), advance(builder, product.decay, row, _FLOAT)
            _accumulate(builder, cell, load(builder, at, F32, count), _repeated(builder, decay, count))
            store(builder, builder.load(cell), at)


def _in_streams(builder: ir.IRBuilder, turn: ir.Value, count: ir.Value) -> ir.Value:
    """Which of `count` things to prefetch in this turn. Memory is half as fast again when read at several places."""
    start = builder.mul(builder.urem(turn, I64(_STREAMS)), builder.udiv(count, I64(_STREAMS)))
    return builder.add(start, builder.udiv(turn, I64(_STREAMS)))


def _add_neighbours(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """In each four lanes, two sums from `left` and two from `right`. Shuffles that stay within these are cheap."""
    lanes = left.type.count
    evens = [first + pick for first in range(0, lanes, 4) for pick in (0, 2, lanes, lanes + 2)]
    orders = (ir.VectorType(I32, lanes)([lane + odd for lane in evens]) for odd in (0, 1))
    return builder.fadd(*(builder.shuffle_vector(left, right, order) for order in orders))


def _larger(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _fold(builder: ir.IRBuilder, vector: ir.Value, lanes: int, maximum: bool = False) -> ir.Value:
    """The sum or the maximum of the vector's pieces of `lanes`."""
    while (count := vector.type.count) > lanes:
        halves = shuffle(builder, vector, range(count // 2)), shuffle(builder, vector, range(count // 2, count))
        vector = _larger(builder, *halves) if maximum else builder.fadd(*halves)
    return vector


def weight_of(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """`exp` of what is not positive, in half the instructions of the general one. Zero below 1e-38."""
    x = _larger(builder, like(x, -88), x)
    # This sum has no bits for a fraction, so its lowest are those of a float's exponent.
    rounder = like(x, 1.5 * 2**23 + 127)
    shifted = builtin(builder, "fmuladd", x, like(x, 1 / math.log(2)), rounder)
    rest = builtin(builder, "fmuladd", builder.fsub(shifted, rounder), like(x, -math.log(2)), x)
    power = builder.shl(builder.bitcast(shifted, like(x, 0, I32).type), like(x, 23, I32))
    series = like(x, _EXP_TERMS[-1])
    for term in reversed(_EXP_TERMS[:-1]):
        series = builtin(builder, "fmuladd", series, rest, like(x, term))
    return builder.fmul(series, builder.bitcast(power, x.type))


def emit_softmax(builder: ir.IRBuilder, softmax: Softmax, width: int, lanes: int) -> None:
    """One step of the running softmax, `lanes` scores at a time. It may overwrite that many past the last."""
    keys = lanes // width

    def for_each_key(vector: ir.Value) -> ir.Value:
        return shuffle(builder, vector, [lane % width for lane in range(lanes)])

    def for_each_lane(number: ir.Value) -> ir.Value:
        return shuffle(builder, builder.bitcast(builder.trunc(number, I32), ir.VectorType(I32, 1)), [0] * lanes)

    firsts, ends = (for_each_key(load(builder, at, I32, width)) for at in (softmax.firsts, softmax.ends))
    ends = call(builder, f"llvm.smin.v{lanes}i32", ends.type, ends, for_each_lane(softmax.end))
    common_first, common_end = (
        builder.sext(call(builder, f"llvm.vector.reduce.{way}.v{lanes}i32", I32, bounds), I64)
        for way, bounds in (("smax", firsts), ("smin", ends))
    )
    before = load(builder, softmax.maxima, F32, width)
    highest = cgutils.alloca_once_value(builder, for_each_key(before))
    with cgutils.for_range_slice(builder, softmax.first, softmax.end, I64(keys)) as (key, turn):
        at = advance(builder, softmax.scores, turn, lanes * _FLOAT)
        is_edge = builder.icmp_signed(">", builder.add(key, I64(keys)), common_end)
        with builder.if_then(builder.or_(is_edge, builder.icmp_signed("<", key, common_first)), likely=False):
            places = builder.add(for_each_lane(key), ends.type([lane // width for lane in range(lanes)]))
            is_live = builder.and_(builder.icmp_signed(">=", places, firsts), builder.icmp_signed("<", places, ends))
            scores = load(builder, at, F32, lanes)
            store(builder, builder.select(is_live, scores, like(scores, -math.inf)), at)
        builder.store(_larger(builder, load(builder, at, F32, lanes), builder.load(highest)), highest)

    maxima = _fold(builder, builder.load(highest), width, maximum=True)
    store(builder, maxima, softmax.maxima)
    origin = builder.select(builder.fcmp_ordered("==", maxima, like(maxima, -math.inf)), like(maxima, 0), maxima)
    total = cgutils.alloca_once_value(builder, ir.VectorType(F32, lanes)(None))
    with cgutils.for_range_slice(builder, softmax.first, softmax.end, I64(keys)) as (_, turn):
        at = advance(builder, softmax.scores, turn, lanes * _FLOAT)
        weights = weight_of(builder, builder.fsub(load(builder, at, F32, lanes), for_each_key(origin)))
        store(builder, weights, at)
        builder.store(builder.fadd(builder.load(total), weights), total)

    decay, earlier = weight_of(builder, builder.fsub(before, origin)), load(builder, softmax.totals, F32, width)
    store(builder, decay, softmax.decay)
    totals = builtin(builder, "fmuladd", earlier, decay, _fold(builder, builder.load(total), width))
    store(builder, totals, softmax.totals)
