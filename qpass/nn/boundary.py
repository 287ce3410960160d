"""The explicit rotation at each end of a rotated residual stream."""

from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from qpass.numerics import hadamard

BUFFER = "input_rotation"


def rotate_input(module: nn.Module, rotation: Tensor, is_saved: bool = True) -> RemovableHandle:
    """Make the module rotate its first argument. A hook, so that the module keeps its class.

    A rotation that `is_saved` is the module's buffer. Any other is a constant of the hook's.
    """
    if is_saved:
        module.register_buffer(BUFFER, rotation.contiguous())
    return module.register_forward_pre_hook(_InputRotation(None if is_saved else rotation))


class _InputRotation:
    def __init__(self, rotation: Tensor | None) -> None:
        self._rotation = rotation

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        rotation = getattr(module, BUFFER) if self._rotation is None else self._rotation
        return hadamard.multiply_blocks(args[0], rotation), *args[1:]
