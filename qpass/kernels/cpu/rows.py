"""The prologue: shift, scale, rotate and round one row of activations."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qpass.kernels.cpu.vectors import F32, call, shuffle
from qpass.numerics.int8 import SMALLEST_SCALE

_SIGN = -(2**31)


@intrinsic(prefer_literal=True)
def _hadamard_block(typing: Any, values: Any, first: Any, block: Any) -> Any:
    """The butterflies of one block, on one long vector that LLVM splits into registers."""
    size = block.literal_value
    vector = ir.VectorType(F32, size)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]) -> None:
        data = context.make_array(values)(context, builder, arguments[0]).data
        pointer = builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer())
        lanes = builder.load(pointer, align=4)
        for distance in (1 << stage for stage in range(size.bit_length() - 1)):
            partners = shuffle(builder, lanes, [lane ^ distance for lane in range(size)])
            signs = vector([-1.0 if lane & distance else 1.0 for lane in range(size)])
            lanes = call(builder, f"llvm.fmuladd.v{size}f32", vector, lanes, signs, partners)
        builder.store(lanes, pointer, align=4)

    return types.void(values, types.int64, block), generate


@numba.njit(error_model="numpy")
def transform_row(values: np.ndarray, shift: np.ndarray, multiplier: np.ndarray, block: int) -> None:
    """In place. `values` has the padded width, and its padding is set here. `shift` may be empty."""
    for i in range(len(shift)):
        values[i] -= shift[i]
    for i in range(len(multiplier)):
        values[i] *= multiplier[i]
    padding = values[len(multiplier) :]
    for i in range(len(padding)):
        padding[i] = 0
    rotate_row(values, len(multiplier), block)


@numba.njit(error_model="numpy")
def rotate_row(values: np.ndarray, width: int, block: int) -> None:
    if block == 1:
        return
    for first in range(0, width, block):
        if block == 128:
            _hadamard_block(values, first, 128)
        elif block == 64:
            _hadamard_block(values, first, 64)
        elif block == 32:
            _hadamard_block(values, first, 32)
        else:
            _hadamard_block(values, first, 16)


@numba.njit(error_model="numpy")
def round_row(values: np.ndarray, bits: int, symmetric: int, clip: np.float32, static_scale: np.float32) -> np.float32:
    """In place; returns the scale. The twin is `ActivationGrid.round`. A `static_scale` of zero means none."""
    # Magnitudes order as their bits do, and as integers the maximum vectorizes and keeps a NaN.
    above_bits, below_bits = np.int32(0), np.int32(0)
    for i in range(len(values)):
        value_bits = np.float32(values[i]).view(np.int32)
        above_bits = max(above_bits, value_bits)
        below_bits = max(below_bits, np.int32(value_bits ^ _SIGN))
    above, below = np.int32(above_bits).view(np.float32) * clip, np.int32(below_bits).view(np.float32) * clip
    reach = max(above, below) if symmetric else above + below
    if not (np.isfinite(above) and np.isfinite(below) and np.isfinite(reach)):
        for i in range(len(values)):
            values[i] = 0
        return np.float32(np.nan)

    largest = np.float32((1 << bits - symmetric) - 1)
    scale = static_scale if static_scale else max(reach / largest, np.float32(SMALLEST_SCALE))
    lowest = -largest - np.float32(1) if symmetric else np.rint(-below / scale)
    highest = largest if symmetric else lowest + largest
    for i in range(len(values)):
        steps = values[i] / scale
        steps = steps if steps < highest else highest
        values[i] = np.rint(steps if steps > lowest else lowest)
    return scale
