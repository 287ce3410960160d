"""A quantized model as a `torch.export` program: float32, with named tensors in and out, and free axes."""

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils import _pytree as pytree

from qpass.exporters.inputs import call_to_trace
from qpass.graph.adapter import Adapter, Call
from qpass.graph.setup import private_copy
from qpass.nn import PackedStore


class Traced(NamedTuple):
    program: ExportedProgram
    input_names: list[str]
    output_names: list[str]
    stores: dict[str, PackedStore]  # By the name of any of their placeholders.


def trace(model: nn.Module, example: Call | None, adapter: Adapter) -> Traced:
    twin = private_copy(model).to("cpu", torch.float32)
    call = call_to_trace(twin, example, adapter)
    inputs = _named_tensors(call.args, "input") | _named_tensors(call.kwargs, "input")
    outputs = [f"output_{name}" if name in inputs else name for name in _named_tensors(call.run(twin), "output")]
    flat = _TensorsOnly(twin, call).eval()
    # An axis stays free unless the model's code fixes it.
    axes = tuple(dict.fromkeys(range(tensor.ndim), Dim.AUTO) for tensor in inputs.values())
    try:
        program = torch.export.export(flat, tuple(inputs.values()), dynamic_shapes=(axes,), strict=False)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"torch.export cannot trace this model as one graph: {cause}") from error
    owners = {
        placeholder: flat.get_submodule(buffer.rpartition(".")[0])
        for placeholder, buffer in program.graph_signature.inputs_to_buffers.items()
    }
    stores = {placeholder: owner for placeholder, owner in owners.items() if isinstance(owner, PackedStore)}
    return Traced(program, list(inputs), outputs, stores)


class _TensorsOnly(nn.Module):
    """Takes the tensors of a call, keeping its other arguments as constants, and returns the result's tensors."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self._call = lambda tensors: pytree.tree_map_only(Tensor, lambda _: next(tensors), call)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self._call(iter(tensors))
        return tuple(_named_tensors(self.model(*args, **kwargs), "output").values())


def _named_tensors(value: Any, role: str) -> dict[str, Tensor]:
    """Named after their keys or fields; those with only a position are `role`, or `role_0`, `role_1` and so on."""
    named = {}
    for path, leaf in pytree.tree_leaves_with_path(value):
        if isinstance(leaf, Tensor):
            name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
            named[name if name.isidentifier() else f"{role}_{name}".rstrip("_")] = leaf
    return named
