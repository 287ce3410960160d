"""Hand a graph of Dynamo's to Inductor, with the fusion patterns applied."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from qpass.backend.aten import traced, without_modes
from qpass.backend.fuse import fuse


def with_inductor(
    module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any], fuses: bool
) -> Callable[..., Any]:
    """`options` are patches to Inductor's config. `fuses` is for inference only: no gradient passes a fused graph."""
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    fused = _fused(module, inputs) if fuses else None
    if fused is None:
        return inductor(module, inputs, config_patches=options)
    # The trace holds autocast's casts already, but not the regions where the model switched it or gradients off.
    is_autocast = torch._C._is_any_autocast_enabled()
    with torch.no_grad(), torch._C._DisableAutocast() if is_autocast else contextlib.nullcontext():
        compiled = inductor(fused, inputs, config_patches=options)
    return without_modes(compiled) if is_autocast else compiled


def _fused(module: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule | None:
    """None where nothing fuses, or where a trace would lose something."""
    if module.state_dict():  # Dynamo leaves the weights in the module when Inductor is to freeze them.
        return None
    grad_mode = torch.is_grad_enabled()
    with torch.set_grad_enabled(grad_mode):
        result = traced(module, inputs)
        if torch.is_grad_enabled() != grad_mode:
            return None
    if not fuse(result.graph):
        return None
    for part in result.modules():
        if isinstance(part, fx.GraphModule):
            _spell_out_constants(part)
    copy_origins(module, result)
    return result


def _spell_out_constants(module: fx.GraphModule) -> None:
    """A trace keeps `torch.tensor(...)` as a buffer, which has no origin, and whose values no cache key would hold."""
    graph, constants = module.graph, dict(module.named_buffers(recurse=False, remove_duplicate=False))
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(constant := constants.get(node.target), Tensor):
            with graph.inserting_before(node):
                kind: Any = {"dtype": constant.dtype, "device": constant.device}
                node.replace_all_uses_with(graph.call_function(torch.tensor, (constant.tolist(),), kind))
            graph.erase_node(node)
    for name in constants:
        delattr(module, name)
    module.recompile()


def copy_origins(original: Any, copy: Any) -> None:
    """From these, AOTAutograd guards against aliased inputs, and tells CUDA graphs which inputs keep their address.

    Without them, each replay would first copy every weight, and a graph that writes to a cache would not be captured.
    """
    copy.meta.update(original.meta)
    copy._param_name_to_source = original._param_name_to_source
    for source, target in zip(*(module.graph.find_nodes(op="placeholder") for module in (original, copy)), strict=True):
        target._dynamo_source = source._dynamo_source
        target.meta["tensor_dict"] = source.meta.get("tensor_dict", {})
