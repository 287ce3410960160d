"""Gradient descent over orthogonal matrices, by the Cayley transform of a skew-symmetric one."""

from collections.abc import Callable

import torch
from torch import Tensor

_STEPS = 150
# About how far one step turns a vector, in radians.
_ANGLE = 0.04


def learn_rotation(size: int, keeps_ones: bool, loss_of: Callable[[Tensor], Tensor], device: torch.device) -> Tensor:
    """A rotation that lowers `loss_of`, starting from none. With `keeps_ones` it leaves the all-ones vector alone."""
    free = torch.zeros(size, size, dtype=torch.float32, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([free], lr=_ANGLE / size**0.5, eps=1e-30)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEPS)
    with torch.enable_grad():
        for _ in range(_STEPS):
            optimizer.zero_grad()
            loss_of(_rotation(free, keeps_ones)).backward()
            optimizer.step()
            schedule.step()
    return _rotation(free.detach().cpu().double(), keeps_ones).float()


def _rotation(free: Tensor, keeps_ones: bool) -> Tensor:
    skew = (free - free.T) / 4
    if keeps_ones:
        skew = skew - skew.mean(0, keepdim=True) - skew.mean(1, keepdim=True)
    identity = torch.eye(len(free)).to(free)
    return torch.linalg.solve(identity - skew, identity + skew)
