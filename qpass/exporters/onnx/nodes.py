"""What translations write their nodes with."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset21
from torch import Tensor

OPSET = 21
ONNXRUNTIME = "com.microsoft"
WHY_FLOAT = "qpass.why_float"
op: Any = opset21  # Its signatures describe eager tensors; under torch's exporter it records nodes.


def constant(tensor: Tensor) -> ir.Value:
    return op.Constant(value=ir.Tensor(tensor.contiguous().numpy()))


def scalar(value: float, dtype: torch.dtype = torch.float32) -> ir.Value:
    return constant(torch.tensor(value, dtype=dtype))


def onnxruntime_node(kind: str, inputs: Sequence[Any], outputs: int = 1, **attributes: Any) -> tuple[ir.Value, ...]:
    """torch's exporter records only operators with a schema, so this records one of those and remakes it."""
    node = op.Identity(inputs[0]).producer()
    node.domain, node.op_type, node.version = ONNXRUNTIME, kind, 1
    node.resize_inputs(len(inputs))
    node.resize_outputs(outputs)
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    node.attributes.update({attribute.name: attribute for attribute in ir.convenience.convert_attributes(attributes)})
    return tuple(node.outputs)


def stays_float(product: ir.Value, reason: str) -> None:
    """For the report."""
    node = product.producer()
    assert node is not None
    node.metadata_props[WHY_FLOAT] = reason


def kept_from_gemm(product: ir.Value, rank: int) -> ir.Value:
    """onnxruntime joins a MatMul and a following Add into a Gemm, which then runs in float. This parts them."""
    return op.Reshape(product, [0] * rank)
