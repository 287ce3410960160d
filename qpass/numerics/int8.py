"""The symmetric 8-bit grid."""

import torch
from torch import Tensor

LARGEST = 127
SMALLEST = -128
# An all-zero row still needs a scale that can be divided by.
SMALLEST_SCALE = 1e-30
# The widest product whose sum of codes fits an int32.
MAX_WIDTH = 2**17


def scale_for(peak: Tensor) -> Tensor:
    """The float32 step that puts `peak` on the last code."""
    return (peak.float() / LARGEST).clamp(min=SMALLEST_SCALE)


def row_scales(values: Tensor) -> Tensor:
    """One step for each row, as a column."""
    return scale_for(values.abs().amax(-1, keepdim=True))


def round_to_grid(values: Tensor, scale: Tensor) -> Tensor:
    """The nearest codes, ties to even, still in float."""
    return torch.round(values / scale).clamp(SMALLEST, LARGEST)


def snap(values: Tensor, scale: Tensor | None = None) -> Tensor:
    """The values that the codes stand for; each row has its own scale unless one is given."""
    scale = row_scales(values) if scale is None else scale
    return round_to_grid(values, scale) * scale
