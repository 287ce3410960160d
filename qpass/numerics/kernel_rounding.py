"""GPTQ between the positions of each small kernel, where a whole patch is too wide for it or is split into groups.

Neighbouring pixels are alike in every channel, so one small Hessian serves all the kernels of a layer.
"""

from torch import Tensor

from qpass.numerics import int8
from qpass.numerics.rounding import Channels, Rounded
from qpass.numerics.weights import WeightGrid


def round_kernels(weight: Tensor, grid: WeightGrid, positions: Channels) -> Rounded:
    """`weight` is [outputs, kernel positions x channels], and `grid` has plain codes."""
    assert positions.feedback is not None and grid.word is None
    scale = grid.row_scales(weight)
    values = (weight / scale).unflatten(1, (len(positions.order), -1))[:, positions.order]
    for index, shares in enumerate(positions.feedback):
        levels = values[:, index].round().clamp_(-int8.LARGEST, int8.LARGEST)
        values[:, index + 1 :] -= shares[index + 1 :, None] * (values[:, index] - levels)[:, None]
        values[:, index] = levels
    levels = values[:, positions.order.argsort()].flatten(1)
    return Rounded(grid.stored(levels, words=levels.new_empty(0)), scale.flatten(), None)
