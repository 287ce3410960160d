"""From sums to outputs."""

import triton
import triton.language as tl


@triton.jit
def store_outputs(
    sums: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    row_scale: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
) -> None:
    """The last lines of `reference.linear`. `row` and `column` are int64, and broadcast to `sums`."""
    has_row, has_column = row < rows, column < outputs
    # One scale after the other: Triton would pass a tile of their products through shared memory, and spill.
    product = sums.to(tl.float32) * tl.load(scale + start + column, has_column) * tl.load(row_scale + row, has_row)
    added = tl.load(offset + start + column, has_column)
    if bias is not None:
        added += tl.load(bias + column, has_column).to(tl.float32)
    tl.store(out + row * outputs + column, product + added, has_row & has_column)


@triton.jit(do_not_specialize=["rows", "start"])
def join_splits(
    partial_sums: tl.tensor,
    row_scale: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    SPLITS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Finish a split product from its `[SPLITS, rows, outputs]` sums. Unlike atomics, it adds in a fixed order."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = tl.zeros((OUTPUTS,), partial_sums.dtype.element_ty)
    for split in tl.static_range(SPLITS):
        sums += tl.load(partial_sums + (split * rows.to(tl.int64) + row) * outputs + column, column < outputs, 0)
    store_outputs(sums, row, column, row_scale, scale, offset, bias, out, rows, start, outputs)
