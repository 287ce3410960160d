"""Kinds of node that several analyses look for."""

from typing import Any

from torch import fx, nn

CASTS = frozenset({"to", "_to_copy", "type_as"})
COPIES = frozenset({"alias", "clone", "contiguous", "detach", "dropout"})
RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as"})


class Declined(Exception):
    """A rewrite does not apply here. The message says why, and ends up in the summary."""


def name_of(node: fx.Node) -> str:
    """The operator's name, the same for its in-place form."""
    if node.op != "call_function":
        return node.op
    target: Any = node.target
    return getattr(target, "overloadpacket", target).__name__.removesuffix("_")


def operand(node: fx.Node, index: int) -> Any:
    return node.args[index] if index < len(node.args) else None


def parameter_of(node: Any) -> nn.Parameter | None:
    tensor = node.meta.get("tensor") if isinstance(node, fx.Node) else None
    return tensor if isinstance(tensor, nn.Parameter) else None


def is_copy(node: fx.Node) -> bool:
    """The same values as its first operand, in the same places, though perhaps in another float type."""
    if name_of(node) in CASTS:
        return node.meta["dtype"].is_floating_point and operand(node, 0).meta["dtype"].is_floating_point
    return name_of(node) in COPIES


def keeps_rows(node: fx.Node) -> bool:
    """A copy, or a reshape that leaves the last axis alone."""
    is_reshape = name_of(node) in RESHAPES and node.meta["dtype"] == operand(node, 0).meta["dtype"]
    return is_copy(node) or (is_reshape and node.meta["shape"][-1:] == operand(node, 0).meta["shape"][-1:])


def origin(node: fx.Node) -> fx.Node:
    """The node whose rows these are."""
    while keeps_rows(node):
        node = operand(node, 0)
    return node


def describe(node: fx.Node) -> str:
    return "the model's output" if node.op == "output" else f"`{name_of(node)}`"
