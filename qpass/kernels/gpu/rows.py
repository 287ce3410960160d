"""The prologue: apply a fused norm or activation, then shift, scale, rotate and round rows of activations.

Values are held as `[4, rows, channels / 4]`, where the first axis counts the runs of each 128 channels. Triton then
gives a thread 8 channels of each of four runs, so that five of the Hadamard's seven stages stay within a thread, and
so does `in_operand_order`.
"""

import triton
import triton.language as tl

from qpass.kernels.gpu import functions, ptx
from qpass.kernels.gpu.levels import in_operand_order
from qpass.kernels.gpu.tiles import MOST_SPLIT_TILES
from qpass.numerics import int8

_COUNTERS = tl.constexpr(MOST_SPLIT_TILES)
_SMALLEST_SCALE = tl.constexpr(int8.SMALLEST_SCALE)
# Adding this to a small float rounds it, ties to even, and leaves the integer in the lowest bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_MAGNITUDE_BITS = tl.constexpr(0x7FFFFFFF)
_SIGN_BIT = tl.constexpr(-(2**31))
# Float rows are scaled to peak just above this: clear of float16's overflow, and far from its underflow.
_FLOAT_PEAK = tl.constexpr(2.0**14)


@triton.jit
def _butterflies(values: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """The sum and the difference of each two elements that lie `DISTANCE` apart."""
    pairs = tl.reshape(values, (values.numel // (2 * DISTANCE), 2, DISTANCE))
    # A wrapping sum less one term is exactly the other, and compiles to at most a warp shuffle.
    bits = pairs.to(tl.uint32, bitcast=True)
    partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    signs = tl.where(tl.arange(0, 2) == 0, 1.0, -1.0)[None, :, None]
    return tl.reshape(tl.fma(pairs, tl.broadcast_to(signs, pairs.shape), partners), values.shape)


@triton.jit
def _load_vectors(
    gain: tl.tensor, addend: tl.tensor, shift: tl.tensor, multiplier: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What to take off each channel, and what to multiply it by. Four vectors would not fit the registers."""
    shifts = 0.0 if shift is None else tl.load(shift + channel, channel < WIDTH, 0.0)
    multipliers = tl.load(multiplier + channel, channel < WIDTH, 0.0)
    if addend is not None:
        shifts -= functions.load_channels(addend, 1, channel, WIDTH)
    if gain is not None:  # Then the shift comes second, since a gain may be zero.
        shifts *= multipliers
        multipliers *= functions.load_channels(gain, 1, channel, WIDTH)
    return shifts, multipliers


@triton.jit
def _transformed(values: tl.tensor, vectors: tl.tuple, HAS_GAIN: tl.constexpr, STAGES: tl.constexpr) -> tl.tensor:
    """`Transform.of_input` for some channels of some rows."""
    values = values * vectors[1] - vectors[0] if HAS_GAIN else (values - vectors[0]) * vectors[1]
    for stage in tl.static_range(STAGES):
        values = _butterflies(values, 1 << stage if stage < 5 else (values.numel // 4) << (stage - 5))
    return values


@triton.jit
def _row_maximum(bits: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(bits, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def _extend(above: tl.tensor, below: tl.tensor, values: tl.tensor, SYMMETRIC: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How far each row reaches from zero, as bits: positive floats order as those do, and their maximum keeps a NaN."""
    bits = values.to(tl.int32, bitcast=True)
    if SYMMETRIC:
        above = tl.maximum(above, _row_maximum(bits & _MAGNITUDE_BITS))
    else:
        above, below = tl.maximum(above, _row_maximum(bits)), tl.maximum(below, _row_maximum(bits ^ _SIGN_BIT))
    return above, below


@triton.jit
def _float_scale(peak_bits: tl.tensor) -> tl.tensor:
    """A power of two, so that dividing by it loses nothing."""
    power = (peak_bits & _EXPONENT_BITS).to(tl.float32, bitcast=True)
    return tl.maximum(power * (1 / _FLOAT_PEAK), _SMALLEST_SCALE) + 0 * power


@triton.jit
def _grid(
    above: tl.tensor,
    below: tl.tensor,
    input_scale: tl.tensor,
    input_clip: tl.tensor,
    BITS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's scale, and its lowest and highest code, as `ActivationGrid.round` finds them."""
    LARGEST: tl.constexpr = 2.0 ** (BITS - SYMMETRIC) - 1
    clip = 1.0 if input_clip is None else tl.load(input_clip)
    low = below.to(tl.float32, bitcast=True) * clip
    reach = above.to(tl.float32, bitcast=True) * clip + low
    scale = tl.maximum(tl.div_rn(reach, LARGEST), _SMALLEST_SCALE) if input_scale is None else tl.load(input_scale)
    scale += 0 * reach
    lowest = -LARGEST - 1 if SYMMETRIC else _ROUNDER - (tl.div_rn(low, scale) + _ROUNDER)
    return scale, lowest, LARGEST if SYMMETRIC else lowest + LARGEST


@triton.jit
def _codes(values: tl.tensor, scale: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    # Clamping first gives the same codes, and keeps the quotient small.
    steps = ptx.divide(tl.minimum(tl.maximum(values, lowest * scale), highest * scale), scale)
    return (steps + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _as_rows(values: tl.tensor, SHUFFLES: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = values.shape[1]
    runs = tl.permute(tl.reshape(values, (4, ROWS, values.shape[2] // 32, 4, 8)), (1, 2, 0, 3, 4))
    return in_operand_order(runs) if SHUFFLES else tl.reshape(runs, (ROWS, values.numel // ROWS))


@triton.jit(do_not_specialize=["rows"])
def prepare_rows(
    x: tl.tensor,
    row_stride: tl.tensor,
    channel_stride: tl.tensor,
    gate: tl.tensor,
    gate_row_stride: tl.tensor,
    gate_channel_stride: tl.tensor,
    gain: tl.tensor,
    addend: tl.tensor,
    epsilon: tl.tensor,
    shift: tl.tensor,
    multiplier: tl.tensor,
    input_scale: tl.tensor,
    input_clip: tl.tensor,
    prepared: tl.tensor,
    row_scale: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    FUNCTION: tl.constexpr,
    WIDTH: tl.constexpr,
    PREPARED: tl.constexpr,
    STAGES: tl.constexpr,
    BITS: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    SHUFFLES: tl.constexpr,
    ROWS: tl.constexpr,
    TURNS: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Fill `prepared` and `row_scale`, whose product is the transformed `x`. The twin is `reference.round_rows`.

    The Hadamard block is `2 ** STAGES`. Rows stay float where `BITS` is 0. A program takes `ROWS` rows at each of its
    `TURNS`, and loads for `IN_FLIGHT` of them at once. It also clears the `arrivals` of a split product. A fused factor
    is the `gate` if it is a matrix, and otherwise the `gain`.
    """
    ptx.let_next_start(OVERLAPS)
    if OVERLAPS and TURNS == 1:
        sector = tl.minimum(tl.arange(0, CHUNK // 8) * 8, WIDTH - 1)
        ptx.prefetch(multiplier + sector)
        if shift is not None:
            ptx.prefetch(shift + sector)
        if gain is not None:
            ptx.prefetch(gain + sector)
        if addend is not None:
            ptx.prefetch(addend + sector)
    ptx.wait_for_previous(OVERLAPS)
    if arrivals is not None:
        tl.store(arrivals + tl.arange(0, _COUNTERS), 0, tl.program_id(0) == 0)

    place = tl.arange(0, CHUNK // 4)[None, None, :]
    first_run = tl.max_contiguous(tl.multiple_of(place // 32 * 128 + place % 32, (1, 1, 8)), (1, 1, 8))
    lane = first_run + tl.arange(0, 4)[:, None, None] * 32
    vectors = _load_vectors(gain, addend, shift, multiplier, lane, WIDTH)
    for turn in tl.range(TURNS, num_stages=IN_FLIGHT):
        row = (tl.program_id(0).to(tl.int64) * TURNS + turn) * ROWS + tl.arange(0, ROWS)[:, None]
        read = tl.minimum(row, rows - 1)[None, :, :]
        x_rows = x + read * row_stride
        gate_rows = None if gate is None else gate + read * gate_row_stride
        norm = functions.statistics(x_rows, channel_stride, lane, epsilon, WIDTH, FUNCTION)
        above = tl.zeros((1, ROWS, 1), tl.int32)
        below = above
        values = tl.zeros((4, ROWS, CHUNK // 4), tl.float32)
        for first in range(0, PREPARED, CHUNK):
            if PREPARED > CHUNK:  # Otherwise they stay in registers from row to row.
                vectors = _load_vectors(gain, addend, shift, multiplier, first + lane, WIDTH)
            values = functions.load(
                x_rows, channel_stride, gate_rows, gate_channel_stride, norm, first + lane, WIDTH, FUNCTION
            )
            values = _transformed(values, vectors, gain is not None, STAGES)
            above, below = _extend(above, below, values, SYMMETRIC)
        if BITS:
            scale, lowest, highest = _grid(above, below, input_scale, input_clip, BITS, SYMMETRIC)
        else:
            scale = _float_scale(above)
        tl.store(row_scale + row[None, :, :], scale, row[None, :, :] < rows)

        for first in range(0, PREPARED, CHUNK):
            if PREPARED > CHUNK:
                vectors = _load_vectors(gain, addend, shift, multiplier, first + lane, WIDTH)
                values = functions.load(
                    x_rows, channel_stride, gate_rows, gate_channel_stride, norm, first + lane, WIDTH, FUNCTION
                )
                values = _transformed(values, vectors, gain is not None, STAGES)
            steps = _codes(values, scale, lowest, highest) if BITS else values * tl.div_rn(1.0, scale)
            channel = first + tl.arange(0, CHUNK)[None, :]
            steps = _as_rows(steps.to(prepared.dtype.element_ty), SHUFFLES)
            tl.store(prepared + row * PREPARED + channel, steps, (row < rows) & (channel < PREPARED))
