"""The prologue: shift, scale, rotate and round one row of activations."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qpass.kernels.cpu.isa import F32, call, shuffle
from qpass.numerics.int8 import LARGEST, SMALLEST, SMALLEST_SCALE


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
    """In place. `values` has the padded width, and its padding is set here."""
    for i in range(len(shift)):
        values[i] = (values[i] - shift[i]) * multiplier[i]
    for i in range(len(shift), len(values)):
        values[i] = 0
    if block == 1:
        return
    for first in range(0, len(values), block):
        if block == 128:
            _hadamard_block(values, first, 128)
        elif block == 64:
            _hadamard_block(values, first, 64)
        elif block == 32:
            _hadamard_block(values, first, 32)
        else:
            _hadamard_block(values, first, 16)


@numba.njit(error_model="numpy")
def round_row(values: np.ndarray, static_scale: np.float32, codes: np.ndarray) -> tuple[np.float32, np.int32]:
    """Fill `codes`; return the row's scale and the sum of its codes. A `static_scale` of zero means none."""
    # Magnitudes order as their bits do, and as integers the maximum vectorizes and keeps a NaN.
    peak_bits = np.int32(0)
    for i in range(len(values)):
        peak_bits = max(peak_bits, np.int32(np.float32(values[i]).view(np.int32) & 0x7FFFFFFF))
    peak = np.int32(peak_bits).view(np.float32)
    if not np.isfinite(peak):
        return np.float32(np.nan), np.int32(0)

    scale = static_scale if static_scale else max(peak / np.float32(LARGEST), np.float32(SMALLEST_SCALE))
    total = np.int32(0)
    for i in range(len(values)):
        steps = values[i] / scale
        steps = steps if steps < np.float32(LARGEST) else np.float32(LARGEST)
        steps = steps if steps > np.float32(SMALLEST) else np.float32(SMALLEST)
        code = np.int32(np.rint(steps))
        codes[i] = code
        total = np.int32(total + code)
    return scale, total
