"""The norms and activations that the prologue applies as it loads. The twin is `reference.fused_input`."""

import math

import triton
import triton.language as tl

_ROOT_HALF = tl.constexpr(math.sqrt(0.5))
_TANH_SLOPE = tl.constexpr(math.sqrt(2 / math.pi))


@triton.jit
def load_channels(rows: tl.tensor, stride: tl.tensor, channel: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(rows + channel.to(tl.int64) * stride, channel < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 0, keep_dims=True), 2, keep_dims=True)


@triton.jit
def statistics(
    x_rows: tl.tensor,
    stride: tl.tensor,
    lane: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """What a norm takes off each row, and then multiplies it by. The compiler loads a row of one chunk only once."""
    mean, inverse = 0.0, 1.0
    if FUNCTION == "layer_norm":
        for first in tl.static_range(0, WIDTH, lane.numel):
            mean += _row_sum(load_channels(x_rows, stride, first + lane, WIDTH))
        mean = tl.div_rn(mean, WIDTH * 1.0)
    if FUNCTION == "layer_norm" or FUNCTION == "rms_norm":
        squares = 0.0
        for first in tl.static_range(0, WIDTH, lane.numel):
            centred = tl.where(first + lane < WIDTH, load_channels(x_rows, stride, first + lane, WIDTH) - mean, 0.0)
            squares += _row_sum(centred * centred)
        inverse = tl.div_rn(1.0, tl.sqrt_rn(squares * (1 / WIDTH) + tl.cast(epsilon, tl.float32)))
    return mean, inverse


@triton.jit
def load(
    x_rows: tl.tensor,
    stride: tl.tensor,
    gate_rows: tl.tensor,
    gate_stride: tl.tensor,
    norm: tl.tuple,
    channel: tl.tensor,
    WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr,
) -> tl.tensor:
    """`function(x) * gate` for some channels of some rows. `norm` is the result of `statistics`."""
    values = load_channels(x_rows, stride, channel, WIDTH)
    if FUNCTION == "layer_norm" or FUNCTION == "rms_norm":
        values = (values - norm[0]) * norm[1]
    elif FUNCTION == "silu":
        values *= tl.sigmoid(values)
    elif FUNCTION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * _ROOT_HALF)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u).
        values *= tl.sigmoid((values + 0.044715 * values * values * values) * (2 * _TANH_SLOPE))
    elif FUNCTION == "relu":
        values = tl.where(values < 0, 0.0, values)  # Unlike a maximum, it keeps a NaN.
    else:
        tl.static_assert(FUNCTION == "identity")
    if gate_rows is not None:
        values *= load_channels(gate_rows, gate_stride, channel, WIDTH)
    return values
