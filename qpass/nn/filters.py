"""A quantized convolution's store, and the object that takes the place of its float weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qpass.kernels import convolution
from qpass.kernels.operands import Operands
from qpass.nn import functions
from qpass.nn.store import PackedStore
from qpass.nn.stored import StoredWeight
from qpass.numerics.patches import Window
from qpass.numerics.unsigned import Role, UnsignedGrid


class UnsignedStore(PackedStore):
    """One layer whose input lies on an unsigned grid, which its `shift` moves onto our kernels' signed codes.

    The grids of its results serve runtimes that pass codes from layer to layer.
    """

    def __init__(self, plain: Operands, dtype: torch.dtype, grids: Mapping[Role, UnsignedGrid]) -> None:
        super().__init__(plain, dtype)
        for role, grid in grids.items():
            for name, tensor in zip(_buffer_names(role), grid, strict=True):
                self.register_buffer(name, tensor.to(plain.codes.device, copy=True))
        self._sign()

    def grid(self, role: Role) -> UnsignedGrid | None:
        names = _buffer_names(role)
        return UnsignedGrid._make(map(self.get_buffer, names)) if names[0] in self._buffers else None


def _buffer_names(role: Role) -> list[str]:
    """The input's multiplier and scale are the operands' own."""
    return ["multiplier" if role == "input" else f"{role}_multiplier", f"{role}_scale", f"{role}_zero_point"]


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedFilters(StoredWeight):
    """All of a store, seen as [outputs, channels of a group, *kernel]."""

    store: UnsignedStore
    sizes: tuple[int, ...]
    groups: int
    cast: torch.dtype | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = _convolve(*args, **(kwargs or {})) if func in (torch.conv1d, torch.conv2d, torch.conv3d) else None
        return functions.in_float(func, args, kwargs or {}) if result is None else result

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.sizes)

    def dequantize(self) -> Tensor:
        return convolution.filters(self.store.operands(), Window.of(self.sizes[2:], groups=self.groups)).to(self.dtype)

    def __getitem__(self, index: Any) -> Tensor:
        return self.dequantize()[index]

    def _view(self, **changes: Any) -> "QuantizedFilters":
        return QuantizedFilters(self.store, self.sizes, self.groups, **changes)


def _convolve(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor | None:
    if not isinstance(input, Tensor) or not isinstance(weight, QuantizedFilters) or groups != weight.groups:
        return None
    if input.ndim == len(weight.sizes) - 1:
        return _convolve(input[None], weight, bias, stride, padding, dilation, groups)[0]  # type: ignore[index]
    x, window = functions.in_result_dtype(input, weight), Window.of(weight.sizes[2:], stride, padding, dilation, groups)
    return torch.ops.qpass.convolution.default(x, bias, *window, 0, weight.sizes[0], *weight.store.operands())
