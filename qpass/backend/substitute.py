"""Put codes in the place of a float graph's weights.

Each node that reads a weight is run on a `QuantizedWeight` of fake tensors, and replaced by what that did. So the graph
gets the operators that a quantized model would call.
"""

import copy
import dataclasses
import operator
import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from qpass.backend.fast_paths import SPELLED_OUT
from qpass.backend.inductor import copy_origins
from qpass.nn import PackedStore, QuantizedWeight

Weights = Mapping[int, QuantizedWeight]  # By position among the graph's inputs.

_PRODUCTS = (torch.ops.qpass.linear.default, torch.ops.qpass.expert_linear.default)
_EQUIVALENTS = SPELLED_OUT | {
    # Dynamo records these attributes as operators.
    torch.ops.aten.numpy_T: operator.attrgetter("T"),
    torch.ops.aten.mT: operator.attrgetter("mT"),
    torch._C._autograd._get_data_attr: operator.attrgetter("data"),  # type: ignore[attr-defined]
}
_DEPENDS_ON_VALUES = (DataDependentOutputException, symbolic_shapes.GuardOnDataDependentSymNode)


def runs_on_codes(graph: fx.Graph) -> bool:
    return any(getattr(node.target, "namespace", None) == "qpass" for node in graph.nodes)


def store_tensors(weights: Weights) -> list[Tensor]:
    """The inputs that `substituted` adds, in their order."""
    return [tensor for store in _stores(weights) for tensor in _tensors(store).values()]


def layout_of(weights: Weights) -> Hashable:
    """Equal for weights that can run the same substituted graph."""
    stores = {store: index for index, store in enumerate(_stores(weights))}
    views = [(place, stores[w.store], w.start, w.outputs, w.transposed, w.experts) for place, w in weights.items()]
    forms = [(store.form, *((name, t.shape, t.dtype) for name, t in _tensors(store).items())) for store in stores]
    return *views, *forms


def substituted(module: fx.GraphModule, weights: Weights) -> tuple[fx.GraphModule, list[int]]:
    """A new graph, and the positions of the old inputs that it still takes. `store_tensors` come after those."""
    result = fx.GraphModule(module, copy.deepcopy(module.graph))
    copy_origins(module, result)
    inputs = result.graph.find_nodes(op="placeholder")
    _Substitution(result.graph, {inputs[position]: weight for position, weight in weights.items()}).run()
    result.recompile()
    return result, [position for position, node in enumerate(inputs) if not node._erased]


def declare_static(module: fx.GraphModule, tensors: list[Tensor]) -> None:
    """A compiler gives symbolic sizes to any input that Dynamo has not described. These are the graph's last."""
    described = torch._guards.TracingContext.get().tensor_to_context
    for node, tensor in zip(reversed(module.graph.find_nodes(op="placeholder")), reversed(tensors), strict=False):
        sizes = [symbolic_shapes.DimDynamic.STATIC] * tensor.ndim
        described[tensor] = symbolic_shapes.StatefulSymbolicContext(sizes, tensor_source=node._dynamo_source)


def _stores(weights: Weights) -> list[PackedStore]:
    return list(dict.fromkeys(weight.store for weight in weights.values()))


def _tensors(store: PackedStore) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in store._buffers.items() if tensor is not None}


