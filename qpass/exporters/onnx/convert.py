"""From a traced program to an ONNX model: torch's exporter for the float operators, and translations for ours."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common
from torch import fx
from torch._guards import detect_fake_mode

from qpass.backend.fuse_sites import LINEAR, fuse_sites
from qpass.exporters.interface import Interface
from qpass.exporters.onnx import cached_attention, convolutions, padding, products
from qpass.exporters.onnx.attention import attention
from qpass.exporters.onnx.cached import Cached, FusedCached
from qpass.exporters.onnx.nodes import ONNXRUNTIME, OPSET
from qpass.exporters.onnx.norms import fuse_norms
from qpass.exporters.onnx.reshapes import drop_needless_reshapes
from qpass.exporters.trace import Traced

_CODES = (ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT4, ir.DataType.INT4)


def convert(traced: Traced, standard_only: bool) -> ir.Model:
    """Its nodes still have torch's notes of where they came from."""
    interface = traced.interface
    _fuse_sites(traced.program.graph_module)
    tables = []
    if isinstance(interface, FusedCached):
        tables = cached_attention.absorb_projections(traced, interface.decoder.context_length)
    traced.program.graph_module.recompile()
    convolutions.rewrite(traced)
    ours = _translations(traced, products.Style(standard_only, isinstance(interface, Cached)))
    ours |= cached_attention.translations(tables) | padding.translations() | convolutions.translations(traced)
    try:
        program = torch.onnx.export(
            traced.program,
            input_names=list(interface.inputs),
            output_names=interface.outputs,
            opset_version=OPSET,
            custom_translation_table=ours,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        raise ValueError(f"This model has no ONNX form: {_first_cause(error)}") from error
    assert program is not None
    _tidy(program.model, standard_only)
    _name_axes(program.model.graph, interface)
    return program.model


def _fuse_sites(module: fx.GraphModule) -> None:
    """Gives the new nodes their fake results, and the name of the site's first layer."""
    graph = module.graph
    firsts = {node.args[4]: node.meta for node in reversed(graph.nodes) if node.target is LINEAR}
    known = set(graph.nodes)
    fuse_sites(graph)
    interpreter = fx.Interpreter(module)
    for node in (node for node in graph.nodes if node not in known):
        interpreter.env = {source: source.meta["val"] for source in node.all_input_nodes}
        with detect_fake_mode(list(interpreter.env.values())):  # type: ignore[union-attr]
            node.meta["val"] = interpreter.run_node(node)
        if node.target is LINEAR:
            node.meta["nn_module_stack"] = firsts[node.args[4]]["nn_module_stack"]


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _translations(traced: Traced, style: products.Style) -> dict[Any, Callable[..., ir.Value]]:
    lookups = traced.program.graph.find_nodes(op="call_function", target=torch.ops.qpass.weight_rows.default)
    tables = {node.args[3].name for node in lookups}

    # The site's tensors arrive as names without values, so they are read from its store.
    def linear(x: Any, bias: Any, start: int, stop: int, codes: Any, *rest: Any) -> Any:
        site = traced.stores[codes.name].operands()
        return products.linear(x, bias, range(start, stop), site, codes.name in tables, style)

    def weight_rows(indices: Any, start: int, stop: int, codes: Any, *rest: Any) -> Any:
        return products.weight_rows(indices, range(start, stop), traced.stores[codes.name].operands())

    return {
        torch.ops.qpass.linear.default: linear,
        torch.ops.qpass.weight_rows.default: weight_rows,
        torch.ops.aten.scaled_dot_product_attention.default: attention,
    }


def _tidy(model: ir.Model, standard_only: bool) -> None:
    """onnxscript's optimizer without its rewrite rules, which are slow on a deep model and know nothing of codes."""
    model.opset_imports[ONNXRUNTIME] = 1
    common.InlinePass()(model)
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, should_fold=_should_fold)
    drop_needless_reshapes(model.graph)
    common.RemoveUnusedNodesPass()(model)
    fuse_norms(model, standard_only)
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.RemoveUnusedOpsetsPass(),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.DeduplicateHashedInitializersPass(),  # Each use of a weight brought its own copy.
        common.OutputFixPass(),
        common.NameFixPass(),
    )(model)


def _should_fold(node: ir.Node) -> bool | None:
    """Folding a reader of codes would store its weight in float. None leaves the choice to the optimizer."""
    return False if any(value is not None and value.dtype in _CODES for value in node.inputs) else None


def _name_axes(graph: ir.Graph, interface: Interface) -> None:
    """Readable names in place of torch's symbols. An axis that the trace fixed has its size for a symbol."""
    names: dict[str, str | int] = {}
    for value in graph.inputs:
        for axis, usual in interface.free_axes(str(value.name)).items():
            symbol = str((value.shape or ())[axis])
            names.setdefault(symbol, int(symbol) if symbol.isdigit() else usual or f"{value.name}_axis_{axis}")
    for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])
