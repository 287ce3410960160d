"""The object that takes a float weight's place in the live model.

Modules keep their class and their `forward`. When their code hands the weight to a torch function, `__torch_function__`
sends products and lookups to our operators. Any other use gets a temporary float tensor, which is slow but right.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qpass.nn import functions
from qpass.nn.store import PackedStore
from qpass.nn.stored import StoredWeight


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight(StoredWeight):
    """A view of a store: one matrix, or a stack of experts' matrices, of `outputs` rows each, from row `start`."""

    store: PackedStore
    start: int
    outputs: int
    transposed: bool = False  # Seen as [inputs, outputs].
    experts: int = 0  # The height of the stack; 0 for a single matrix.
    chosen: Tensor | None = None  # After `stack[indices]`.
    cast: torch.dtype | None = None

    def __post_init__(self) -> None:
        if not torch.compiler.is_dynamo_compiling():  # A view that is made in a graph has no guards.
            fields = self.start, self.outputs, self.transposed, self.experts, self.cast
            vars(self)["qpass_signature"] = sys.intern(repr(fields))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        return functions.call(func, args, kwargs or {})

    @property
    def stop(self) -> int:
        return self.start + self.outputs * (self.experts or 1)

    @property
    def shape(self) -> torch.Size:
        inputs = self.store.multiplier.shape[0]
        matrix = (inputs, self.outputs) if self.transposed else (self.outputs, inputs)
        if not self.experts:
            return torch.Size(matrix)
        return torch.Size((self.experts if self.chosen is None else self.chosen.shape[0], *matrix))

    @property
    def ndim(self) -> int:
        return 3 if self.experts else 2

    @property
    def mT(self) -> "QuantizedWeight":
        return self._view(transposed=not self.transposed)

    @property
    def T(self) -> Any:
        return self.dequantize().T if self.experts else self.mT

    def t(self) -> Any:
        return self.T

    def transpose(self, first: int, second: int) -> Any:
        if {first % self.ndim, second % self.ndim} == {self.ndim - 2, self.ndim - 1}:
            return self.mT
        return self.dequantize().transpose(first, second)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> Any:
        if self.experts or dim % 2 != self.transposed:
            return self.dequantize().split(sizes, dim)
        if isinstance(sizes, int):
            sizes = [min(sizes, self.outputs - first) for first in range(0, self.outputs, sizes)]
        return tuple(self._view(start=self.start + sum(sizes[:i]), outputs=size) for i, size in enumerate(sizes))

    def chunk(self, chunks: int, dim: int = 0) -> Any:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def __getitem__(self, index: Any) -> Any:
        if self.experts and self.chosen is None:
            is_indices = isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)
            if is_indices and index.ndim == 1:
                return self._view(chosen=index)
            if isinstance(index, int) or (is_indices and index.ndim == 0):
                return self._view(start=self.start + range(self.experts)[index] * self.outputs, experts=0)
        elif not self.experts and not self.transposed and isinstance(index, slice) and index.step is None:
            rows = range(self.outputs)[index]
            return self._view(start=self.start + rows.start, outputs=len(rows))
        return self.dequantize()[index]

    def dequantize(self) -> Tensor:
        """The float weight that this view stands for, as a new tensor."""
        rows = torch.arange(self.stop - self.start, device=self.device)
        if self.experts:
            rows = rows.view(self.experts, -1) if self.chosen is None else rows.view(self.experts, -1)[self.chosen]
        weight = self.look_up(rows)
        return weight.mT.contiguous() if self.transposed else weight

    def look_up(self, rows: Tensor) -> Tensor:
        return torch.ops.qpass.weight_rows.default(rows, self.start, self.stop, *self.store.operands()).to(self.dtype)

    def _view(self, **changes: Any) -> "QuantizedWeight":
        fields = {name: getattr(self, name) for name in ("store", "start", "outputs", "transposed", "experts")}
        return QuantizedWeight(**{**fields, "chosen": self.chosen, "cast": self.cast, **changes})

    def __matmul__(self, other: Tensor) -> Tensor:
        return functions.call(torch.matmul, (self, other), {})

    def __rmatmul__(self, other: Tensor) -> Tensor:
        return functions.call(torch.matmul, (other, self), {})
