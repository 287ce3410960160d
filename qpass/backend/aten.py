"""From Dynamo's graph, which has whatever the model called, to one of ATen operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree


def traced(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """Views and writes stay as they are, in their order. Every node has its fake result in `meta["val"]`."""
    context = torch._guards.TracingContext.get()
    mode: Any = context.fake_mode

    def fake(tensor: Tensor) -> Tensor:
        sizes = context.tensor_to_context.get(tensor)  # With it, the symbols are the ones that Dynamo guards.
        return mode.from_tensor(tensor, symbolic_context=sizes, source=sizes and sizes.tensor_source)

    with mode, enable_python_dispatcher():
        return make_fx(module)(*pytree.tree_map_only(Tensor, fake, list(inputs)))


def without_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """For running a trace: it has autocast's casts already, and nothing in it needs a gradient."""

    def run(*arguments: Any) -> Any:
        with torch.no_grad(), torch._C._DisableAutocast():
            return function(*arguments)

    return run


def writes(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
