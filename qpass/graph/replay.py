"""Run a trace a stretch at a time, holding only the values that are still needed."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from qpass.graph.adapter import Call
from qpass.graph.capture import Trace


def evaluate(node: fx.Node, value_of: Callable[[fx.Node], Any], device: torch.device | None = None) -> Any:
    """One node's value. With `device`, it is computed there, wherever the trace was made."""

    def operand(value: Any) -> Any:
        if isinstance(value, fx.Node):
            value = value_of(value)
            return value.to(device) if device is not None and isinstance(value, Tensor) else value
        return device if device is not None and isinstance(value, torch.device) else value

    if node.op == "get_attr":
        return node.meta["tensor"].detach()
    args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)  # type: ignore[misc]
    return node.target(*args, **kwargs)  # type: ignore[operator]


def replay(trace: Trace, call: Call, device: torch.device | None, end: fx.Node) -> Iterator[fx.Node]:
    """Yields each node once it has run, up to `end`. Until it is first resumed, it holds nothing."""
    inputs = iter(call.tensors())
    values: dict[fx.Node, Any] = {}
    readers_left: dict[fx.Node, int] = {}
    for node in trace.graph.nodes:
        if node.op == "placeholder":
            value = next(inputs).detach().to(device or node.meta["device"], copy=True)
        else:
            value = evaluate(node, values.__getitem__, device)
        if node is end:
            break
        if node.users:
            values[node], readers_left[node] = value, len(node.users)
        for source in node.all_input_nodes:
            readers_left[source] -= 1
            if not readers_left[source]:
                del values[source], readers_left[source]
        yield node
