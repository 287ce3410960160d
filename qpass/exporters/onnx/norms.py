"""RMS norms, in the forms that onnxruntime runs as one kernel."""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern
from onnxscript.rewriter.ort_fusions import rms_normalization, skip_normalization


def fuse_norms(model: ir.Model, standard_only: bool) -> None:
    rms_normalization.fuse_rms_normalization(model)
    if not standard_only:
        skip_normalization.fuse_skip_rms_normalization(model)
        model.graph.sort()  # The sum now comes where its norm did, perhaps after another of its readers.
    pattern.RewriteRule(_fused, _written_out).apply_to_model(model)


def _fused(op: Any, x: Any, gain: Any, epsilon: Any) -> Any:
    return op.SimplifiedLayerNormalization(x, gain, epsilon=epsilon)


def _written_out(op: Any, x: ir.Value, gain: ir.Value, epsilon: ir.Attr) -> Any:
    """The checker refuses that operator, which claims ONNX's domain. onnxruntime fuses this spelling back."""
    mean = op.ReduceMean(op.Pow(x, op.Constant(value_float=2.0)), op.Constant(value_ints=[-1]))
    return op.Mul(op.Div(x, op.Sqrt(op.Add(mean, op.Constant(value_float=epsilon.as_float())))), gain)
