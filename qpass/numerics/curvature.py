"""Second moments of a layer's inputs, or of the gradients at its outputs: what an error in its weights costs."""

import math

import torch
from torch import Tensor

from qpass.numerics import hadamard

_LEAST_SHRINKAGE = 0.01
_ORDINARY = 0.98
_STRIPS, _NARROWEST_STRIP = 8, 144
# No channel's target is under this share of the typical one, so that errors are not piled on one that may wake up.
_FLOOR = 0.1
# With this many rows, a channel's own variance is trusted as much as the typical one.
_ROWS_FOR_A_VARIANCE = 100


class SecondMoments:
    """A weighted sum of rows' outer products. It does not grow with the rows seen."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, dtype=torch.float32, device=device)
        self._shares = torch.zeros(2, dtype=torch.float64, device=device)

    def update(self, rows: Tensor) -> None:
        """Each row comes multiplied by the root of its weight."""
        strip = _strip(len(self._upper))
        for first in range(0, len(self._upper), strip):  # The matrix is symmetric, so half of it will do.
            self._upper[first : first + strip, first:].addmm_(rows[:, first : first + strip].T, rows[:, first:])
        shares = rows.norm(dim=-1).double().square()
        # A few giant rows add their own directions, and take nothing from what the rest tell.
        if len(shares := shares[shares > 0]):
            shares = shares.clamp(max=shares.kthvalue(math.ceil(_ORDINARY * len(shares))).values)
            self._shares += torch.stack([shares.sum(), shares.square().sum()])

    @property
    def rows(self) -> float:
        """How many rows of equal weight would tell as much."""
        return (self._shares[0] ** 2 / self._shares[1].clamp(min=1e-300)).item()

    def damped(self, caution: float, block: int = 1) -> Tensor:
        """The matrix, plus as much of its own diagonal as its sampling noise calls for.

        The diagonal is taken before the Hadamard transform of `block`, where channels are nearest to independent. With
        `caution` rows for each channel, it counts as much as the matrix. It counts for more where noise could explain
        the correlations (the oracle approximating shrinkage of Chen et al., 2010).
        """
        upper = self._upper.triu()
        matrix = _both_sides(upper + upper.triu(1).T, block) / block**2
        width, rows, variances = len(matrix), self.rows, matrix.diagonal()
        is_live = variances > 1e-6 * variances.median().clamp(min=1e-30)
        if not is_live.any():
            return torch.eye(width).to(matrix)
        typical, live = variances[is_live].median(), int(is_live.sum())
        deviations = variances.where(is_live, torch.inf).sqrt()
        squares = (matrix / deviations / deviations[:, None]).square().sum().item()
        noise = (squares + live**2) / max((rows + 1) * (squares - live), 1e-9)
        shrinkage = min(max(_LEAST_SHRINKAGE, noise, caution * width / (caution * width + rows)), 0.999)

        trust = rows / (rows + _ROWS_FOR_A_VARIANCE)
        target = (trust * variances + (1 - trust + _FLOOR) * typical).where(is_live, typical)
        variances += shrinkage / (1 - shrinkage) * target
        return _both_sides(matrix, block)


def _strip(width: int) -> int:
    return max(_NARROWEST_STRIP, width // _STRIPS)


def _both_sides(matrix: Tensor, block: int) -> Tensor:
    return hadamard.transform(hadamard.transform(matrix, block).T, block).contiguous()


def inverse_factor(matrix: Tensor) -> Tensor:
    """The upper triangular `U` for which `U.T @ U` is the inverse of a positive definite matrix."""
    scale = matrix.diagonal().mean()
    # In float64 where there is one, since a rotation leaves a wide range of variances in every entry.
    exact = matrix.cpu() if matrix.is_mps else matrix
    upper = torch.linalg.cholesky(exact.double().flip(0, 1) / scale.item()).flip(0, 1).to(matrix)
    inverse, strip = torch.eye(len(upper)).to(upper), _strip(len(upper))
    for first in range(0, len(upper), strip):  # A solver would not know that the result is triangular too.
        last = first + strip
        columns = inverse[:last, first:last]
        columns.copy_(torch.linalg.solve_triangular(upper[:last, :last], columns, upper=True))
    return inverse / scale.sqrt()
