"""What every kernel is given about a site."""

from typing import NamedTuple

from torch import Tensor, device

from qpass.numerics.activations import ActivationGrid
from qpass.numerics.transform import Transform


class Operands(NamedTuple):
    """A site's packed weights and the treatment of its input. Tensors come first, and are contiguous.

    `codes` and `groups` are plain or tiled (see `numerics.packing`). The other tensors are float32.
    """

    codes: Tensor  # int8; uint8, packed, with `groups`; float32 when a recipe switches rounding off
    scale: Tensor  # [outputs]
    offset: Tensor | None  # [outputs]: the float weight times `shift`, which puts back what the shift took out
    shift: Tensor | None  # [inputs]; None, and `offset` too, where the input is not centred
    multiplier: Tensor  # [inputs]
    input_scale: Tensor | None = None  # [1] for a static site; otherwise each row finds its own
    input_clip: Tensor | None = None  # [1]: the share of a row's range that its own scale covers
    groups: Tensor | None = None  # [outputs, groups]: the words of `numerics.groups`
    block: int = 1  # of the Hadamard transform: 1 for none, or 16 to 128
    input_bits: int = 8  # 0 where the input stays float
    input_symmetric: bool = True
    bits: int = 8
    group_size: int = 0  # a multiple of `packing.RUN`; 0 without `groups`

    @property
    def rounds_input(self) -> bool:
        return self.input_bits > 0

    @property
    def transform(self) -> Transform:
        return Transform(self.shift, self.multiplier, self.block)

    @property
    def input_grid(self) -> ActivationGrid:
        return ActivationGrid(self.input_bits, self.input_symmetric, self.input_clip, self.input_scale)

    def to(self, place: device) -> "Operands":
        return Operands._make(part.to(place).contiguous() if isinstance(part, Tensor) else part for part in self)


TENSOR_FIELDS = Operands._fields.index("block")

# Kernels know a function by its place here.
FUNCTIONS = ("identity", "rms_norm", "layer_norm", "silu", "gelu", "gelu_tanh", "relu")


class Fused(NamedTuple):
    """What a kernel does around its product: `product(function(x) * factor + addend) + residual`, all in float32."""

    factor: Tensor | None = None  # [inputs] for a norm's gain; or the shape of `x`, for a gated activation
    addend: Tensor | None = None  # [inputs]: a norm's bias
    residual: Tensor | None = None  # the shape of the result
    function: str = "identity"
    epsilon: float = 0.0  # of a norm
