"""What several calls do with their arguments."""

from typing import Any, TypeVar

from torch import nn

from qpass.graph.adapter import Adapter, Call
from qpass.graph.batches import as_call

Model = TypeVar("Model", bound=nn.Module)


def uncompiled(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}")
    return getattr(model, "_orig_mod", model)


def example_from(example_inputs: Any, model: nn.Module, adapter: Adapter) -> Call | None:
    return None if example_inputs is None else adapter.prepare(model, as_call(example_inputs, "example_inputs", model))
