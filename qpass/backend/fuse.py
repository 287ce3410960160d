"""Apply `patterns.PATTERNS` to an inference graph of ATen operators, in one pass over it."""

import functools
import logging
import operator
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, fx

from qpass.backend.fuse_sites import LINEAR
from qpass.backend.match import Match, Mismatch, aten, is_contiguous, is_reshape, match, same_sizes, value
from qpass.backend.patterns import FUSED_LINEAR, PATTERNS, Pattern
from qpass.backend.writes import Writes
from qpass.kernels.operands import Fused
from qpass.ops import product_arguments

_log = logging.getLogger(__name__)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)  # Kernels work in float32, which would narrow a float64.


def fuse(graph: fx.Graph) -> Counter[str]:
    """Returns the matches of each pattern. The reasons for the others are logged at level DEBUG."""
    _erase_unused(graph, graph.find_nodes(op="call_function", target=operator.getitem))
    writes = Writes(graph)
    counts: Counter[str] = Counter()
    for node in list(graph.nodes):
        for pattern in (pattern for pattern in PATTERNS if node.target in pattern.tree.targets):
            found = match(pattern.tree, node, functools.partial(_objection, pattern, writes))
            if isinstance(found, Mismatch):
                _log.debug("No %s at %s: %s", pattern.name, node, found.reason)
                continue
            with graph.inserting_before(node):
                fused = _fuse_after(found) if pattern.function is None else _fuse_before(found, pattern.function)
            replace(found, fused)
            counts[pattern.name] += 1
            break
    return counts


def replace(found: Match, new: fx.Node) -> None:
    """Put `new` in the root's place, and erase the match, with the arithmetic on sizes that only it needed."""
    sizes = [node for node in found.inputs if isinstance(value(node), torch.SymInt)]
    found.nodes[0].replace_all_uses_with(new)
    for node in sorted(found.nodes, reverse=True):
        new.graph.erase_node(node)
    _erase_unused(new.graph, sizes)


def _erase_unused(graph: fx.Graph, nodes: Iterable[fx.Node]) -> None:
    for node in nodes:
        if node.op == "call_function" and not node.users and not node._erased:
            sizes = [source for source in node.all_input_nodes if isinstance(value(source), torch.SymInt)]
            graph.erase_node(node)
            _erase_unused(graph, sizes)


def _objection(pattern: Pattern, writes: Writes, found: Match) -> str | None:
    misfit = _misfit_after(found) if pattern.function is None else _misfit_before(found, pattern.gated)
    return misfit or _wrong_dtype(found) or writes.objection(found)


def _has_shape(argument: Any, shape: Any) -> bool:
    return isinstance(value(argument), Tensor) and same_sizes(value(argument).shape, shape)


def _is_dense_row(argument: Any, width: Any) -> bool:
    return _has_shape(argument, [width]) and is_contiguous(value(argument))


def _misfit_before(found: Match, gated: bool) -> str | None:
    named, result = found.captures, value(found.nodes[0])
    x, width = value(named["x"]), value(found.nodes[0].args[0]).shape[-1]
    if not isinstance(x, Tensor) or not same_sizes(x.shape[-1:], [width]):
        return "its rows are not the product's"
    if x.dtype != result.dtype:
        return f"the result would be {x.dtype}, not {result.dtype}"
    if list(named.get("axes", [-1])) not in ([-1], [x.ndim - 1]) or len(named.get("normalized_shape", [width])) != 1:
        return "the norm is not over the last axis alone"
    if not isinstance(named.get("epsilon"), int | float | None):
        return "epsilon is not a constant"
    if named.get("factor") is not None and not _has_shape(named["factor"], x.shape if gated else [width]):
        return "the factor has another shape"
    if named.get("addend") is not None and not _is_dense_row(named["addend"], width):
        return "the addend is not one contiguous row"
    return None


