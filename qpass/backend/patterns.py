"""What fuses into a product, as data. `fuse.py` knows the captures' names, and checks shapes, dtypes and writes."""

import math
import operator
from typing import Any, NamedTuple

import torch

from qpass.backend.fuse_sites import LINEAR
from qpass.backend.match import Capture, OneOf, Op, Through, aten, is_cast, is_identity, is_reshape

FUSED_LINEAR = torch.ops.qpass.fused_linear.default


class Pattern(NamedTuple):
    name: str
    tree: Op
    function: str | None = None  # Of `Fused`. None for what follows a product.
    gated: bool = False  # Whether the factor has the shape of `x`, and not of one row.


def _cast(pattern: Any) -> Through:
    return Through(pattern, is_cast, is_identity)


def _add(left: Any, right: Any) -> Through:
    return _cast(Op(_ADD, left, right, commutative=True))


def _mul(left: Any, right: Any) -> Through:
    return _cast(Op((aten.mul.Tensor, aten.mul.Scalar, aten.mul_.Tensor), left, right, commutative=True))


def _mean(of: Any) -> Op:
    return Op(aten.mean.dim, of, Capture("axes"), True)


def _first_result(call: Op) -> Through:
    return _cast(Op(operator.getitem, call, 0))


_ADD = (aten.add.Tensor, aten.add.Scalar, aten.add_.Tensor, aten.add_.Scalar)
_X, _FACTOR = _cast(Capture("x")), _cast(Capture("factor"))
_ADDEND, _EPSILON, _WIDTH = Capture("addend"), Capture("epsilon"), Capture("normalized_shape")


def _written_out_norm(x: Any) -> OneOf:
    spread = _add(_mean(OneOf(Op(aten.pow.Tensor_Scalar, x, 2.0), _mul(x, x))), _EPSILON)
    inverse_root = OneOf(Op(aten.rsqrt.default, spread), Op(aten.pow.Tensor_Scalar, spread, -0.5))
    normed = OneOf(_mul(x, _cast(inverse_root)), _cast(Op(aten.div.Tensor, x, Op(aten.sqrt.default, spread))))
    return _with_gain(normed)


def _with_gain(normed: Any) -> OneOf:
    scaled = _mul(normed, _FACTOR)
    return OneOf(_add(scaled, _ADDEND), scaled, normed)


_LAYER_NORM = OneOf(
    _first_result(Op(aten.native_layer_norm.default, _X, _WIDTH, _FACTOR, _ADDEND, _EPSILON)),
    _with_gain(_first_result(Op(aten.native_layer_norm.default, _X, _WIDTH, None, None, _EPSILON))),
    _written_out_norm(_cast(Op(aten.sub.Tensor, _X, _mean(_X)))),
)
_RMS_NORM = OneOf(
    _first_result(Op(aten._fused_rms_norm.default, _X, _WIDTH, _FACTOR, _EPSILON)),  # nn.RMSNorm on a GPU
    _written_out_norm(_X),
)

_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_TANH_ARGUMENT = OneOf(
    _mul(_add(_X, _mul(Op(aten.pow.Tensor_Scalar, _X, 3.0), _CUBIC)), _SLOPE),
    _mul(_mul(_X, _SLOPE), _add(_mul(_mul(_X, _CUBIC), _X), 1.0)),
)
_ACTIVATIONS = {
    "silu": OneOf(Op((aten.silu.default, aten.silu_.default), _X), _mul(_X, Op(aten.sigmoid.default, _X))),
    "gelu": Op(aten.gelu.default, _X),
    "gelu_tanh": OneOf(
        Op(aten.gelu.default, _X, approximate="tanh"),
        _mul(_mul(_X, 0.5), _add(Op(aten.tanh.default, _TANH_ARGUMENT), 1.0)),
    ),
    "relu": Op((aten.relu.default, aten.relu_.default), _X),
}


def _before_product(tree: Any) -> Op:
    return Op(LINEAR, Through(tree, is_cast, is_identity, is_reshape), ...)


def _after_product(product: Op, operand: str) -> Op:
    result = Capture("result", Through(Capture("product", product), is_identity, is_reshape))
    return Op(_ADD, result, Capture(operand), commutative=True)


# At each node, the first pattern that matches is applied.
PATTERNS = (
    Pattern("layer_norm", _before_product(_LAYER_NORM), "layer_norm"),
    Pattern("rms_norm", _before_product(_RMS_NORM), "rms_norm"),
    *(
        Pattern("gated_activation", _before_product(_mul(_cast(tree), _FACTOR)), function, gated=True)
        for function, tree in _ACTIVATIONS.items()
    ),
    *(Pattern("activation", _before_product(tree), function) for function, tree in _ACTIVATIONS.items()),
    Pattern("bias", _after_product(Op((LINEAR, FUSED_LINEAR), ..., bias=None), "bias")),
    Pattern("residual", _after_product(Op((LINEAR, FUSED_LINEAR), ..., residual=None), "residual")),
)
