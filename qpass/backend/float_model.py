"""Run a float model's graph on codes.

Dynamo reuses a graph for every model and block of one structure, with the parameters as inputs. So each call looks its
codes up by the parameters that it was given.
"""

import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from qpass.backend.codes import Codes, codes_for, expire_stale, is_plain_parameter
from qpass.backend.owners import Owner, owner_of
from qpass.backend.request import Request
from qpass.backend.substitute import declare_static, layout_of, store_tensors, substituted
from qpass.backend.watch import Watch
from qpass.graph.adapter import Call
from qpass.nn import QuantizedWeight

Compiler = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Picker = Callable[[Sequence[Any]], Sequence[Any]]

_BINDING = threading.RLock()


class _Variant(NamedTuple):
    """The graph, compiled for one layout of codes."""

    compiled: Callable[..., Any]
    inputs_used: Picker


class _Binding(NamedTuple):
    variant: _Variant
    store_tensors: list[Tensor]
    watch: Watch


def has_float_matrix(inputs: Sequence[Any]) -> bool:
    return any(map(_is_float_matrix, inputs))


def _is_float_matrix(value: Any) -> bool:
    return is_plain_parameter(value) and value.ndim in (2, 3) and value.is_floating_point()


class FloatGraph:
    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any], request: Request, compiler: Compiler) -> None:
        self._module, self._request, self._compiler = module, request, compiler
        # A parameter that the graph itself writes to stays float, and would make the codes stale on every call.
        self._positions = [
            position
            for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if is_plain_parameter(inputs[position]) and not node.meta["example_value"]._version
        ]
        self._parameters = _picker(self._positions)
        self._variants: dict[Hashable, _Variant] = {}
        self._bindings: dict[tuple[int, ...], _Binding] = {}
        self._bind(inputs, self._compile_now)

    def run(self, *inputs: Any) -> Any:
        parameters = self._parameters(inputs)
        binding = self._bindings.get(tuple(map(id, parameters)))
        if binding is None or binding.watch.has_changed(parameters):
            del binding  # So that the old codes are freed before the new are made.
            binding = self._bind(inputs, self._compile_later)
        compiled, inputs_used = binding.variant
        return compiled(*inputs_used(inputs), *binding.store_tensors)

    def _bind(self, inputs: Sequence[Any], compiler: Callable[..., Callable[..., Any]]) -> _Binding:
        with _BINDING:
            parameters = self._parameters(inputs)
            expire_stale(parameters)
            sources = self._codes(inputs)
            weights: dict[int, QuantizedWeight] = {
                position: weight
                for position, codes in sources.items()
                if (weight := codes.weights.get(id(inputs[position]))) is not None
            }
            layout, tensors = layout_of(weights), store_tensors(weights)
            if layout not in self._variants:
                module, used = substituted(self._module, weights)
                self._variants[layout] = _Variant(compiler(module, _picker(used)(inputs), tensors), _picker(used))
            key = tuple(map(id, parameters))
            binding = self._bindings[key] = _Binding(self._variants[layout], tensors, Watch(parameters))
            for codes in set(sources.values()):
                codes.on_expiry.append(functools.partial(self._bindings.pop, key, None))
            return binding

    def _codes(self, inputs: Sequence[Any]) -> dict[int, Codes]:
        """By the position of each matrix among the inputs. Quantizes the models that have none yet."""
        request = self._request
        matrices = {position: inputs[position] for position in self._positions if _is_float_matrix(inputs[position])}
        loose = []
        for position, matrix in matrices.items():
            if codes_for(matrix, request) is None:
                if (owner := owner_of(matrix)) is None:
                    loose.append(position)
                else:
                    Codes(owner, request)
        if loose:
            if request.skip or request.calibration is not None:
                raise ValueError("'skip' and 'calibration' need a model, but this function's weights are in no module")
            Codes(_as_model(self._module, inputs, loose), request)
        found = {position: codes for position, matrix in matrices.items() if (codes := codes_for(matrix, request))}
        if any(codes.is_quantized for codes in found.values()):
            request.refuse_if_explicit()
        return found

    def _compile_now(self, module: fx.GraphModule, inputs: Sequence[Any], tensors: list[Tensor]) -> Callable[..., Any]:
        declare_static(module, tensors)
        return self._compiler(module, [*inputs, *tensors])

    def _compile_later(self, module: fx.GraphModule, *_: Any) -> Callable[..., Any]:
        """Dynamo has closed this graph's guards, and a compiler may add some. So it traces the variant anew."""
        return torch.compile(module.forward, backend=lambda graph, inputs: self._compiler(graph, inputs))


def _picker(positions: Sequence[int]) -> Picker:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda values: [values[position] for position in positions]


class _GraphAsModel(nn.Module):
    """Makes some inputs of a graph its parameters."""

    def __init__(self, module: fx.GraphModule, parameters: dict[int, nn.Parameter]) -> None:
        super().__init__()
        self.run = lambda *inputs: module(*inputs)  # A copy of the model shares a function.
        for position, parameter in parameters.items():
            self.register_parameter(str(position), parameter)

    def forward(self, *inputs: Any) -> Any:
        return self.run(*(self._parameters.get(str(position), value) for position, value in enumerate(inputs)))


def _as_model(module: fx.GraphModule, inputs: Sequence[Any], positions: list[int]) -> Owner:
    values = [value.node.hint if isinstance(value, torch.SymInt) else value for value in inputs]
    others = tuple(None if position in positions else value for position, value in enumerate(values))
    model = _GraphAsModel(module, {position: inputs[position] for position in positions})
    return Owner(model, call=Call(others, {}))
