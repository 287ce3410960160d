"""The prologue: shift, scale, rotate and round rows of activations."""

import triton
import triton.language as tl

from qpass.numerics import int8

_LARGEST = tl.constexpr(float(int8.LARGEST))
_SMALLEST = tl.constexpr(float(int8.SMALLEST))
_SMALLEST_SCALE = tl.constexpr(int8.SMALLEST_SCALE)
# Adding this to a small float rounds it, ties to even, and leaves the integer in the lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)
# Float rows are scaled to peak just above this: clear of float16's overflow, and far from its underflow.
_FLOAT_PEAK = tl.constexpr(2.0**14)


@triton.jit
def _butterflies(values: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """The sum and the difference of each two channels that lie `DISTANCE` apart."""
    pairs = tl.reshape(values, (values.numel // (2 * DISTANCE), 2, DISTANCE))
    # A wrapping sum less one term is exactly the other, and compiles to at most a warp shuffle.
    bits = pairs.to(tl.uint32, bitcast=True)
    partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]
    return tl.reshape(tl.fma(pairs, tl.broadcast_to(signs, pairs.shape), partners), values.shape)


@triton.jit
def _transformed(
    x_rows: tl.tensor,
    channel_stride: tl.tensor,
    shift: tl.tensor,
    multiplier: tl.tensor,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """`Transform.of_input` for some channels of some rows."""
    inside = channel < WIDTH
    values = tl.load(x_rows + channel.to(tl.int64) * channel_stride, inside, 0.0).to(tl.float32)
    values = (values - tl.load(shift + channel, inside, 0.0)) * tl.load(multiplier + channel, inside, 0.0)
    for stage in tl.static_range(STAGES):
        values = _butterflies(values, 1 << stage)
    return values


@triton.jit
def _peak_bits(values: tl.tensor) -> tl.tensor:
    # Magnitudes order as their bits do, and as integers the maximum keeps a NaN.
    return tl.max(values.to(tl.int32, bitcast=True) & _MAGNITUDE_BITS, 1, keep_dims=True)


@triton.jit
def _scale_for(peak_bits: tl.tensor, input_scale: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    peak = peak_bits.to(tl.float32, bitcast=True)
    if not ROUNDS:
        # A power of two, so that dividing by it loses nothing.
        power = (peak_bits & _EXPONENT_BITS).to(tl.float32, bitcast=True)
        scale = tl.maximum(power * (1 / _FLOAT_PEAK), _SMALLEST_SCALE)
    elif input_scale is None:
        scale = tl.maximum(tl.div_rn(peak, _LARGEST), _SMALLEST_SCALE)
    else:
        scale = tl.load(input_scale)
    return tl.where(peak_bits < _EXPONENT_BITS, scale, peak - peak)


@triton.jit
def _in_steps(values: tl.tensor, scale: tl.tensor, ROUNDS: tl.constexpr) -> tl.tensor:
    if ROUNDS:
        steps = tl.minimum(tl.maximum(tl.div_rn(values, scale), _SMALLEST), _LARGEST)
        steps = (steps + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        steps = values * tl.div_rn(1.0, scale)
    return steps


@triton.jit(do_not_specialize=["rows"])
def prepare_rows(
    x: tl.tensor,
    row_stride: tl.tensor,
    channel_stride: tl.tensor,
    shift: tl.tensor,
    multiplier: tl.tensor,
    input_scale: tl.tensor,
    prepared: tl.tensor,
    row_scale: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    STAGES: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Fill `prepared` and `row_scale`, whose product is the transformed `x`. The twin is `reference.round_rows`.

    The Hadamard block is `2 ** STAGES`. Only an int8 `prepared` is rounded to the grid.
    """
    ROUNDS: tl.constexpr = prepared.dtype.element_ty == tl.int8
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    x_rows = x + tl.minimum(row, rows - 1) * row_stride
    lane = tl.arange(0, CHUNK)[None, :]

    peak_bits = tl.zeros((ROWS, 1), tl.int32)
    values = tl.zeros((ROWS, CHUNK), tl.float32)
    for first in range(0, PADDED, CHUNK):
        values = _transformed(x_rows, channel_stride, shift, multiplier, first + lane, WIDTH, STAGES)
        peak_bits = tl.maximum(peak_bits, _peak_bits(values))
    scale = _scale_for(peak_bits, input_scale, ROUNDS)
    tl.store(row_scale + row, scale, row < rows)

    for first in range(0, PADDED, CHUNK):
        channel = first + lane
        if PADDED > CHUNK:  # Otherwise the row is still in registers.
            values = _transformed(x_rows, channel_stride, shift, multiplier, channel, WIDTH, STAGES)
        tl.store(prepared + row * PADDED + channel, _in_steps(values, scale, ROUNDS), (row < rows) & (channel < PADDED))
