"""The `torch.compile` backend. It quantizes a float model first."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from qpass.backend.compile import compile_quantized
from qpass.backend.float_model import FloatGraph, has_float_matrix
from qpass.backend.request import split_options
from qpass.backend.substitute import runs_on_codes


def compile_graph(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """`torch.compile(..., backend="qpass")`. `mode`, and the `options` that are not ours, are Inductor's."""
    request, options = split_options(settings.get("options") or {})
    options = torch._inductor.list_mode_options(settings.get("mode") or "default") | options
    if request is not None and runs_on_codes(module.graph):
        request.refuse_if_explicit()
    elif request is not None and has_float_matrix(inputs):
        return FloatGraph(module, inputs, request, functools.partial(compile_quantized, options=options)).run
    return compile_quantized(module, inputs, options)
