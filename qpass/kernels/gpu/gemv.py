"""The product for a single row, where a tensor core's tile would be nearly all padding."""

import triton
import triton.language as tl

from qpass.kernels.gpu.epilogue import store_outputs
from qpass.kernels.gpu.loads import load_channels, widened


@triton.jit(do_not_specialize=["rows", "start"])
def gemv(
    prepared: tl.tensor,
    codes: tl.tensor,
    row_scale: tl.tensor,
    scale: tl.tensor,
    offset: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program streams `OUTPUTS` rows of codes past one row of `prepared`."""
    INTEGER: tl.constexpr = prepared.dtype.element_ty == tl.int8
    # The values of one 16-byte load. One thread holds them, and sums their products without talking to another.
    RUN: tl.constexpr = 128 // prepared.dtype.element_ty.primitive_bitwidth
    column = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    row = tl.program_id(1).to(tl.int64)
    code_rows = codes + (start + tl.minimum(column, outputs - 1))[:, None] * PADDED

    sums = tl.zeros((OUTPUTS, DEPTH // RUN), tl.int32 if INTEGER else tl.float32)
    for first in range(0, PADDED, DEPTH):
        # Both loads then give a thread the same channels, and nothing passes through shared memory.
        channel = tl.max_contiguous(first + tl.arange(0, DEPTH), RUN)[None, :]
        weights = load_channels(code_rows, channel, PADDED, DEPTH)
        values = load_channels(prepared + row * PADDED, channel, PADDED, DEPTH)
        if not INTEGER:
            weights = widened(weights)
        products = weights.to(sums.dtype) * values.to(sums.dtype)
        sums += tl.sum(tl.reshape(products, (OUTPUTS, DEPTH // RUN, RUN)), 2)
    store_outputs(tl.sum(sums, 1), row, column, row_scale, scale, offset, bias, out, rows, start, outputs)
