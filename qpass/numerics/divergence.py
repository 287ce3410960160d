"""The KL divergence between two models' predictions, and noise whose covariance is its curvature.

A row of outputs is the logits of one prediction. A lone output is the mean of a normal distribution of unit variance.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_ROWS_AT_ONCE = 16


def normalized(logits: Tensor) -> Tensor:
    """Log-probabilities in float32; a lone output stays as it is."""
    return logits.float() if logits.shape[-1] == 1 else logits.float().log_softmax(-1)


def kl(ours: Tensor, theirs: Tensor) -> Tensor:
    """KL(theirs || ours) for each `normalized` row."""
    if theirs.shape[-1] == 1:
        return (ours - theirs).square().sum(-1) / 2
    return (theirs - ours).mul_(theirs.exp()).masked_fill_(theirs == -math.inf, 0).sum(-1)


def signs(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randint(2, tuple(shape), generator=generator, dtype=torch.int8, device="cpu") * 2 - 1


def curvature_noise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Its covariance is `diag(p) - p p'`, as a sampled label's is, but it has no rare large values."""
    if logits.shape[-1] == 1:
        return signs(logits.shape, generator).to(logits)
    rows = logits.reshape(-1, logits.shape[-1])
    noise, classes = torch.empty_like(rows), rows.shape[1]
    # Drawing a sign for every logit is slow, so each row reads its own stretch of one sequence.
    drawn = signs([len(rows) + classes], generator).to(rows.device, torch.float32).unfold(0, classes, 1)
    for first in range(0, len(rows), _ROWS_AT_ONCE):
        chances = rows[first : first + _ROWS_AT_ONCE].float().softmax(-1)
        some = chances.sqrt().mul_(drawn[first : first + len(chances)])
        noise[first : first + len(chances)] = some.addcmul_(chances, some.sum(-1, keepdim=True), value=-1)
    return noise.view_as(logits)
