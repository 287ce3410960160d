"""What a fused product does to a row before its transform: a norm or an activation."""

import numba
import numpy as np

from qpass.kernels.cpu import functions
from qpass.kernels.operands import FUNCTIONS

_RMS_NORM, _LAYER_NORM, _SILU, _GELU, _GELU_TANH, _RELU = map(
    FUNCTIONS.index, ("rms_norm", "layer_norm", "silu", "gelu", "gelu_tanh", "relu")
)
_silu, _gelu, _gelu_tanh, _relu = map(
    functions.for_numba, (functions.silu, functions.gelu, functions.gelu_tanh, functions.relu)
)


@numba.njit(error_model="numpy", fastmath={"reassoc"})
def _mean(values: np.ndarray, squares: bool) -> np.float32:
    total = np.float32(0)
    for i in range(len(values)):
        total += values[i] * values[i] if squares else values[i]
    return total / np.float32(len(values))


@numba.njit(error_model="numpy")
def apply_function(values: np.ndarray, function: int, epsilon: np.float32) -> None:
    """In place. The twin is the table in `reference`."""
    if function == _LAYER_NORM:
        mean = _mean(values, np.bool_(False))
        for i in range(len(values)):
            values[i] -= mean
    if function == _LAYER_NORM or function == _RMS_NORM:  # noqa: SIM109 (quicker for Numba to compile)
        scale = np.float32(1) / np.sqrt(_mean(values, np.bool_(True)) + epsilon)
        for i in range(len(values)):
            values[i] *= scale
    elif function == _SILU:
        for i in range(len(values)):
            values[i] = _silu(values[i])
    elif function == _GELU:
        for i in range(len(values)):
            values[i] = _gelu(values[i])
    elif function == _GELU_TANH:
        for i in range(len(values)):
            values[i] = _gelu_tanh(values[i])
    elif function == _RELU:
        for i in range(len(values)):
            values[i] = _relu(values[i])
