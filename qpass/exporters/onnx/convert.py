"""From a traced program to an ONNX model: torch's exporter for the float operators, and `qdq` for ours."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common

from qpass.exporters.onnx import convolutions, qdq
from qpass.exporters.trace import Traced

_CODES = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT4)


def convert(traced: Traced) -> ir.Model:
    convolutions.rewrite(traced)
    program = torch.onnx.export(
        traced.program,
        input_names=traced.input_names,
        output_names=traced.output_names,
        opset_version=qdq.OPSET,
        custom_translation_table=_translations(traced) | convolutions.translations(traced),
        optimize=False,
        verbose=False,
    )
    assert program is not None
    _tidy(program.model)
    _name_axes(program.model.graph)
    return program.model


def _translations(traced: Traced) -> dict[Any, Callable[..., ir.Value]]:
    # The site's tensors arrive as names without values, so they are read from its store.
    def linear(x: Any, bias: Any, start: int, stop: int, codes: Any, *rest: Any) -> Any:
        return qdq.linear(x, bias, start, stop, traced.stores[codes.name].operands())

    def weight_rows(indices: Any, start: int, stop: int, codes: Any, *rest: Any) -> Any:
        return qdq.weight_rows(indices, start, stop, traced.stores[codes.name].operands())

    return {torch.ops.qpass.linear.default: linear, torch.ops.qpass.weight_rows.default: weight_rows}


def _tidy(model: ir.Model) -> None:
    """onnxscript's optimizer without its rewrite rules, which are slow on a deep model and know nothing of codes."""
    common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateHashedInitializersPass(),  # Each use of a weight brought its own copy.
        common.OutputFixPass(),
        common.NameFixPass(),
        common.ClearMetadataAndDocStringPass(),  # It has stack traces, with the user's paths.
    )(model)


def _should_fold(node: ir.Node) -> bool | None:
    """Folding a reader of codes would store its weight in float. None leaves the choice to the optimizer."""
    return False if any(value is not None and value.dtype in _CODES for value in node.inputs) else None


def _name_axes(graph: ir.Graph) -> None:
    """Readable names in place of torch's symbols. An axis that the trace fixed has its size for a symbol."""
    names: dict[str, str | int] = {}
    for value in graph.inputs:
        symbols = [str(size) for size in value.shape or ()]
        # A trace may not see that a mask has the axes of what it covers.
        is_main = value is graph.inputs[0] or (value.name == "attention_mask" and len(symbols) == 2)
        usual = dict(enumerate(("batch", "length") if len(symbols) <= 3 else ("batch",))) if is_main else {}
        for axis, symbol in enumerate(symbols):
            names.setdefault(symbol, int(symbol) if symbol.isdigit() else usual.get(axis, f"{value.name}_axis_{axis}"))
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])