def _misfit_after(found: Match) -> str | None:
    named, total = found.captures, value(found.nodes[0])
    product = value(named["product"])
    if not _has_shape(named["result"], total.shape) or not same_sizes(total.shape[-1:], product.shape[-1:]):
        return "the sum's rows are not the product's"
    if total.dtype != product.dtype or not is_contiguous(total):
        return "the sum has another dtype or other strides than the product"
    if "bias" in named and not _is_dense_row(named["bias"], total.shape[-1]):
        return "the bias is not one contiguous row"
    if "residual" in named and not _has_shape(named["residual"], total.shape):
        return "the residual is broadcast"
    if not same_sizes(total.shape, product.shape):
        x, *_, fused = product_arguments(named["product"].args)
        viewable = all(is_contiguous(value(part)) for part in (x, fused.factor) if part is not None)
        if not viewable or fused.residual is not None:
            return "the product's operands have no view in the sum's shape"
    return None


def _wrong_dtype(found: Match) -> str | None:
    """Fusing may drop a rounding to the result's dtype, but no coarser one, which the model must have meant."""
    result = value(found.nodes[0])
    for node in (*found.nodes, *found.leaves):
        tensor = value(node)
        if isinstance(tensor, Tensor):
            if tensor.dtype not in _DTYPES or tensor.dtype not in (result.dtype, torch.float32):
                return f"{node} is {tensor.dtype}"
            if tensor.device != result.device:
                return f"{node} is on {tensor.device}"
    return None


def _call(graph: fx.Graph, target: Any, arguments: tuple[Any, ...], result: Tensor) -> fx.Node:
    node = graph.call_function(target, arguments)
    node.meta["val"] = result
    return node


def _in_rows_of(tensor: Tensor, model: Tensor) -> Tensor:
    """A contiguous fake tensor, with the leading sizes of `model`. It keeps its storage, by which `Writes` knows it."""
    with tensor.fake_mode:  # type: ignore[attr-defined]
        return tensor.view(*model.shape[:-1], tensor.shape[-1])


def _viewed(node: fx.Node, found: Match, result: Tensor) -> fx.Node:
    """`node` with the leading sizes of the match's outermost reshape."""
    sizes: Any = next(filter(is_reshape, found.nodes)).args[1]
    width = int(result.shape[-1])  # The product has fixed it already.
    return _call(node.graph, aten.view.default, (node, [*sizes[:-1], width]), result)


def _fuse_before(found: Match, function: str) -> fx.Node:
    root, named = found.nodes[0], found.captures
    x, result = named["x"], value(root)
    epsilon = named.get("epsilon", 0.0)
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else float(epsilon)  # nn.RMSNorm's default
    fused = Fused(named.get("factor"), named.get("addend"), None, function, epsilon)
    arguments = (x, root.args[1], *fused, *root.args[2:])
    if same_sizes(value(x).shape[:-1], result.shape[:-1]):
        return _call(root.graph, FUSED_LINEAR, arguments, result)
    return _viewed(_call(root.graph, FUSED_LINEAR, arguments, _in_rows_of(result, value(x))), found, result)


def _fuse_after(found: Match) -> fx.Node:
    root, named = found.nodes[0], found.captures
    x, bias, start, stop, site, fused = product_arguments(named["product"].args)
    total = value(root)
    if not _has_shape(named["product"], total.shape):
        factor: Any = fused.factor
        if factor is not None and value(factor).ndim > 1:
            factor = _viewed(factor, found, _in_rows_of(value(factor), total))
        fused = fused._replace(factor=factor)
        x = _viewed(x, found, _in_rows_of(value(x), total))
    bias, fused = named.get("bias", bias), fused._replace(residual=named.get("residual", fused.residual))
    if fused == Fused():
        return _call(root.graph, LINEAR, (x, bias, start, stop, *site), total)
    return _call(root.graph, FUSED_LINEAR, (x, bias, *fused, start, stop, *site), total)
