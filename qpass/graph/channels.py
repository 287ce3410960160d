"""Follow a site's channels back to the parameters that could absorb a scale or a rotation of them.

Each element of a producer's output is labelled with its channel, and the labels are pushed through the graph. Operators
that only move data run on the labels themselves, so heads, splits and repeats need no rule of their own. A fold is
possible when the labels reach the site and nothing else.
"""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from qpass.graph.capture import Trace
from qpass.graph.nodes import RESHAPES, Declined, describe, is_copy, keeps_rows, name_of, operand, parameter_of
from qpass.graph.products import Product
from qpass.graph.program import Program, Site, layer_name
from qpass.graph.replay import evaluate

_UNLABELLED = -1
_MOVES = frozenset({"transpose", "permute", "movedim", "expand", "repeat", "repeat_interleave", "slice", "narrow"}) | {
    *("select", "split", "split_with_sizes", "chunk", "unbind", "getitem", "cat", "stack"),
}
_COMMUTE_WITH_SCALING = ("relu", "leaky_relu", "neg")
_READ_NO_VALUES = (
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "new_empty",
    "new_zeros",
    "new_ones",
    "new_full",
)
_MIXED_OPERAND = {"scaled_dot_product_attention": 2, "matmul": 1, "bmm": 1}
_NORM_GAIN_OPERAND = {"layer_norm": 2, "rms_norm": 2}


@dataclass
class Absorber:
    """A parameter that acts as `parameter + offset`, and whose `axis` runs over the producer's channels."""

    parameter: nn.Parameter
    axis: int = -1
    offset: float = 0


@dataclass
class Fold:
    producer: fx.Node
    absorbers: list[Absorber]  # First the gain or weight, then biases.
    labels: Tensor  # For each input channel of the site, the producer's channel that it comes from.
    nodes: list[fx.Node] = field(default_factory=list)  # From the producer to the site's products.
    head_width: int | None = None  # If the channels pass through attention.

    @property
    def channels(self) -> int:
        return self.producer.meta["shape"][-1]

    @property
    def is_gain(self) -> bool:
        return self.absorbers[0].parameter.ndim == 1


class ChannelAnalysis:
    def __init__(self, program: Program, trace: Trace) -> None:
        self._program, self._trace = program, trace
        self._unseen_code = program.adapter.unseen_code(program.model)
        self.products = {p.node: p for site in program.sites for p in site.products.get(trace, ())}

    def fold_for(self, site: Site) -> Fold:
        """Where the site's input can be changed at its source; raises `Declined` with the reason if nowhere."""
        if self._unseen_code:
            raise Declined(self._unseen_code)
        products = site.products.get(self._trace, [])
        if len({product.weight for product in products}) < len(site.weights):
            raise Declined("the example input does not reach it")
        if any(len(weight.names) > 1 or weight.is_looked_up for weight in site.weights):
            raise Declined("its weight is tied")
        if len(products) > len(site.weights) or not all(product.is_whole for product in products):
            raise Declined("its weight is used more than once, or in parts")
        refusals = []
        for route in self._routes(products[0].input):
            try:
                return self._fold_along(route, products)
            except Declined as refusal:
                refusals.append(refusal)
        raise refusals[0] if refusals else Declined("its input does not come straight from a norm or a projection")

    def absorbers_of(self, node: fx.Node) -> list[Absorber]:
        """The parameters that set this node's channels, if there are any and nothing else depends on them."""
        if product := self.products.get(node):
            if not product.is_whole:
                raise Declined("the projection before it is used in parts")
            weight = Absorber(self._own(product.weight), -1 if product.transposed else -2)
            return [weight] if product.bias is None else [weight, self._vector(product.bias, node)]
        if (at := _NORM_GAIN_OPERAND.get(name_of(node))) is not None:
            bias = operand(node, at + 1)
            return [self._vector(vector, node) for vector in (node.args[at], bias) if isinstance(vector, fx.Node)]
        return [self._vector(next(filter(_is_vector, node.args)), node)]

    def _routes(self, node: Any, after: tuple[fx.Node, ...] = ()) -> Iterator[tuple[fx.Node, ...]]:
        """Chains of nodes from a producer to `node`, along which a channel's scale would carry."""
        if not isinstance(node, fx.Node):
            return
        name, route = name_of(node), (node, *after)
        has_gain = name in _NORM_GAIN_OPERAND and operand(node, _NORM_GAIN_OPERAND[name]) is not None
        if node in self.products or has_gain or (name == "mul" and any(map(_is_vector, node.args))):
            yield route
        elif name == "mul" or (name == "add" and any(map(_is_vector, node.args))):
            for source in node.args:
                yield from self._routes(source, route)
        elif name in _MIXED_OPERAND:
            yield from self._routes(node.args[_MIXED_OPERAND[name]], route)
        elif name in (*_MOVES, *RESHAPES, *_COMMUTE_WITH_SCALING, "div") or is_copy(node):
            yield from self._routes(node.args[0], route)

    def _fold_along(self, route: tuple[fx.Node, ...], products: list[Product]) -> Fold:
        producer = route[0]
        every_channel = torch.arange(producer.meta["shape"][-1], dtype=torch.int32, device="cpu")
        labels = every_channel.expand(producer.meta["shape"])
        for source, node in itertools.pairwise(route):
            labels = _push(node, {source: labels})
        fold = Fold(producer, self.absorbers_of(producer), _per_channel(labels).long())

        # Again with just the channels that arrived, and now to every reader.
        arrived = torch.where(torch.isin(every_channel, fold.labels), every_channel, _UNLABELLED)
        self._spread(fold, arrived.expand(producer.meta["shape"]), {product.node: product for product in products})
        scope = self._trace.innermost_call(fold.nodes)
        for name, parameter in scope.module.named_parameters(scope.name):
            if parameter not in self._trace.attributes:
                raise Declined(f"{layer_name(name)} was not traced, and may read its input too")
        return fold

    def _spread(self, fold: Fold, labels: Tensor, products: dict[fx.Node, Product]) -> None:
        labelled: dict[fx.Node, Any] = {}
        waiting = [(0, fold.producer)]
        while waiting:
            _, node = heapq.heappop(waiting)
            if product := products.get(node):
                if product.bias in labelled or not torch.equal(
                    _per_channel(labelled[product.input]).long(), fold.labels
                ):
                    raise Declined("its layers read the same values differently")
                fold.nodes.append(node)
                continue
            result = labels if node is fold.producer else _push(node, labelled)
            if result is None or (isinstance(result, Tensor) and (result == _UNLABELLED).all()):
                continue
            if "watched_by" in node.meta:
                raise Declined(f"its input is seen by {node.meta['watched_by']}")
            if name_of(node) == "add":
                if node.meta["shape"][-1] != fold.channels or not torch.equal(
                    _per_channel(result), _per_channel(labels)
                ):
                    raise Declined("a bias is added to only a part of its input")
                fold.absorbers.append(self._vector(next(filter(_is_vector, node.args)), node))
            elif name_of(node) in _MIXED_OPERAND and node is not fold.producer:
                fold.head_width = node.meta["shape"][-1]
            labelled[node] = result
            fold.nodes.append(node)
            for user in node.users:
                if (entry := (user.meta["position"], user)) not in waiting:
                    heapq.heappush(waiting, entry)
        if not products.keys() <= set(fold.nodes):
            raise Declined("its layers do not all read the same source")

    def _vector(self, node: Any, reader: fx.Node) -> Absorber:
        found = _as_vector(node)
        if found is None or found.parameter.shape != reader.meta["shape"][-1:]:
            raise Declined("the gain or bias before it is not a plain parameter")
        self._own(found.parameter)
        return found

    def _own(self, parameter: nn.Parameter) -> nn.Parameter:
        """The parameter, if it may be changed: it is not skipped or tied, and its value goes to one place."""
        names = self._program.names.get(parameter, [])
        if len(names) != 1:
            raise Declined(f"{layer_name(names[0]) if names else 'the parameter before it'} is tied")
        if parameter in self._program.skipped:
            raise Declined(f"{layer_name(names[0])} is left as it was ({self._program.skipped[parameter]})")
        node = self._trace.attributes[parameter]
        while len(node.users) == 1 and len((user := next(iter(node.users))).all_input_nodes) == 1:
            node = user
        if len(node.users) != 1:
            raise Declined(f"{layer_name(names[0])} is used more than once")
        return parameter


