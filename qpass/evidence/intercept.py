"""See, or stand in for, each product of a quantized model as it runs. The model itself is not changed."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from qpass import ops
from qpass.kernels.convolution import filters
from qpass.kernels.operands import Operands
from qpass.nn.functions import Packed

_FIELDS = len(Operands._fields)


class Product:
    """One call of `qpass::linear`; the other operators are its subclasses."""

    channel_axis = -1

    def __init__(self, operator: Any, arguments: tuple[Any, ...]) -> None:
        self._operator, self._arguments = operator, arguments[:-_FIELDS]
        self.site = Operands(*arguments[-_FIELDS:])
        self.input: Tensor = arguments[0]
        self.outputs = slice(*self._arguments[-2:])

    @property
    def rounds_input(self) -> bool:
        return self.site.rounds_input

    def run(self) -> Tensor:
        return self._operator(*self._arguments, *self.site)

    def rows(self) -> Tensor:
        """The input, with a row for each token or pixel."""
        return self.input.detach().movedim(self.channel_axis, -1).reshape(-1, len(self.site.multiplier))

    def in_float(self, weight: Tensor, input: Tensor | None = None) -> Tensor:
        """With `weight` in place of all the site's codes."""
        x = self.input if input is None else input
        return self._multiply(x, weight[self.outputs].to(x.dtype))

    def with_weights_rounded(self) -> Tensor:
        return self._operator(*self._arguments, *self.site._replace(input_bits=0, input_scale=None, input_clip=None))

    def with_input_rounded(self, weight: Tensor) -> Tensor:
        if not self.rounds_input:
            return self.in_float(weight)
        transform, rows = self.site.transform, self.input.movedim(self.channel_axis, -1)
        rounded = transform.original_input(self.site.input_grid.snap(transform.of_input(rows)))
        return self.in_float(weight, rounded.movedim(-1, self.channel_axis).to(self.input.dtype))

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        bias = self._arguments[1]
        return F.linear(x, weight, None if bias is None else bias.to(x.dtype))


class _ExpertProduct(Product):
    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        _, experts, outputs, *_ = self._arguments
        result = x.new_zeros(len(x), outputs)
        for expert, matrix in enumerate(weight.split(outputs)):
            result[experts == expert] = x[experts == expert] @ matrix.T
        return result


class _Convolution(Product):
    channel_axis = 1

    def with_weights_rounded(self) -> Tensor:
        return self.in_float(filters(self.site, ops.convolution_arguments((*self._arguments, *self.site))[2]))

    def _multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        _, bias, window, _ = ops.convolution_arguments((*self._arguments, *self.site))
        none = [0] * len(window.kernel)
        padded = window.padded(x)
        return torch.convolution(padded, weight, bias, window.stride, none, window.dilation, False, none, window.groups)


class Lookup(Product):
    """Rows of the weight, as a tied embedding reads them. Its input is their indices."""

    @property
    def rounds_input(self) -> bool:
        return False

    def in_float(self, weight: Tensor, input: Tensor | None = None) -> Tensor:
        return weight[self.outputs][self.input].float()

    def with_weights_rounded(self) -> Tensor:
        return self.run()


_KINDS = {
    torch.ops.qpass.linear.default: Product,
    torch.ops.qpass.expert_linear.default: _ExpertProduct,
    torch.ops.qpass.convolution.default: _Convolution,
    torch.ops.qpass.weight_rows.default: Lookup,
}


class ProductMode(TorchFunctionMode):
    def __init__(self, handler: Callable[[Product], Tensor]) -> None:
        self._handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kind := _KINDS.get(func):
            return self._handler(kind(func, args))
        if weight := next((kind for kind in types if issubclass(kind, Packed)), None):
            with self:  # A mode is off while it handles a call, and the weight has yet to reach our operators.
                return weight.__torch_function__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def intercepted(handler: Callable[[Product], Tensor]) -> Iterator[None]:
    """Inside, `handler` gives each product's result, and compiled code runs eagerly."""
    with torch.compiler.set_stance("force_eager"), ProductMode(handler):
        yield
