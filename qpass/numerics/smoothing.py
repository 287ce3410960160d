"""What to divide each input channel by, to move an activation's large channels into the weights."""

import torch
from torch import Tensor

# A channel that was quiet in calibration may not be later, so each counts as at least this share of the typical one.
_FLOOR = 0.1


def channel_scales(activation_size: Tensor, weight_size: Tensor, strength: float, rows_seen: int) -> Tensor:
    """SmoothQuant. At strength 1 the activations come out level; at 0, the weights."""
    floor = max(_FLOOR, 3 / rows_seen**0.5)  # A few rows say little about any one channel.
    logs = strength * _floored(activation_size, floor).log() - (1 - strength) * _floored(weight_size, _FLOOR).log()
    return (logs - logs.mean()).exp()


def awq_scales(mean_magnitude: Tensor, strength: float, rows_seen: int) -> Tensor:
    """AWQ, which looks at the activations alone."""
    return channel_scales(mean_magnitude, torch.ones_like(mean_magnitude), strength, rows_seen)


def levelling_scales(weight_size: Tensor) -> Tensor:
    """Those that give every column of the weight one size."""
    return channel_scales(torch.ones_like(weight_size), weight_size, 0, 1)


def _floored(size: Tensor, share: float) -> Tensor:
    live = size[size > 0]
    return torch.hypot(size, share * live.median()) if len(live) else torch.ones_like(size)
