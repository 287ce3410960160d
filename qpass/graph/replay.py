"""Run a trace a stretch at a time, holding only the values that are still needed."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from qpass.graph.adapter import Call, tensors_in
from qpass.graph.capture import Trace

ValueOf = Callable[[fx.Node], Any]
# Gives a node's value from those of the nodes before it.
Step = Callable[[fx.Node, ValueOf], Any]


def evaluate(node: fx.Node, value_of: ValueOf, device: torch.device | None = None) -> Any:
    """One node's value. With `device`, it is computed there, wherever the trace was made."""

    def operand(value: Any) -> Any:
        if isinstance(value, fx.Node):
            value = value_of(value)
            return value.to(device) if device is not None and isinstance(value, Tensor) else value
        return device if device is not None and isinstance(value, torch.device) else value

    if node.op == "get_attr":
        return node.meta["tensor"].detach()
    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)  # type: ignore[misc]
    return args[0] if node.op == "output" else node.target(*args, **kwargs)  # type: ignore[operator]


def float_step(call: Call, device: torch.device | None) -> Step:
    """The step that runs the trace as it was recorded, on this call's inputs."""
    inputs = call.tensors()

    def step(node: fx.Node, value_of: ValueOf) -> Any:
        if node.op == "placeholder":
            return inputs[node.meta["position"]].detach().to(device or node.meta["device"], copy=True)
        return evaluate(node, value_of, device)

    return step


class Pair(NamedTuple):
    """One value in two runs of a trace."""

    exact: Any
    changed: Any


def paired_step(exact: Step, changed: Step) -> Step:
    """Two runs in step. They share whatever is not float, so both pick the same experts and keep the same shapes."""

    def step(node: fx.Node, value_of: ValueOf) -> Pair:
        value = exact(node, lambda source: value_of(source).exact)
        if not any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_in(value)):
            return Pair(value, value)
        return Pair(value, changed(node, lambda source: value_of(source).changed))

    return step


def replay(trace: Trace, step: Step, end: fx.Node | None = None) -> Iterator[fx.Node]:
    """Yields each node once it has run, and stops on running `end`. Until it is first resumed, it holds nothing."""
    values: dict[fx.Node, Any] = {}
    readers_left: dict[fx.Node, int] = {}
    for node in trace.graph.nodes:
        value = step(node, values.__getitem__)
        if node is end:
            break
        if node.users:
            values[node], readers_left[node] = value, len(node.users)
        for source in node.all_input_nodes:
            readers_left[source] -= 1
            if not readers_left[source]:
                del values[source], readers_left[source]
        yield node