def _as_vector(node: Any) -> Absorber | None:
    """A one-dimensional parameter, perhaps cast, reshaped, or with a constant added, as in `1 + gain`."""
    offset = 0.0
    while isinstance(node, fx.Node):
        if (parameter := parameter_of(node)) is not None:
            return Absorber(parameter, offset=offset) if parameter.ndim == 1 and len(parameter) > 1 else None
        if name_of(node) == "add" and isinstance(node.args[1], int | float) and not node.kwargs:
            offset += node.args[1]
        elif not keeps_rows(node):
            break
        node = node.args[0]
    return None


def _is_vector(node: Any) -> bool:
    return _as_vector(node) is not None


def _per_channel(labels: Tensor) -> Tensor:
    rows = labels.reshape(-1, labels.shape[-1])
    if not len(rows) or not (rows == rows[0]).all():
        raise Declined("its channels are mixed with positions")
    return rows[0]


def _push(node: fx.Node, labelled: dict[fx.Node, Any]) -> Any:
    """The labels of this node's result, from those of its operands; None if it does not read their values."""
    name = name_of(node)
    marked = [index for index, source in enumerate(node.args) if isinstance(source, fx.Node) and source in labelled]
    if name in _READ_NO_VALUES or (name in ("type_as", "view_as") and marked == [1]):
        return None
    if name in _MOVES:
        return evaluate(node, lambda s: labelled[s] if s in labelled else _blank(s, node))
    if len(marked) == 1 and labelled.keys().isdisjoint(v for v in node.kwargs.values() if isinstance(v, fx.Node)):
        at, shape = marked[0], node.meta.get("shape")
        labels = labelled[operand(node, at)]
        if at == 0 and (is_copy(node) or name in _COMMUTE_WITH_SCALING or (name == "div" and not node.kwargs)):
            return labels.expand(shape)
        if name in RESHAPES and labels.numel() == node.meta["shape"].numel():
            return labels.reshape(shape)
        if name == "mul" or (name == "add" and not node.kwargs and _is_vector(node.args[1 - at])):
            return labels.expand(shape)
        if at == _MIXED_OPERAND.get(name) and labels.ndim > 1 and (labels == labels[..., :1, :]).all():
            return _after_mixing_positions(labels[..., :1, :], node.meta["shape"])
    raise Declined(f"its input is also read by {describe(node)}")


def _blank(source: fx.Node, reader: fx.Node) -> Tensor:
    if not source.meta["dtype"].is_floating_point:
        raise Declined(f"its input is also read by {describe(reader)}")
    return torch.full(source.meta["shape"], _UNLABELLED, dtype=torch.int32, device="cpu")


def _after_mixing_positions(labels: Tensor, shape: torch.Size) -> Tensor:
    if labels.ndim > 2 and labels.shape[-3] not in (1, shape[-3]):  # Query heads that share a value head.
        labels = labels.repeat_interleave(shape[-3] // labels.shape[-3], -3)
    return labels.expand(shape)
