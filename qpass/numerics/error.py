"""The error that rounding leaves at a site's output, measured on a sample: what every choice is judged by."""

import torch
from torch import Tensor

from qpass.numerics.activations import ActivationGrid
from qpass.numerics.transform import Transform
from qpass.numerics.weights import WeightGrid

_WEIGHT_ROWS = 256


class OutputError:
    def __init__(self, rows: Tensor, importance: Tensor, weight: Tensor) -> None:
        self._rows, self._importance = rows, importance
        self._weight = weight[:: -(-len(weight) // _WEIGHT_ROWS)].float()

    def peak(self, transform: Transform) -> Tensor:
        return transform.of_input(self._rows).abs().max()

    def __call__(self, transform: Transform, weights: WeightGrid | None, inputs: ActivationGrid | None) -> float:
        """The squared error, with each side that has a grid rounded to nearest."""
        rows, weight = transform.of_input(self._rows), transform.of_weight(self._weight)
        rounded_rows = rows if inputs is None else inputs.snap(rows)
        rounded_weight = weight if weights is None else weights.snap(weight)
        error = torch.addmm(rows @ weight.T, rounded_rows, rounded_weight.T, alpha=-1)
        return (error.double().square().sum(-1) @ self._importance.double()).item()
