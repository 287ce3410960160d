"""The `torch.compile` backend: qpass's own fusions, then Inductor."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from qpass.backend.fuse_sites import LINEAR, fuse_sites


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`torch.compile(..., backend="qpass")`. `mode` and `options` mean what they do for Inductor."""
    targets = {node.target for node in module.graph.nodes}
    if LINEAR not in targets and torch.nn.functional.linear in targets:
        warnings.warn("This graph has no quantized layer, so it compiles in float. See qpass.quantize", stacklevel=1)
    fuse_sites(module.graph)
    module.recompile()
    options = torch._inductor.list_mode_options(settings.get("mode") or "default") | (settings.get("options") or {})
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    return inductor(module, inputs, config_patches=options)
