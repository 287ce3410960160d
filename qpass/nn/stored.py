"""What every quantized weight answers as a tensor would, whatever its shape."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from qpass.nn import functions
from qpass.nn.store import PackedStore


class StoredWeight(functions.Packed):
    store: PackedStore
    cast: torch.dtype | None

    @property
    def shape(self) -> torch.Size:
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dequantize(self) -> Tensor:
        """The float weight that this stands for, as a new tensor."""
        raise NotImplementedError

    def _view(self, **changes: Any) -> Self:
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        return self.cast or self.store._parameters["dtype_probe"].dtype  # type: ignore[union-attr]

    @property
    def device(self) -> torch.device:
        return self.store.codes.device

    @property
    def requires_grad(self) -> bool:
        return False

    @property
    def data(self) -> Self:
        return self

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    def to(self, *args: Any, **kwargs: Any) -> Any:
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.device == self.device and target.is_floating_point():
            return self._view(cast=target.dtype)
        return self.dequantize().to(*args, **kwargs)

    def contiguous(self) -> Self:
        return self

    detach = contiguous

    def type_as(self, other: Tensor) -> Any:
        return self.to(other)

    def float(self) -> Self:
        return self._view(cast=torch.float32)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"A quantized weight has no attribute {name!r}")
        if name.endswith("_"):
            raise AttributeError(f"A quantized weight cannot be changed in place, as {name!r} would")
        is_about_kind = name.startswith("is_") or name in ("element_size", "grad", "layout")
        return getattr(self.store.dtype_probe.to(self.dtype) if is_about_kind else self.dequantize(), name)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"


def _in_float(operator: str) -> Callable[..., Tensor]:
    return lambda weight, *others: getattr(weight.dequantize(), operator)(*others)


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "neg", "lt", "gt", "le", "ge"):
    setattr(StoredWeight, f"__{_name}__", _in_float(f"__{_name}__"))
