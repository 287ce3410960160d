"""The product on tensor cores.

Tiles are `[outputs, rows]`, with the codes on the left. Hopper wants 64 on that side but takes as few as 8 on the
other, and only its left operand can come from registers, where codes are widened.

Few rows leave most of the right side empty, and tiles of 64 outputs would be too few to fill the chip. So a step's
channels are cut into `SLICES`, which both sides stack as if they were more outputs and more rows. Only the products of
a slice with itself are kept.
"""

import triton
import triton.language as tl

from qpass.kernels.gpu import levels, ptx
from qpass.kernels.gpu.epilogue import outputs_for

# This many tiles of rows sweep the outputs together, so that what they read stays in the L2 cache.
_GROUP = tl.constexpr(8)


@triton.jit
def tile_position(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    group_tiles = column_tiles * _GROUP
    first_row_tile = tile // group_tiles * _GROUP
    height = tl.minimum(row_tiles - first_row_tile, _GROUP)
    within = tile % group_tiles
    return first_row_tile + within % height, within // height


@triton.jit
def _as_halves(weights: tl.tensor) -> tl.tensor:
    """Without the slow conversion instruction.

    The float16 with bits `0x6400 + byte` is `1024 + byte`, and flipping an int8's sign bit adds 128 to it.
    """
    if weights.dtype == tl.int8:
        bits = weights.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
        weights = bits.to(tl.float16, bitcast=True) - (1024.0 + 128.0)
    return weights


@triton.jit
def _accumulate(sums: tl.tensor, weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    # Tensor cores truncate as they add, so a long sum that must keep float32's precision is kept outside them.
    if weights.dtype == tl.float32:
        sums += tl.dot(weights, values.to(tl.float32), input_precision="tf32x3")
    elif values.dtype == tl.int8:
        sums = tl.dot(weights, values, sums, out_dtype=tl.int32)
    elif values.dtype == tl.float16:
        sums = tl.dot(_as_halves(weights), values, sums)
    else:
        high = values.to(tl.float16)  # Two halves hold 22 bits.
        low = (values - high.to(tl.float32)).to(tl.float16)
        wide = _as_halves(weights)
        sums += tl.dot(wide, high, tl.dot(wide, low))
    return sums


@triton.jit
def _sum_slices(sums: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    if SLICES > 1:
        pairs = tl.reshape(sums, (sums.shape[0] // SLICES, SLICES, sums.shape[1] // SLICES, SLICES))
        index = tl.arange(0, SLICES)
        sums = tl.sum(tl.sum(tl.where(index[None, :, None, None] == index[None, None, None, :], pairs, 0), 3), 1)
    return sums


@triton.jit
def _prefetch_weights(
    codes: tl.tensor,
    groups: tl.tensor,
    first_output: tl.tensor,
    last_output: tl.tensor,
    first_channel: tl.tensor,
    STORED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """The first `AHEAD` channels of a tile, so that memory is busy while the prologue runs."""
    index = tl.arange(0, 256)
    if groups is not None:
        GROUPS: tl.constexpr = (STORED + GROUP_SIZE - 1) // GROUP_SIZE
        SECTORS: tl.constexpr = (AHEAD + 32 * GROUP_SIZE - 1) // (32 * GROUP_SIZE)
        for first in range(0, OUTPUTS * SECTORS, 256):
            sector = tl.minimum(first + index, OUTPUTS * SECTORS - 1)
            group = tl.minimum(first_channel // GROUP_SIZE + sector % SECTORS * 32, GROUPS - 1)
            ptx.prefetch(groups + tl.minimum(first_output + sector // SECTORS, last_output) * GROUPS + group)
    starts = (tl.minimum(first_output + index, last_output) * STORED + first_channel) // (8 // BITS)
    size = tl.minimum(AHEAD, STORED - first_channel) // (8 // BITS)
    ptx.prefetch_spans(codes + starts, tl.where(index < OUTPUTS, size, 0))


@triton.jit
def _join_splits(
    sums: tl.tensor, places: tl.tensor, stride: tl.tensor, inside: tl.tensor, arrivals: tl.tensor, SPLITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The last of a tile's programs to arrive adds up all their sums, in a fixed order, and alone has any `inside`."""
    tl.store(places + tl.program_id(1) * stride, sums, inside)
    tl.debug_barrier()
    inside &= tl.atomic_add(arrivals + tl.program_id(0), 1) == SPLITS - 1
    sums = tl.zeros_like(sums)
    for split in tl.static_range(SPLITS):
        sums += tl.load(places + split * stride, inside, 0, cache_modifier=".cg")
    return sums, inside


@triton.jit(do_not_specialize=["rows", "start"])
def gemm(
    prepared: tl.tensor,
    codes: tl.tensor,
    groups: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    row_scale: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    residual_row_stride: tl.tensor,
    residual_column_stride: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    PREPARED: tl.constexpr,
    STORED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NIBBLES: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SLICES: tl.constexpr,
    SPAN: tl.constexpr,
    AHEAD: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each program sums `SPAN` channels of one tile."""
    INTEGER: tl.constexpr = prepared.dtype.element_ty == tl.int8
    SPLITS: tl.constexpr = (STORED + SPAN - 1) // SPAN
    RAGGED: tl.constexpr = STORED % SPAN != 0
    row_tile, column_tile = tile_position(tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(outputs, OUTPUTS))
    first_row, first_column = row_tile.to(tl.int64) * ROWS, column_tile.to(tl.int64) * OUTPUTS
    split = tl.program_id(1) if SPLITS > 1 else 0
    row, column = first_row + tl.arange(0, ROWS)[None, :], first_column + tl.arange(0, OUTPUTS)[:, None]

    if AHEAD:
        last = start + outputs - 1
        _prefetch_weights(
            codes, groups, start + first_column, last, split * SPAN, STORED, BITS, GROUP_SIZE, OUTPUTS, AHEAD
        )
        ptx.prefetch(scale + tl.minimum(start + column, last))
        if offset is not None:
            ptx.prefetch(offset + tl.minimum(start + column, last))

    left, right = tl.arange(0, OUTPUTS * SLICES)[:, None], tl.arange(0, ROWS * SLICES)[None, :]
    # A tile that overhangs reads the last output again, which spares the loop a mask.
    weight_row = start + tl.minimum(first_column + left // SLICES, outputs - 1)
    value_row = first_row + right // SLICES
    value_rows = prepared + value_row * PREPARED

    ptx.wait_for_previous(OVERLAPS)
    ptx.let_next_start(OVERLAPS)
    IN_INTEGERS: tl.constexpr = INTEGER and (groups is None or groups.dtype.element_ty == tl.uint8)
    sums = tl.zeros((OUTPUTS * SLICES, ROWS * SLICES), tl.int32 if IN_INTEGERS else tl.float32)
    for step in range(SPAN // (SLICES * DEPTH)):
        base = split * (SPAN // DEPTH) + step * SLICES
        part = base + left % SLICES
        weights = levels.load(
            codes, groups, weight_row, part, INTEGER, STORED, BITS, GROUP_SIZE, NIBBLES, DEPTH, RAGGED
        )
        channel = (base + right % SLICES) * DEPTH + tl.arange(0, DEPTH)[:, None]
        present = (value_row < rows) & (channel < PREPARED) if RAGGED else value_row < rows
        sums = _accumulate(sums, weights, tl.load(value_rows + channel, present, 0))
    sums = _sum_slices(sums, SLICES)
    if NIBBLES and not INTEGER:
        sums *= 1 / ptx.HALF_LEVEL

    inside = (row < rows) & (column < outputs)
    place = row * outputs + column
    if SPLITS > 1:
        sums, inside = _join_splits(sums, partial_sums + place, rows.to(tl.int64) * outputs, inside, arrivals, SPLITS)
    result = outputs_for(
        sums,
        row,
        column,
        row_scale,
        scale,
        offset,
        bias,
        residual,
        residual_row_stride,
        residual_column_stride,
        rows,
        start,
        outputs,
    )
    tl.store(out + place, result, inside)
