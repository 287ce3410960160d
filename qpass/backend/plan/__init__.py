"""The CPU's counterpart of a CUDA graph. Each stretch of nodes that native steps serve becomes one call of a `Plan`.

The rest stay ordinary operators. So do views that anything outside a plan needs: a plan takes and returns whole
buffers, and so what aliases what is as it was.
"""

import logging
import operator
from collections.abc import Iterator

import sympy
import torch
from torch import Tensor, fx

from qpass.backend.aten import writes
from qpass.backend.plan.canonical import canonicalize
from qpass.backend.plan.lowering import Lowering, is_free
from qpass.backend.plan.replay import Plan, evaluator
from qpass.backend.plan.steps import Assignment, Job, fused
from qpass.backend.plan.views import Declined, size_of

# A plan's call costs about as much as this many ordinary operators.
_FEWEST_NODES = 4
_log = logging.getLogger(__name__)

Stretch = dict[fx.Node, list[Assignment | Job]]


def replace_with_plans(graph: fx.Graph) -> list[Plan]:
    """`graph` is from `aten.traced`."""
    canonicalize(graph)
    graph.eliminate_dead_code()
    values = {node: node.meta.get("val") for node in graph.find_nodes(op="placeholder")}
    sizes = {size_of(value): node for node, value in values.items() if isinstance(value, torch.SymInt)}
    symbols = {size: node for size, node in sizes.items() if isinstance(size, sympy.Symbol)}
    for constant in graph.find_nodes(op="get_attr"):
        next(node for node in graph.nodes if node.op not in ("placeholder", "get_attr")).prepend(constant)

    lowering = Lowering(set(symbols))
    stretches = [stretch for stretch in _stretches(graph, lowering) if _is_worth_a_plan(stretch)]
    planned = {node for stretch in stretches for node in stretch}
    free = {node for node in graph.nodes if is_free(node) and node.op != "placeholder"}
    # What stands for each buffer in the graph. A plan finds its inputs here, as the plans before it left them.
    holders: dict[fx.Node, fx.Node] = {}
    escaping = [[node for node in stretch if _is_needed_outside(node, stretch)] for stretch in stretches]
    plans = []
    for stretch, kept in zip(stretches, escaping, strict=True):
        plan, inputs = _plan(stretch, kept, lowering, list(symbols))
        for node in inputs:
            if node not in holders and node.op == "call_function":
                holders[node] = _conformed(graph, node, lowering, symbols)
        with graph.inserting_before(next(iter(stretch))):
            call = graph.call_function(plan, (*(holders.get(node, node) for node in inputs), *symbols.values()))
            for index, node in enumerate(kept):
                holders[node] = graph.call_function(operator.getitem, (call, index))
                node.replace_all_uses_with(holders[node])
        plans.append(plan)
    for node in reversed(graph.nodes):
        if node in planned or (node in free and not node.users):
            graph.erase_node(node)
    return plans


def _stretches(graph: fx.Graph, lowering: Lowering) -> Iterator[Stretch]:
    stretch: Stretch = {}
    for node in graph.nodes:
        if is_free(node) or node.op == "output":
            continue
        try:
            stretch[node] = lowering.steps(node)
        except Declined as reason:
            _log.debug("%s stays an ordinary operator: %s", node.target, reason)
            yield stretch
            stretch = {}
        else:
            if writes(node):
                node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
    yield stretch


def _is_worth_a_plan(stretch: Stretch) -> bool:
    return len(stretch) >= _FEWEST_NODES or any(isinstance(step, Job) for steps in stretch.values() for step in steps)


def _is_needed_outside(node: fx.Node, stretch: Stretch) -> bool:
    return any(_is_needed_outside(user, stretch) if is_free(user) else user not in stretch for user in node.users)


def _plan(
    stretch: Stretch, kept: list[fx.Node], lowering: Lowering, symbols: list[sympy.Symbol]
) -> tuple[Plan, list[fx.Node]]:
    """With the nodes that it takes."""
    outputs = [lowering.view(node) for node in kept]
    steps = fused([step for steps in stretch.values() for step in steps], {view.buffer for view in outputs})
    jobs = [step if isinstance(step, Job) else step.job() for step in steps]
    buffers = dict.fromkeys(buffer for job in jobs for buffer in job.buffers())
    inputs = {buffer: buffer.node for buffer in buffers if buffer.node and buffer.node not in stretch}
    written = {step.written() for step in steps if isinstance(step, Assignment) and step.overwrites}
    plan = Plan(jobs, list(inputs), outputs, [buffer for buffer in inputs if buffer in written], symbols)
    return plan, list(inputs.values())


def _conformed(graph: fx.Graph, node: fx.Node, lowering: Lowering, symbols: dict[sympy.Symbol, fx.Node]) -> fx.Node:
    """An ordinary operator's result may not lie as its fake did, and a plan reads it by the fake's strides."""
    view = lowering.view(node)
    layout = evaluator(list(symbols), (view.shape, view.strides))

    def conform(tensor: Tensor, *sizes: int) -> Tensor:
        shape, strides = layout(*sizes)
        if tensor.shape != shape or tensor.dtype != view.dtype:
            raise RuntimeError(f"{name} gave {tensor.dtype} {tuple(tensor.shape)}, unlike its fake implementation")
        if all(size == 1 or a == b for size, a, b in zip(shape, tensor.stride(), strides, strict=True)):
            return tensor
        return tensor.new_empty_strided(shape, strides).copy_(tensor)

    name = str(node.target)
    with graph.inserting_after(node):
        checked = graph.call_function(conform, (node, *symbols.values()))
    node.replace_all_uses_with(checked, lambda user: user is not checked)
    return checked
