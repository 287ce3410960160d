"""The innermost loop of rounding: a block of channels, one after the other, on several trial grids for each row.

Each channel waits for the one before, so in torch this would be thousands of tiny operations.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Trials side by side, few enough that a block of their errors stays in the cache.
_LANES = 256


def losses(values: Tensor, grids: Tensor, importance: Tensor, feedback: Tensor | None) -> Tensor:
    """The weighted squared error of each trial, `[trials, rows]`. See `round_block`; `grids` is `[4, trials, rows]`."""
    return _run(values, grids, importance, feedback, 0)[0]


def round_block(values: Tensor, grid: Tensor, feedback: Tensor | None) -> tuple[Tensor, Tensor]:
    """The levels of `values`, `[channels, rows]`, and each one's error when its turn came.

    `grid` is each row's `WeightGrid.limits`. Row `i` of `feedback` is the share of error `i` that later channels lose.
    """
    return _run(values, grid[:, None], values.new_zeros(len(values)), feedback, len(values))[1:]


def _run(
    values: Tensor, grids: Tensor, importance: Tensor, feedback: Tensor | None, kept: int
) -> tuple[Tensor, Tensor, Tensor]:
    given = values, grids, importance, values[:0] if feedback is None else feedback
    loss, levels, errors = _compiled()(*(tensor.cpu().contiguous().numpy() for tensor in given), kept)
    device = values.device
    return torch.from_numpy(loss).to(device), torch.from_numpy(levels).to(device), torch.from_numpy(errors).to(device)


@functools.cache
def _compiled() -> Any:
    import numba  # Slow to import, and rounding int8 to nearest does without it.

    return numba.njit(cache=True, error_model="numpy", fastmath={"contract"})(_round)


def _round(
    values: np.ndarray, grids: np.ndarray, importance: np.ndarray, feedback: np.ndarray, kept: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    (channels, rows), trials, feeds = values.shape, grids.shape[1], len(feedback) > 0
    loss = np.empty((trials, rows), np.float32)
    levels, errors = np.empty((kept, rows), np.float32), np.empty((kept, rows), np.float32)
    for first in range(0, rows, _LANES // trials):
        count = min(_LANES // trials, rows - first)
        lanes = trials * count
        grid = grids[:, :, first : first + count].copy().reshape(4, lanes)
        step, origin, low, high = grid[0], grid[1], grid[2], grid[3]
        value, level, total = np.empty(lanes, np.float32), np.empty(lanes, np.float32), np.zeros(lanes, np.float32)
        earlier = np.empty((channels if feeds else 1, lanes), np.float32)
        for channel in range(channels):
            source = values[channel, first : first + count]
            for trial in range(trials):
                target = value[trial * count :]
                for row in range(count):
                    target[row] = source[row]
            for before in range(channel if feeds else 0):
                share, error = feedback[before, channel], earlier[before]
                for lane in range(lanes):
                    value[lane] -= share * error[lane]
            for lane in range(lanes):
                code = np.rint((value[lane] + origin[lane]) / step[lane])
                code = code if code > low[lane] else low[lane]
                code = code if code < high[lane] else high[lane]
                level[lane] = code * step[lane] - origin[lane]
            weight, error = importance[channel], earlier[channel if feeds else 0]
            for lane in range(lanes):
                error[lane] = value[lane] - level[lane]
                total[lane] += weight * error[lane] * error[lane]
            for row in range(count if kept else 0):
                levels[channel, first + row], errors[channel, first + row] = level[row], error[row]
        loss[:, first : first + count] = total.reshape(trials, count)
    return loss, levels, errors
