"""The change of basis that a site applies to its input before rounding it."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qpass.numerics import hadamard, packing


class Transform(NamedTuple):
    """`hadamard(pad((x - shift) * multiplier))`, in float32. The weights carry its inverse."""

    shift: Tensor | None
    multiplier: Tensor
    block: int

    @classmethod
    def identity(cls, width: int, device: torch.device) -> "Transform":
        return cls(None, torch.ones(width, device=device).float(), 1)

    def of_input(self, rows: Tensor) -> Tensor:
        return self._mix(self._scaled(rows))

    def lengths(self, rows: Tensor) -> Tensor:
        """Those of the transformed rows."""
        return self._scaled(rows).norm(dim=-1) * self.block**0.5

    def of_weight(self, weight: Tensor) -> Tensor:
        """The weight that gives `(x - shift) @ weight.T` from the transformed input."""
        return self._mix(weight.float() / (self.multiplier * self.block))

    def original_weight(self, transformed: Tensor) -> Tensor:
        """The inverse of `of_weight`."""
        return hadamard.transform(transformed, self.block)[..., : len(self.multiplier)] * self.multiplier

    def original_input(self, transformed: Tensor) -> Tensor:
        """The inverse of `of_input`."""
        rows = hadamard.transform(transformed, self.block)[..., : len(self.multiplier)] / (self.multiplier * self.block)
        return rows if self.shift is None else rows + self.shift

    def _scaled(self, rows: Tensor) -> Tensor:
        return (rows.float() if self.shift is None else rows.float() - self.shift) * self.multiplier

    def _mix(self, values: Tensor) -> Tensor:
        width = values.shape[-1]
        if padding := packing.padded(width) - width:
            values = F.pad(values, (0, padding))
        return hadamard.transform(values, self.block)
