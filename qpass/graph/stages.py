"""The part of a graph that can stay in integers: convolutions, and the sums, pools and reshapes between them.

It reads a calibration trace and a `torch.export` graph alike, and so finds the same stages in both.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from qpass.graph.nodes import CASTS, COPIES, RESHAPES, name_of, operand

UNBOUNDED = (-math.inf, math.inf)
_MAX_POOLS = ("max_pool1d", "max_pool2d", "max_pool3d")
_ADAPTIVE_POOLS = ("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
_READ_NO_VALUES = ("sym_size", "sym_numel", "sym_stride", "_assert_tensor_metadata")

# product: a convolution or a classifier.  sum: a residual add.  mean: over all positions.  average: over windows.
# The others hand on their source's codes. copy: all of them.  pick: the largest of each window.  flatten: as rows.
Kind = Literal["product", "sum", "mean", "average", "copy", "pick", "flatten"]


@dataclass(eq=False)
class Stage:
    """One operator, with the batch norm and the clamp that alone read its result."""

    kind: Kind
    nodes: list[fx.Node]
    sources: list[fx.Node]
    layer: Any = None  # A product's own. For a sum, that of the last product that it adds.
    norm: fx.Node | None = None
    bounds: tuple[float, float] = UNBOUNDED

    @property
    def node(self) -> fx.Node:
        return self.nodes[0]

    @property
    def result(self) -> fx.Node:
        return self.nodes[-1]

    @property
    def keeps_codes(self) -> bool:
        return self.kind in ("copy", "pick", "flatten")

    @property
    def is_classifier(self) -> bool:
        return self.kind == "product" and len(shape_of(self.node)) == 2


def find_stages(
    graph: fx.Graph, layer_of: Callable[[fx.Node], Hashable | None], is_constant: Callable[[fx.Node], bool]
) -> list[Stage]:
    """In the order that they run. `layer_of` names the layer of a node that is a quantized product."""
    stages: list[Stage] = []
    holding: dict[fx.Node, Stage] = {}  # By their results, those whose codes a later stage can read.
    taken: set[fx.Node] = set()
    overwritten = overwritten_unseen(graph)
    for node in graph.nodes:
        if node.op != "call_function" or node in taken:
            continue
        layer = layer_of(node)
        stage = _on_codes(node, holding) if layer is None else Stage("product", [node], [operand(node, 0)], layer)
        if stage is None:
            continue
        stages.append(stage)
        if not stage.is_classifier:
            if stage.kind in ("product", "sum"):
                _extend(stage, is_constant)
            taken.update(stage.nodes)
            if stage.result not in overwritten:
                holding[stage.result] = stage
    return stages


def _on_codes(node: fx.Node, holding: dict[fx.Node, Stage]) -> Stage | None:
    source, name = operand(node, 0), name_of(node)
    if not isinstance(source, fx.Node) or source not in holding:
        return None
    shape = shape_of(source)
    if name == "add":
        return _sum(node, holding)
    if _is_copy(node):
        return Stage("copy", [node], [source])
    if name in RESHAPES and shape_of(node) == (shape[0], math.prod(shape[1:])) and _keeps_dtype(node):
        return Stage("flatten", [node], [source])
    if _is_mean_of_positions(node):
        return Stage("mean", [node], [source])
    # With an axis less, a pool would take the batch for channels and pool over the channels.
    if name in _MAX_POOLS and len(shape) == int(name[-2]) + 2:
        return Stage("pick", [node], [source])
    return Stage("average", [node], [source]) if len(shape) == 4 and _is_plain_average(node) else None


def _sum(node: fx.Node, holding: dict[fx.Node, Stage]) -> Stage | None:
    sources: list[Any] = list(node.args)
    if node.kwargs or not all(isinstance(source, fx.Node) and source in holding for source in sources):
        return None
    addends = [holding[source] for source in sources]
    while any(stage.kind == "copy" for stage in addends):
        addends = [holding[stage.sources[0]] if stage.kind == "copy" else stage for stage in addends]
    products = [stage for stage in addends if stage.kind == "product"]
    if not products or shape_of(sources[0]) != shape_of(sources[1]):
        return None
    return Stage("sum", [node], sources, max(products, key=lambda stage: stage.node).layer)


def _extend(stage: Stage, is_constant: Callable[[fx.Node], bool]) -> None:
    while len(users := readers(stage.result)) == 1 and operand(users[0], 0) is stage.result:
        (user,), is_bare = users, stage.bounds == UNBOUNDED
        if is_bare and stage.kind == "product" and stage.norm is None and _is_fixed_norm(user, is_constant):
            stage.norm = user
        elif is_bare and (bounds := _bounds(user)):
            stage.bounds = bounds
        elif not _is_copy(user):
            return
        stage.nodes.append(user)


def _is_fixed_norm(node: fx.Node, is_constant: Callable[[fx.Node], bool]) -> bool:
    return name_of(node) == "batch_norm" and not node.args[5] and all(map(is_constant, node.all_input_nodes[1:]))


def _bounds(node: fx.Node) -> tuple[float, float] | None:
    """Those of a clamp that leaves zero alone."""
    name = name_of(node)
    if name in ("relu", "relu6"):
        return 0, 6 if name == "relu6" else math.inf
    if name not in ("hardtanh", "clamp", "clamp_min") or len(node.all_input_nodes) > 1 or node.kwargs:
        return None
    usual = (-1, 1) if name == "hardtanh" else UNBOUNDED
    low, high = (usual[end] if operand(node, end + 1) is None else operand(node, end + 1) for end in (0, 1))
    return (low, high) if low <= 0 < high else None


def _is_mean_of_positions(node: fx.Node) -> bool:
    name, rank = name_of(node), len(shape_of(operand(node, 0)))
    if name in _ADAPTIVE_POOLS:
        return rank == int(name[-2]) + 2 and all(size == 1 for size in operand(node, 1))
    axes: Any = operand(node, 1) if name == "mean" and _keeps_dtype(node) else None
    return bool(axes) and {axis % rank for axis in axes} == set(range(2, rank))


def _is_plain_average(node: fx.Node) -> bool:
    """Runtimes differ on the divisor of a window that hangs over the edge, unless it counts the input alone."""
    may_overhang, counts_padding, divisor = operand(node, 4), operand(node, 5) is not False, operand(node, 6)
    return name_of(node) == "avg_pool2d" and divisor is None and not (may_overhang and counts_padding)


def _is_copy(node: fx.Node) -> bool:
    """A trace leaves out those that return their argument, and an export has them all."""
    name = name_of(node)
    if name.endswith("dropout"):
        return not (operand(node, 1) and operand(node, 2))
    return name in COPIES or (name in CASTS and _keeps_dtype(node))


def _keeps_dtype(node: fx.Node) -> bool:
    first, second = (n.meta["val"].dtype if "val" in n.meta else n.meta["dtype"] for n in (node, operand(node, 0)))
    return first == second


def shape_of(node: fx.Node) -> tuple[int, ...]:
    """As it was on the input that was traced."""
    sizes = getattr(node.meta.get("val"), "shape", node.meta.get("shape", ()))
    return tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in sizes)  # type: ignore[misc]


def readers(node: fx.Node) -> list[fx.Node]:
    """The users that read its values, and not just its shape."""
    return [user for user in node.users if name_of(user) not in _READ_NO_VALUES]


def overwritten_unseen(graph: fx.Graph) -> set[fx.Node]:
    """The values in memory that is written to under one name and then read under another, with no edge to show it."""
    aliases: dict[fx.Node, list[fx.Node]] = {}
    found: set[fx.Node] = set()
    shared: list[list[fx.Node]] = []
    for node in graph.nodes:
        source, schema = operand(node, 0), getattr(node.target, "_schema", None)
        is_view = schema is not None and any(result.alias_info for result in schema.returns)
        is_alias = is_view or name_of(node) == "getitem" or name_of(node).endswith("dropout")
        names = aliases[node] = aliases[source] if is_alias and isinstance(source, fx.Node) else []
        if schema is not None and schema.is_mutable and any(user > node for name in names for user in readers(name)):
            shared.append(names)
        names.append(node)
    return found.union(*shared)