class _Substitution:
    def __init__(self, graph: fx.Graph, weights: dict[fx.Node, QuantizedWeight]) -> None:
        self._graph, self._weights = graph, weights
        self._views = dict.fromkeys(weights)  # Nodes whose value is a quantized weight, such as a transposed one.
        self._store_inputs: dict[PackedStore, dict[str, fx.Node]] = {}
        for store in dict.fromkeys(weight.store for weight in weights.values()):
            self._store_inputs[store] = {name: self._add_input(name, held) for name, held in _tensors(store).items()}

    @property
    def _fake_mode(self) -> Any:
        return next(iter(self._weights)).meta["example_value"].fake_mode

    def run(self) -> None:
        unserved = set()
        for node in list(self._graph.nodes):
            reads_weight = any(source in self._views for source in node.all_input_nodes)
            if reads_weight and node.op != "output" and not self._replace(node):
                unserved.add(getattr(node.target, "__name__", str(node.target)))
        for node in reversed(self._views):
            if not node.users:
                self._graph.erase_node(node)
        if unserved:
            warnings.warn(f"These have no quantized form, and read float weights: {sorted(unserved)}", stacklevel=1)

    def _add_input(self, name: str, tensor: Tensor) -> fx.Node:
        inputs = self._graph.find_nodes(op="placeholder")
        with self._graph.inserting_after(inputs[-1]):
            node = self._graph.placeholder(f"qpass_{name}_{len(inputs)}")
        with self._fake_mode:
            node.meta["example_value"] = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        node.meta["tensor_dict"] = {"_dynamo_static_input_type": "unguarded"}
        node._dynamo_source = ConstantSource(node.name)  # type: ignore[attr-defined]
        return node

    def _replace(self, node: fx.Node) -> bool:
        """False if the node has to keep its float weight."""
        if isinstance(node.target, torch._ops.HigherOrderOperator) or "example_value" not in node.meta:
            return False
        sources = list(dict.fromkeys(self._sources(node)))
        try:
            piece = self._trace(node, sources)
        except _DEPENDS_ON_VALUES:
            return False
        if piece is None:
            self._views[node] = None
            return True
        if node.target is not torch.nn.functional.embedding and not any(n.target in _PRODUCTS for n in piece.nodes):
            return False
        for part in piece.nodes:
            part.meta = {}
        with self._graph.inserting_before(node.next):
            result = self._graph.graph_copy(piece, dict(zip(piece.find_nodes(op="placeholder"), sources, strict=True)))
        if isinstance(result, fx.Node):
            self._take_over(node, result)
        else:
            for item in list(node.users):  # Dynamo unpacks a tuple at once.
                self._take_over(item, result[item.args[1]])  # type: ignore[index]
            if not node.users:
                self._graph.erase_node(node)
        return True

    def _take_over(self, old: fx.Node, new: Any) -> None:
        users, value = list(old.users), old.meta.get("example_value")
        if users and isinstance(value, Tensor):
            if value.requires_grad:
                with self._graph.inserting_after(max(old, new)):
                    new = self._graph.call_function(straight_through, (old, new))
            new.meta["example_value"] = value
        for user in users:
            user.replace_input_with(old, new)
        if not old.users:
            self._graph.erase_node(old)

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        """The nodes whose values `_evaluate` needs."""
        if node in self._weights:
            return list(self._store_inputs[self._weights[node].store].values())
        return [leaf for n in node.all_input_nodes for leaf in (self._sources(n) if n in self._views else [n])]

    def _trace(self, node: fx.Node, sources: list[fx.Node]) -> fx.Graph | None:
        """None if the node only takes a view of a weight."""
        is_view = False

        def run(*values: Any) -> Any:
            nonlocal is_view
            result = self._evaluate(node, dict(zip(sources, values, strict=True)))
            is_view = any(isinstance(leaf, QuantizedWeight) for leaf in pytree.tree_leaves(result))
            return None if is_view else result

        with self._fake_mode, enable_python_dispatcher(), torch.no_grad(), _autocast_of(node):
            piece = make_fx(run)(*(source.meta["example_value"] for source in sources))
        return None if is_view else piece.graph

    def _evaluate(self, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
        if (weight := self._weights.get(node)) is not None:
            store = copy.copy(weight.store)
            store._buffers = store._buffers | {name: values[n] for name, n in self._store_inputs[weight.store].items()}
            return dataclasses.replace(weight, store=store)
        arguments: Any = (node.args, node.kwargs)
        args, kwargs = fx.map_arg(arguments, lambda n: self._evaluate(n, values) if n in self._views else values[n])
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return _EQUIVALENTS.get(node.target, node.target)(*args, **kwargs)


def _autocast_of(node: fx.Node) -> torch.autocast:
    """The graph may switch autocast as it runs. The dtype of the node's result tells how it stood."""
    values = [leaf for leaf in pytree.tree_leaves(node.meta["example_value"]) if isinstance(leaf, Tensor)]
    if values and values[0].dtype in (torch.float16, torch.bfloat16):
        return torch.autocast(values[0].device.type, values[0].dtype, cache_enabled=False)
    return torch.autocast(values[0].device.type if values else "cpu", enabled=False)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded.clone()  # The model may write to it.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The value of `rounded` with the gradient of `exact`, whose own value is unused, so a compiler drops it."""
    return _StraightThrough.apply(exact, rounded.detach())
