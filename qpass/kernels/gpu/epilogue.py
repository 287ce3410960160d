"""From sums to outputs."""

import triton
import triton.language as tl


@triton.jit
def outputs_for(
    sums: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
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
) -> tl.tensor:
    """The last lines of `reference.linear`, in float32. `row` and `column` broadcast to `sums`."""
    has_column = column < outputs
    # One scale after the other: Triton would pass a tile of their products through shared memory, and spill.
    product = sums.to(tl.float32) * tl.load(scale + start + column, has_column) * tl.load(row_scale + row, row < rows)
    if offset is not None:
        added = tl.load(offset + start + column, has_column)
        if bias is not None:
            added += tl.load(bias + column, has_column).to(tl.float32)
        product += added
    elif bias is not None:
        product += tl.load(bias + column, has_column).to(tl.float32)
    if residual is not None:
        places = residual + row.to(tl.int64) * residual_row_stride + column.to(tl.int64) * residual_column_stride
        product += tl.load(places, (row < rows) & has_column).to(tl.float32)
    return product
