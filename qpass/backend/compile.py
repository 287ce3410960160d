"""The choice between a native plan and Inductor, for a graph whose products are quantized already."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from qpass.backend import aten
from qpass.backend.fuse import fuse
from qpass.backend.fuse_sites import fuse_sites
from qpass.backend.guards import check_every_guarded_tensor, drop_implied_guards, fix_float_settings
from qpass.backend.inductor import with_inductor


def compile_quantized(module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    """`options` are Inductor's, and "plan"."""
    options = dict(options)
    wants_plan, is_inference = options.pop("plan", True), _is_inference(module, inputs)
    drop_implied_guards()
    check_every_guarded_tensor()
    fix_float_settings(module.graph)
    fuse_sites(module.graph)
    module.recompile()
    on_cpu = all(value.is_cpu for value in inputs if isinstance(value, Tensor))
    if wants_plan and is_inference and on_cpu and not any(map(_needs_inductor, module.graph.nodes)):
        return _planned(aten.traced(module, inputs))
    return with_inductor(module, inputs, options, fuses=is_inference)


def _planned(module: fx.GraphModule) -> Callable[..., Any]:
    from qpass.backend.plan import replace_with_plans  # Numba is slow to import, and a GPU does not need it.

    fuse(module.graph)
    replace_with_plans(module.graph)
    module.recompile()
    has_modes = torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()
    return aten.without_modes(module.forward) if has_modes else module.forward


def _is_inference(module: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether its operators are all that a call does: no gradient, no tensor subclass, no mode left switched."""
    if any(isinstance(value, Tensor) and type(value) not in (Tensor, nn.Parameter) for value in inputs):
        return False
    # A trace loses the regions in inference mode, and only there may such tensors be written to.
    is_given_one = any(isinstance(value, Tensor) and value.is_inference() for value in inputs)
    if is_given_one and not torch.is_inference_mode_enabled() and _has_inference_region(module.graph):
        return False
    modes = [torch.is_grad_enabled()]
    for node in module.graph.nodes:
        if node.target is torch._C._set_grad_enabled:
            modes.append(node.args[0])
        elif modes[-1] and any(_requires_grad(source) for source in node.all_input_nodes):
            return False
    return modes[-1] == modes[0]


def _has_inference_region(graph: fx.Graph) -> bool:
    return any(node.target is torch.autograd.grad_mode._enter_inference_mode for node in graph.nodes)


def _requires_grad(node: fx.Node) -> bool:
    return getattr(node.meta.get("example_value"), "requires_grad", False)


def _needs_inductor(node: fx.Node) -> bool:
    """Higher-order operators, such as flex attention, are slow without it."""
    return isinstance(node.target, torch._ops.HigherOrderOperator)
