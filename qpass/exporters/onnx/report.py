"""Which products onnxruntime will run in float, and why: read from the graph that it makes of ours."""

import ast
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from qpass.evidence.summary import Layer
from qpass.exporters.onnx.blocked import FLOAT_INPUT
from qpass.exporters.onnx.nodes import WHY_FLOAT

_INTEGER = {"MatMulIntegerToFloat", "QLinearMatMul", "QGemm", "QLinearConv", "MatMulNBits"}
_ATTENTION = {"GroupQueryAttention"}
_RECURRENT = {"LSTM", "GRU", "RNN"}
_FLOAT = {
    "MatMul",
    "FusedMatMul",
    "Gemm",
    "FusedGemm",
    "Conv",
    "FusedConv",
    "ConvTranspose",
    "Einsum",
    *_ATTENTION,
    *_RECURRENT,
}
# onnxruntime builds a fused node's name from an original's, so this survives.
_LABEL = re.compile(r"#(\d+)#")
_NAMES_SHOWN = 3


class FloatProduct(NamedTuple):
    layer: str
    operator: str  # In onnxruntime's optimized graph.
    reason: str
    is_slow: bool = False  # It is slower than the float model's product.


@dataclass(frozen=True, repr=False)
class OnnxReport:
    """What an export wrote, and how onnxruntime's CPU provider runs it. It prints as text."""

    files: tuple[Path, ...]  # The model's is first.
    error: float | None  # Of onnxruntime's outputs, relative to the PyTorch model's. None if none is a float.
    integer_products: int
    float_products: tuple[FloatProduct, ...]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        layers = defaultdict(list)
        for product in self.float_products:
            layers[product.reason].append(product.layer)
        lines = [
            f"{self.files[0]}: {self.integer_products} products in integers, {len(self.float_products)} in float; "
            + ("no float output to compare" if self.error is None else f"{self.error:.2%} from the PyTorch model"),
            *self.notes,
        ]
        for reason, names in layers.items():
            more = ", ..." * (len(names) > _NAMES_SHOWN)
            lines.append(f"{len(names)} in float ({', '.join(names[:_NAMES_SHOWN])}{more}): {reason}")
        return "\n".join(lines)


def label_products(model: ir.Model, layers: dict[str, Layer]) -> list[tuple[str, str | None]]:
    """Number the products, in their names. Returns each one's layer, and why it is float if it is meant to be."""
    labels: list[tuple[str, str | None]] = []
    for node in model.graph.all_nodes():
        if node.op_type in _INTEGER | _FLOAT:
            scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
            layer = scopes[-2].removeprefix("model").removeprefix(".") if len(scopes) > 1 else ""
            node.name = f"{layer}#{len(labels)}#"
            labels.append((layer or "the model", node.metadata_props.get(WHY_FLOAT) or _why_float(node, layer, layers)))
    return labels


def read_products(optimized: ir.Model, labels: list[tuple[str, str | None]]) -> tuple[int, tuple[FloatProduct, ...]]:
    integer, floats = 0, []
    for node in optimized.graph.all_nodes():
        if node.op_type in _INTEGER and node.attributes.get_int("accuracy_level") != FLOAT_INPUT:
            integer += 1
        elif node.op_type in _INTEGER | _FLOAT:
            label = _LABEL.search(node.name or "")
            layer, reason = labels[int(label[1])] if label else (str(node.name), "onnxruntime made it of other nodes")
            if _decodes_weight(node):
                floats.append(FloatProduct(layer, node.op_type, "onnxruntime decodes its weight on every run", True))
            else:
                floats.append(FloatProduct(layer, node.op_type, reason or "onnxruntime did not round its input"))
    return integer, tuple(floats)


def _why_float(node: ir.Node, layer: str, layers: dict[str, Layer]) -> str | None:
    sources = [value and value.producer() for value in node.inputs]
    if node.op_type in _INTEGER or any(source and source.op_type == "DequantizeLinear" for source in sources[1:]):
        return None
    if node.op_type in _RECURRENT:
        return "recurrent layers are not quantized"
    if node.op_type in _ATTENTION or not any(_constant_sources(value) for value in node.inputs[:2]):
        return "it multiplies activations by one another, as attention does"
    if layer in layers and layers[layer].site is None:
        return f"`quantize` left it: {'; '.join(layers[layer].remarks)}"
    return "it multiplies by a constant that is no quantized weight, such as a rotation"


def _decodes_weight(node: ir.Node) -> bool:
    weight = node.inputs[1] if len(node.inputs) > 1 else None
    is_computed = weight is not None and weight.producer() is not None
    return is_computed and any(source.dtype and source.dtype.bitwidth <= 8 for source in _constant_sources(weight))


def _constant_sources(value: ir.Value | None, depth: int = 4) -> list[ir.Value]:
    """The constants that it is computed from; none if it needs anything else."""
    if value is None or value.is_initializer():
        return [] if value is None else [value]
    node = value.producer()
    parts = [_constant_sources(source, depth - 1) for source in node.inputs if source] if node and depth else []
    return [source for part in parts for source in part] if all(parts) else []
