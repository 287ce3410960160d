"""A model as a function from named tensors to named tensors, and a trial of whether a graph is that function."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qpass.graph.adapter import Call

Run = Callable[[dict[str, Tensor]], list[Tensor]]


class Interface(nn.Module):
    """`forward` takes the tensors of `inputs`, in order, and returns a tuple."""

    model: nn.Module
    inputs: dict[str, Tensor]
    outputs: list[str]

    def free_axes(self, name: str) -> dict[int, str | None]:
        """Those of an input, each with its name if it has a usual one."""
        raise NotImplementedError

    def trial(self, run: Run) -> list[Tensor]:
        """Results that should equal `expected`."""
        raise NotImplementedError

    def expected(self) -> list[Tensor]:
        raise NotImplementedError

    def run(self, inputs: dict[str, Tensor]) -> list[Tensor]:
        return list(self(*(inputs[name].clone() for name in self.inputs)))


class WholeCall(Interface):
    """Takes the tensors of a call, keeping its other arguments as constants, and returns the result's tensors."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__()
        self.model = model
        self.inputs = _named_tensors(call.args, "input") | _named_tensors(call.kwargs, "input")
        results = _named_tensors(call.run(model), "output")
        self.outputs = [f"output_{name}" if name in self.inputs else name for name in results]
        self._call = lambda tensors: pytree.tree_map_only(Tensor, lambda _: next(tensors), call)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self._call(iter(tensors))
        results = _named_tensors(self.model(*args, **kwargs), "output").values()
        # An input that is also an output would lose its name.
        return tuple(result.clone() if any(result is given for given in tensors) else result for result in results)

    def free_axes(self, name: str) -> dict[int, str | None]:
        rank = self.inputs[name].ndim
        # A trace may not see that a mask has the axes of what it covers.
        is_main = name == next(iter(self.inputs)) or (name == "attention_mask" and rank == 2)
        usual = dict(enumerate(("batch", "length") if rank <= 3 else ("batch",))) if is_main else {}
        return {axis: usual.get(axis) for axis in range(rank)}

    def trial(self, run: Run) -> list[Tensor]:
        return run(self.inputs)

    def expected(self) -> list[Tensor]:
        return self.run(self.inputs)


def _named_tensors(value: Any, role: str) -> dict[str, Tensor]:
    """Named after their keys or fields; those with only a position are `role`, or `role_0`, `role_1` and so on."""
    named = {}
    for path, leaf in pytree.tree_leaves_with_path(value):
        if isinstance(leaf, Tensor):
            name = "_".join(re.findall(r"\w+", pytree.keystr(path)))
            named[name if name.isidentifier() else f"{role}_{name}".rstrip("_")] = leaf
    return named
