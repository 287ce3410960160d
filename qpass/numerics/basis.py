"""What a fold does to one tensor, as data, so that it can be done again to the float original."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from qpass.numerics import hadamard


class Change(NamedTuple):
    factor: Tensor  # A scale for each channel, or one orthogonal matrix for every block of channels.
    axis: int = -1
    offset: float = 0.0  # The model adds this to the tensor before it uses it.
    channels: Tensor | None = None  # Those that a matrix turns, if not all.

    def of(self, value: Tensor) -> Tensor:
        value, factor = (value.float() + self.offset).movedim(self.axis, -1), self.factor.to(value.device)
        if factor.ndim == 1:
            value *= factor
        elif self.channels is None:
            value = hadamard.multiply_blocks(value, factor)
        else:
            value[..., self.channels] = hadamard.multiply_blocks(value[..., self.channels], factor)
        return value.movedim(-1, self.axis) - self.offset

    def input_before(self, rows: Tensor) -> Tensor:
        """From the input of a weight that was changed along its inputs, the input that it used to have."""
        factor = self.factor.to(rows.device)
        return rows * factor if factor.ndim == 1 else hadamard.multiply_blocks(rows, factor.T)


def changed(value: Tensor, changes: Iterable[Change]) -> Tensor:
    """A new tensor in the dtype of `value`."""
    result = value.detach()
    for change in changes:
        result = change.of(result)
    return result.to(value.dtype).contiguous()
