"""The explicit rotation at each end of a rotated residual stream."""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from qpass.numerics import hadamard


def rotate_input(module: nn.Module, rotation: Tensor) -> RemovableHandle:
    """Make the module rotate its first argument. A hook, so that the module keeps its class and its state dict."""
    return module.register_forward_pre_hook(_InputRotation(rotation))


class _InputRotation:
    def __init__(self, rotation: Tensor) -> None:
        self._rotation = rotation

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return hadamard.multiply_blocks(args[0], self._rotation), *args[1:]
