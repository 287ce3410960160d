"""What every kernel is given about a site."""

from typing import NamedTuple

from torch import Tensor

from qpass.numerics.transform import Transform


class Operands(NamedTuple):
    """A site's packed weights and the treatment of its input. All but `codes` are contiguous float32."""

    codes: Tensor  # int8, plain or tiled (see `numerics.packing`); float32 when a recipe switches rounding off
    scale: Tensor  # [outputs]
    offset: Tensor  # [outputs]: the float weight times `shift`, which puts back what the shift took out
    shift: Tensor  # [inputs]
    multiplier: Tensor  # [inputs]
    input_scale: Tensor | None  # [1] for a static site; otherwise each row finds its own
    block: int  # of the Hadamard transform: 1 for none, or 16 to 128
    rounds_input: bool

    @property
    def transform(self) -> Transform:
        return Transform(self.shift, self.multiplier, self.block)
