"""What several calls do with their arguments."""

from typing import Any

from torch import nn

from qpass.graph.adapter import Adapter, Call
from qpass.graph.batches import as_call


def example_from(example_inputs: Any, model: nn.Module, adapter: Adapter) -> Call | None:
    return None if example_inputs is None else adapter.prepare(model, as_call(example_inputs, "example_inputs", model))
