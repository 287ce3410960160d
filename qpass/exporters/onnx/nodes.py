"""What translations write their nodes with."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset21
from torch import Tensor

OPSET = 21
op: Any = opset21  # Its signatures describe eager tensors; under torch's exporter it records nodes.


def constant(tensor: Tensor) -> ir.Value:
    return op.Constant(value=ir.Tensor(tensor.contiguous().numpy()))


def scalar(value: float, dtype: torch.dtype = torch.float32) -> ir.Value:
    return constant(torch.tensor(value, dtype=dtype))
