"""Find the multiplications of an activation by a weight, whichever operator spells them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from qpass.graph.capture import Trace
from qpass.graph.nodes import describe, is_copy, keeps_rows, name_of, operand, parameter_of

_MATRIX_PRODUCTS = ("mm", "matmul", "bmm")
_GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm_fallback")


@dataclass(frozen=True)
class Product:
    node: fx.Node
    input: fx.Node
    bias: fx.Node | None
    weight: nn.Parameter
    transposed: bool  # The parameter is stored [inputs, outputs].
    is_whole: bool  # It multiplies by all of a single matrix, not by a slice or an expert.
    input_axis: int = -1
    experts: int | fx.Node | None = None  # Which of a stack it uses: one, some indices, or where each one's rows end.

    def rows_of(self, value: Tensor) -> Tensor:
        """Its input or its output as a matrix, with a row for each token."""
        return value.movedim(self.input_axis, -1).unsqueeze(0).flatten(0, -2)

    def experts_used(self, value: int | Tensor | None) -> list[int]:
        """From the value that `experts` took in a run."""
        if not isinstance(value, Tensor):
            return list(range(len(self.weight))) if value is None else [value]
        if name_of(self.node) in _GROUPED_PRODUCTS:
            value = value.diff(prepend=value.new_zeros(1)).nonzero()
        return value.flatten().tolist()


@dataclass
class WeightUses:
    """Everything that one trace does with one parameter."""

    products: list[Product] = field(default_factory=list)
    is_looked_up: bool = False
    other_reader: str | None = None


def weight_uses(trace: Trace) -> dict[nn.Parameter, WeightUses]:
    found = {}
    for node in trace.attributes.values():
        weight = parameter_of(node)
        if weight is not None and weight.ndim in (2, 3) and weight.is_floating_point():
            uses = found[weight] = WeightUses()
            for view, reader, flipped, is_whole in _readers(node, flipped=False, is_whole=weight.ndim == 2):
                if product := _as_product(reader, view, weight, flipped, is_whole):
                    uses.products.append(product)
                elif name_of(reader) == "embedding" and view is node:
                    uses.is_looked_up = True
                else:
                    uses.other_reader = describe(reader)
    return found


def _readers(view: fx.Node, flipped: bool, is_whole: bool) -> Iterator[tuple[fx.Node, fx.Node, bool, bool]]:
    """Through the views that a quantized weight can take without unpacking."""
    for user in view.users:
        name, is_source = name_of(user), operand(user, 0) is view
        if is_source and _flips(user):
            yield from _readers(user, not flipped, is_whole)
        elif is_source and is_copy(user) and name != "clone":
            yield from _readers(user, flipped, is_whole)
        elif is_source and _takes_rows(user):
            yield from _readers(user, flipped, False)
        else:
            yield view, user, flipped, is_whole


def _flips(node: fx.Node) -> bool:
    name, rank = name_of(node), len(node.meta.get("shape", ()))
    if name == "transpose":
        return {operand(node, 1) % rank, operand(node, 2) % rank} == {rank - 2, rank - 1}
    return name == "mT" or (name in ("t", "numpy_T", "matrix_H") and rank == 2)


def _takes_rows(node: fx.Node) -> bool:
    name, rank = name_of(node), len(operand(node, 0).meta.get("shape", ()))
    if name in ("select", "index"):
        return rank == 3 and (operand(node, 1) == 0 if name == "select" else len(operand(node, 1)) == 1)
    if name == "slice":
        return rank == 2 and not operand(node, 1) and operand(node, 4) in (None, 1)
    return name == "getitem" or (rank == 2 and name in ("chunk", "split", "split_with_sizes"))


def _as_product(node: fx.Node, view: fx.Node, weight: nn.Parameter, flipped: bool, is_whole: bool) -> Product | None:
    name = name_of(node)
    x: Any
    bias, transposed, axis = None, not flipped, -1
    if name == "linear" and operand(node, 1) is view:
        x, bias, transposed = node.args[0], operand(node, 2), flipped
    elif name == "addmm" and node.args[2] is view and not node.kwargs:
        bias, x = node.args[:2]
    elif name in (*_MATRIX_PRODUCTS, *_GROUPED_PRODUCTS) and node.args[1] is view:
        x = node.args[0]
    elif name in _MATRIX_PRODUCTS and len(operand(node, 1).meta["shape"]) > 1:
        x, transposed, axis = node.args[1], flipped, -2
    else:
        return None
    shape = view.meta["shape"]
    if x is view or x.meta["shape"][axis] != weight.shape[-2 if transposed else -1]:
        return None
    if (
        len(shape) == 3
        and name not in _GROUPED_PRODUCTS
        and (len(x.meta["shape"]), x.meta["shape"][0]) != (3, shape[0])
    ):
        return None
    experts = None if weight.ndim == 2 else _selector(node, view)
    return Product(node, x, bias, weight, transposed, is_whole and axis == -1, axis, experts)  # type: ignore[arg-type]


def _selector(product: fx.Node, view: fx.Node) -> int | fx.Node | None:
    if name_of(product) in _GROUPED_PRODUCTS:
        return operand(product, 2)
    while name_of(view) not in ("select", "index", "get_attr"):
        view = operand(view, 0)
    return operand(view, 1)[0] if name_of(view) == "index" else operand(view, 2)


def stream_joined(product: Product) -> fx.Node | None:
    """The earlier activation that the product's result is added to, if that is all that happens to it."""
    node = product.node
    while product.is_whole and len(node.users) == 1:
        user = next(iter(node.users))
        if name_of(user) == "add" and len(user.all_input_nodes) == 2 and not user.kwargs:
            other = next(source for source in user.all_input_nodes if source is not node)
            is_earlier = other.meta["position"] < product.node.meta["position"]
            return other if is_earlier and other.meta.get("shape") == node.meta["shape"] else None
        if not keeps_rows(user):
            break
        node = user
    return None


def routes(node: fx.Node) -> bool:
    """Whether these are a router's scores: they go to a top-k choice, where a small error picks another expert."""
    return any(
        name_of(user) == "topk"
        or ((keeps_rows(user) or name_of(user) in ("softmax", "sigmoid", "log_softmax")) and routes(user))
        for user in node.users
    )
