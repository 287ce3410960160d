"""torch's attention. Its exporter's own translation makes several slow passes over the scores, to look for NaN."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript.function_libs.torch_lib.ops.nn import aten_scaled_dot_product_attention

from qpass.exporters.onnx.nodes import op, scalar


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    if is_causal or not _is_usual(query, key, value, attn_mask):
        return aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    scores = op.Mul(scores, scalar(query.shape[3] ** -0.5 if scale is None else scale))
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    weights = op.Softmax(
        op.Add(scores, op.Where(attn_mask, scalar(0), scalar(torch.finfo(torch.float32).min))), axis=-1
    )
    # A token that may see none gets zeros.
    return op.Mul(op.MatMul(weights, value), op.ReduceMax(op.Cast(attn_mask, to=ir.DataType.FLOAT), [-1]))


def _is_usual(query: Any, key: Any, value: Any, mask: Any) -> bool:
    shapes = [tensor.shape for tensor in (query, key, value)]
    if any(
        len(shape) != 4 or shape[:2] != shapes[0][:2] or shape.is_dynamic(1) or shape.is_dynamic(3) for shape in shapes
    ):
        return False
    return query.dtype == ir.DataType.FLOAT and (
        mask is None or (mask.dtype == ir.DataType.BOOL and len(mask.shape) == 4)
    )
