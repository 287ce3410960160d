"""The operators that `convolutions.rewrite` leaves in a graph, and the QDQ nodes that each one becomes.

They exist only on the way to ONNX, so they have shapes and no kernels. Their constants travel as lists of numbers.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from qpass.exporters.onnx.nodes import constant, op, scalar
from qpass.kernels import convolution
from qpass.nn import PackedStore, UnsignedStore
from qpass.numerics import int8
from qpass.numerics.patches import Window, as_matrix
from qpass.numerics.unsigned import MIDDLE

# The other half of an int32 is for the sum of products.
_LARGEST_BIAS = 2**30

_library = torch.library.Library("qpass_onnx", "DEF")
_library.define("rounded(Tensor x, float scale, int zero_point) -> Tensor")
_library.define("multiplied(Tensor x, float[] factors) -> Tensor")
_library.define("mean(Tensor x) -> Tensor")
# `(x * weight) * gain + addend`, with the weight of the store that `codes` names. A classifier has an empty kernel.
_library.define(
    "product(Tensor x, Tensor codes, float[] gain, float[] addend, "
    "int[] kernel, int[] stride, int[] before, int[] after, int[] dilation, int groups) -> Tensor"
)
OPERATORS = torch.ops.qpass_onnx

torch.library.register_fake("qpass_onnx::rounded", lambda x, *_: x.new_empty(x.shape))
torch.library.register_fake("qpass_onnx::multiplied", lambda x, _: x.new_empty(x.shape))
torch.library.register_fake("qpass_onnx::mean", lambda x: x.new_empty(*x.shape[:2], *[1] * (x.ndim - 2)))


@torch.library.register_fake("qpass_onnx::product")
def _product_fake(x: Tensor, codes: Tensor, gain: list[float], addend: list[float], *window: Any) -> Tensor:
    return x.new_empty(x.shape[0], len(gain), *Window(*window).output_sizes(x.shape[2:]))


def translations(stores: Mapping[str, PackedStore]) -> dict[Any, Callable[..., ir.Value]]:
    def product(x: Any, codes: Any, gain: Any, addend: Any, *window: Any) -> Any:
        store = stores[codes.name]
        assert isinstance(store, UnsignedStore)
        return _product(x, store, torch.tensor(gain).double(), torch.tensor(addend).double(), Window(*window))

    return {
        OPERATORS.rounded.default: _rounded,
        OPERATORS.multiplied.default: _multiplied,
        OPERATORS.mean.default: _mean,
        OPERATORS.product.default: product,
    }


def _rounded(x: Any, scale: float, zero_point: int) -> Any:
    grid = scalar(scale), scalar(zero_point, torch.uint8)
    return op.DequantizeLinear(op.QuantizeLinear(x, *grid), *grid)


def _multiplied(x: Any, factors: Sequence[float]) -> Any:
    return op.Mul(x, constant(torch.tensor(factors, dtype=torch.float32).view(-1, *[1] * (len(x.shape) - 2))))


def _mean(x: Any) -> Any:
    return op.GlobalAveragePool(x)  # torch would write a ReduceMean, which has no integer kernel.


def _product(x: ir.Value, store: UnsignedStore, gain: Tensor, addend: Tensor, window: Window) -> ir.Value:
    site = store.operands()
    assert site.input_scale is not None
    # A gain goes into the channel's scale, which is exact. Scales are positive, so its sign goes into the codes.
    # Where the bias would not fit an int32, the scale is widened: the bias then dwarfs all that the codes lose.
    signed = site.scale * gain
    step = (signed.abs() * site.input_scale).maximum(addend.abs() / _LARGEST_BIAS).clamp(min=int8.SMALLEST_SCALE)
    scale = (step / site.input_scale).float()
    codes = (convolution.codes(site, window).movedim(0, -1) * (signed / scale)).round().movedim(-1, 0).to(torch.int8)
    bias_scale = scale * site.input_scale
    bias = _dequantized((addend / bias_scale).round().to(torch.int32), bias_scale, 0)

    is_depthwise = codes.shape[:2] == (window.groups, 1) and window.groups > 1
    if is_depthwise or int8.never_saturates(as_matrix(codes)):
        weight = _dequantized(codes, scale, 0)
    else:
        weight = _dequantized((codes.int() + MIDDLE).to(torch.uint8), scale, MIDDLE)
    if not window.kernel:
        return op.Gemm(x, weight, bias, transB=1)
    return op.Conv(
        x,
        weight,
        bias,
        kernel_shape=window.kernel,
        strides=window.stride,
        pads=[*window.before, *window.after],
        dilations=window.dilation,
        group=window.groups,
    )


def _dequantized(codes: Tensor, scale: Tensor, zero_point: int) -> ir.Value:
    zero_points = torch.full_like(scale, zero_point, dtype=codes.dtype)
    return op.DequantizeLinear(constant(codes), constant(scale), constant(zero_points), axis=0)
