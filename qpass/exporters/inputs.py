"""The call that an export traces."""

import inspect
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qpass.graph.adapter import Adapter, Call

_ATTRIBUTE = "_qpass_inputs"


def remember_inputs(model: nn.Module, example: Call | None) -> None:
    """Keep the example's shapes and dtypes for a later export, and none of its values."""
    setattr(model, _ATTRIBUTE, pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().to("meta"), example))


def call_to_trace(model: nn.Module, example: Call | None, adapter: Adapter) -> Call:
    """A call that `model`, in float32 on the CPU, is seen to run. Its arguments go by name where they can."""
    failure = None
    for candidate in _guesses(model, adapter) if example is None else [example]:
        call = pytree.tree_map_only(Tensor, _in_float32, _by_name(adapter.for_export(model, candidate), model))
        # `torch.export` fixes an axis whose example has a size of one.
        for widened in (_widened(call, (0, 1)), _widened(call, (0,)), call):
            try:
                widened.run(model)
                return widened
            except Exception as error:
                failure = error
    if example is not None:
        raise ValueError(f"The model does not run on example_inputs=: {failure}") from failure
    raise ValueError("The inputs of this model cannot be inferred: pass example_inputs=") from failure


def _guesses(model: nn.Module, adapter: Adapter) -> Iterator[Call]:
    if (inferred := adapter.example(model)) is not None:
        yield inferred
    if (form := getattr(model, _ATTRIBUTE, None)) is not None:
        # One is valid as a token, as an index and in a mask.
        yield pytree.tree_map_only(Tensor, lambda tensor: torch.ones_like(tensor, device="cpu"), form)


def _by_name(call: Call, model: nn.Module) -> Call:
    parameters = list(inspect.signature(model.forward).parameters.values())[: len(call.args)]
    names = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    return Call((), dict(zip(names, call.args, strict=True)) | call.kwargs) if len(names) == len(call.args) else call


def _in_float32(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _widened(call: Call, axes: tuple[int, ...]) -> Call:
    def widen(tensor: Tensor) -> Tensor:
        sizes = [2 if size == 1 and axis in axes else size for axis, size in enumerate(tensor.shape)]
        return tensor.expand(sizes).clone(memory_format=torch.contiguous_format)

    return pytree.tree_map_only(Tensor, widen, call)
