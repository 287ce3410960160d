"""The error that rounding leaves at a site's output, measured on a sample: what every choice is judged by."""

import torch
from torch import Tensor

from qpass.numerics import int8
from qpass.numerics.transform import Transform

_WEIGHT_ROWS = 256


class OutputError:
    def __init__(self, rows: Tensor, importance: Tensor, weight: Tensor) -> None:
        self._rows, self._importance = rows, importance
        self._weight = weight[:: -(-len(weight) // _WEIGHT_ROWS)].float()

    def peak(self, transform: Transform) -> Tensor:
        return transform.of_input(self._rows).abs().max()

    def __call__(self, transform: Transform, rounds_input: bool, input_scale: Tensor | None = None) -> float:
        """The squared error with weights rounded to nearest, and inputs too if asked: by row, or on `input_scale`."""
        rows, weight = transform.of_input(self._rows), transform.of_weight(self._weight)
        rounded_rows = int8.snap(rows, input_scale) if rounds_input else rows
        error = torch.addmm(rows @ weight.T, rounded_rows, int8.snap(weight).T, alpha=-1)
        return (error.double().square().sum(-1) @ self._importance.double()).item()
