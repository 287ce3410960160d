"""The grids of activations: a scale for each token or one for all, 2 to 8 bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from qpass.numerics.int8 import SMALLEST_SCALE

_HALF_A_STEP = 0.501  # With room for float error.


class ActivationGrid(NamedTuple):
    """Codes have their zero point taken off, which leaves an asymmetric grid of up to 7 bits inside an int8."""

    bits: int = 8
    symmetric: bool = True
    clip: Tensor | None = None  # The share of a row's range that its grid covers; all of it by default.
    scale: Tensor | None = None  # Fixed, for a symmetric grid; otherwise each row finds its own.

    @property
    def largest(self) -> int:
        """The steps from zero to a row's peak; on an asymmetric grid, from its lowest value to its highest."""
        return 2 ** (self.bits - self.symmetric) - 1

    def scale_for(self, reach: Tensor) -> Tensor:
        return (reach / self.largest).clamp(min=SMALLEST_SCALE)

    def round(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Codes, still in float, and a column of scales. Ties go to even. A row that is not finite has a NaN scale."""
        low, high = rows.amin(-1, keepdim=True).clamp(max=0), rows.amax(-1, keepdim=True).clamp(min=0)
        if self.clip is not None:
            low, high = low * self.clip, high * self.clip
        reach = high.maximum(-low) if self.symmetric else high - low
        scale = (self.scale_for(reach) if self.scale is None else self.scale) + 0 * reach
        steps = torch.round(rows / scale)
        if self.symmetric:
            return steps.clamp(-self.largest - 1, self.largest), scale
        lowest = torch.round(low / scale)
        return steps.clamp(lowest, lowest + self.largest), scale

    def clipped(self, rows: Tensor) -> Tensor:
        """Whether each value lies beyond the grid, so that it does not get its nearest step."""
        codes, scale = self.round(rows)
        return (rows / scale - codes).abs() > _HALF_A_STEP

    def snap(self, rows: Tensor) -> Tensor:
        """The values that the codes stand for."""
        codes, scale = self.round(rows)
        return codes * scale
