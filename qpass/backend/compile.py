"""Compile a graph whose products are qpass's operators: our own fusions, then Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from qpass.backend.fuse_sites import fuse_sites


def compile_quantized(module: fx.GraphModule, inputs: Sequence[Any], options: dict[str, Any]) -> Callable[..., Any]:
    fuse_sites(module.graph)
    module.recompile()
    inductor: Any = torch._dynamo.lookup_backend("inductor")
    return inductor(module, inputs, config_patches=options)
