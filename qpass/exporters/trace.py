"""A quantized model as a `torch.export` program: float32, with named tensors in and out, and free axes."""

from typing import NamedTuple

import torch
from torch import fx, nn
from torch.export import Dim, ExportedProgram

from qpass.exporters.interface import Interface
from qpass.nn import PackedStore


class Traced(NamedTuple):
    program: ExportedProgram
    interface: Interface
    stores: dict[str, PackedStore]  # By the name of any of their placeholders.


def trace(interface: Interface) -> Traced:
    # An axis stays free unless the model's code fixes it.
    axes = tuple(dict.fromkeys(interface.free_axes(name), Dim.AUTO) for name in interface.inputs)
    try:
        program = torch.export.export(
            interface.eval(), tuple(interface.inputs.values()), dynamic_shapes=(axes,), strict=False
        )
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"torch.export cannot trace this model as one graph: {cause}") from error
    if any(_runs_our_operators(inner) for inner in program.graph_module.children()):
        program = program.run_decompositions({})  # Inlines such as an autocast block, which rewrites do not enter.
    owners = {
        placeholder: interface.get_submodule(buffer.rpartition(".")[0])
        for placeholder, buffer in program.graph_signature.inputs_to_buffers.items()
    }
    stores = {placeholder: owner for placeholder, owner in owners.items() if isinstance(owner, PackedStore)}
    return Traced(program, interface, stores)


def _runs_our_operators(module: nn.Module) -> bool:
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, fx.GraphModule))
    return any(getattr(node.target, "namespace", None) == "qpass" for graph in graphs for node in graph.nodes)
