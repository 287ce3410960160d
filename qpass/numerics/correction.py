"""Moving a weight so that, from the input that the rounded layers before give it, it comes nearer the float output.

The idea is QEP's and GPTAQ's. A fit on few rows is mostly noise, so here
each output takes only the share of its fit on which two halves of the data agree.
"""

import torch
from torch import Tensor

_ROWS_A_TURN = 512
# In median errors.
_LARGEST_ERROR = 3


class Drift:
    """How the error of a layer's input, and of the stream that its output joins, goes with that input."""

    def __init__(self, weight: Tensor, joins_stream: bool) -> None:
        self._weight = weight
        # Errors are kept on whichever side of the weight takes less work.
        self._at_output = joins_stream or 2 * len(weight) < weight.shape[1]
        self._halves = weight.new_zeros(2, weight.shape[0 if self._at_output else 1], weight.shape[1])
        self._rows = [0, 0]

    def update(self, rows: Tensor, errors: Tensor, stream_errors: Tensor | None) -> None:
        """All come multiplied by the root of each row's weight, as the Hessian's did."""
        if self._at_output:
            errors = errors @ self._weight.T if stream_errors is None else stream_errors.addmm(errors, self._weight.T)
        # The error of a massive token dwarfs all others, and a weight that chased it would be ruined for the rest.
        sizes = errors.norm(dim=-1, keepdim=True)
        cap = _LARGEST_ERROR * sizes.where(sizes > 0, torch.nan).nanmedian()
        errors = errors * (cap / sizes).nan_to_num(1).clamp(max=1)
        for some, theirs in zip(rows.split(_ROWS_A_TURN), errors.split(_ROWS_A_TURN), strict=True):
            half = int(self._rows[1] < self._rows[0])
            self._halves[half].addmm_(theirs.T, some)
            self._rows[half] += len(some)

    def corrected(self, factor: Tensor, strength: float | None) -> tuple[Tensor, float]:
        """The new weight, and the mean strength. `factor.T @ factor` is the Hessian's inverse.

        Without a `strength`, each output finds its own.
        """
        first, second = (self._halves if self._at_output else self._weight @ self._halves) @ factor.T
        whole = first + second
        if strength is None:
            balance = sum(self._rows) ** 2 / max(self._rows[0] * self._rows[1], 1)
            agreed = balance * (first * second).sum(-1, keepdim=True) / whole.square().sum(-1, keepdim=True)
            strengths = agreed.nan_to_num(0).clamp(0, 1)
        else:
            strengths = torch.full_like(whole[:, :1], strength)
        return self._weight.addmm(whole * strengths, factor), strengths.mean().item()
