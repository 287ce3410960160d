"""A shortcut for the most common layer."""

from typing import Any

from torch import Tensor, nn

from qpass.nn import functions


class QuantizedLinear(nn.Linear):
    """`nn.Linear` without the round trip through torch's override machinery, which costs as much as a small product."""

    def forward(self, input: Tensor) -> Tensor:
        weight: Any = self.weight
        if isinstance(weight, functions.Packed):
            assert weight.qpass_signature  # Dynamo then guards this in place of the weight's fields.
            return functions.product(input, weight, self._parameters["bias"])
        return super().forward(input)  # The weight has been replaced, as by resizing a vocabulary.


def take_shortcut(module: nn.Module) -> None:
    """Changes the class in place, which keeps the module's hooks and every reference to it."""
    is_plain = type(module) is nn.Linear and "bias" in module._parameters
    if is_plain and isinstance(module.weight, functions.Packed) and not module.weight.transposed:
        module.__class__ = QuantizedLinear
