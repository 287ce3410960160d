"""The product on tensor cores.

Tiles are `[outputs, rows]`, with the codes on the left. Hopper wants 64 on that side but takes as few as 8 on the
other, and only its left operand can come from registers, where codes are widened.
"""

import triton
import triton.language as tl

from qpass.kernels.gpu.epilogue import store_outputs
from qpass.kernels.gpu.loads import load_channels, widened

# This many tiles of rows sweep the outputs together, so that what they read stays in the L2 cache.
_GROUP = tl.constexpr(8)


@triton.jit
def _tile_position(row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    program = tl.program_id(0).to(tl.int64)
    group_programs = tl.cast(column_tiles, tl.int64) * _GROUP
    first_row_tile = program // group_programs * _GROUP
    height = tl.minimum(row_tiles - first_row_tile, _GROUP)
    within = program % group_programs
    return first_row_tile + within % height, within // height


@triton.jit
def _accumulate(sums: tl.tensor, weights: tl.tensor, values: tl.tensor) -> tl.tensor:
    if values.dtype == tl.int8:
        sums = tl.dot(weights, values, sums, out_dtype=tl.int32)
    elif values.dtype == tl.float16:
        sums = tl.dot(widened(weights), values, sums)
    else:
        # Two float16 halves hold 22 bits. Tensor cores truncate as they add, so the long sum is kept outside them.
        high = values.to(tl.float16)
        low = (values - high.to(tl.float32)).to(tl.float16)
        wide = widened(weights)
        sums += tl.dot(wide, high, tl.dot(wide, low))
    return sums


@triton.jit(do_not_specialize=["rows", "start"])
def gemm(
    prepared: tl.tensor,
    codes: tl.tensor,
    partial_sums: tl.tensor,
    row_scale: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Each program sums `SPAN` channels of one tile. Short of the whole width, it leaves them to `join_splits`."""
    row_tile, column_tile = _tile_position(tl.cdiv(rows, ROWS), tl.cdiv(outputs, OUTPUTS))
    split = tl.program_id(1).to(tl.int64)
    row = row_tile * ROWS + tl.arange(0, ROWS)[None, :]
    column = column_tile * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    # A tile that overhangs reads the last row again, which spares the loop two masks.
    value_rows = prepared + tl.minimum(row, rows - 1) * PADDED
    code_rows = codes + (start + tl.minimum(column, outputs - 1)) * PADDED
    lane = split * SPAN + tl.arange(0, DEPTH)

    sums = tl.zeros((OUTPUTS, ROWS), tl.int32 if prepared.dtype.element_ty == tl.int8 else tl.float32)
    for first in range(0, SPAN, DEPTH):
        channel = first + lane
        weights = load_channels(code_rows, channel[None, :], PADDED, SPAN)
        values = load_channels(value_rows, channel[:, None], PADDED, SPAN)
        sums = _accumulate(sums, weights, values)

    if partial_sums is None:
        store_outputs(sums, row, column, row_scale, scale, offset, bias, out, rows, start, outputs)
    else:
        tl.store(partial_sums + (split * rows + row) * outputs + column, sums, (row < rows) & (column < outputs))
