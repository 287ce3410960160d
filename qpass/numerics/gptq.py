"""GPTQ (Frantar et al., 2022): round one input channel at a time, and push its error onto those still to come."""

import torch
from torch import Tensor

from qpass.numerics import int8

_BLOCK = 64
_LEAST_DAMPING = 0.01


def round_weight(weight: Tensor, scale: Tensor, hessian: Tensor, rows_seen: int) -> Tensor:
    """Codes, in float, for `weight` with a column of row scales."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    feedback = _error_feedback(_damped(hessian, rows_seen)[order][:, order])
    # Channels first, so that each one is contiguous.
    steps = (weight / scale).T[order].contiguous()
    for first in range(0, len(steps), _BLOCK):
        last = first + _BLOCK
        block, within = steps[first:last], feedback[first:last, first:last]
        errors = torch.empty_like(block)
        for i, channel in enumerate(block):
            codes = channel.round().clamp_(-int8.LARGEST, int8.LARGEST)
            torch.sub(channel, codes, out=errors[i])
            channel.copy_(codes)
            block[i + 1 :].addr_(within[i, i + 1 :], errors[i], alpha=-1)
        steps[last:].addmm_(feedback[first:last, last:].T, errors, alpha=-1)
    return steps[order.argsort()].T.contiguous()


def _damped(hessian: Tensor, rows_seen: int) -> Tensor:
    """Shrunk toward the identity, which means rounding to nearest, as far as sampling noise could explain it.

    The strength is the oracle approximating shrinkage of Chen et al. (2010).
    """
    width = len(hessian)
    hessian = hessian / hessian.diagonal().mean().clamp(min=1e-30)
    squares = hessian.square().sum().item()
    structure = (rows_seen + 1) * (squares - width)
    shrinkage = min(1.0, max(_LEAST_DAMPING, (squares + width**2) / structure)) if structure > 0 else 1.0
    hessian *= 1 - shrinkage
    hessian.diagonal().add_(shrinkage)
    return hessian


def _error_feedback(hessian: Tensor) -> Tensor:
    """Row `i` says how later channels make up for an error in channel `i`: the inverse's Cholesky factor, scaled."""
    upper = torch.linalg.cholesky(hessian.double().flip(0, 1)).flip(0, 1).float()
    inverse = torch.linalg.solve_triangular(upper, torch.eye(len(upper)).to(upper), upper=True)
    return inverse / inverse.diagonal()[:, None]
