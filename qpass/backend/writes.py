"""Which nodes of an ATen graph write to which memory, for rewrites that move a read or drop a write."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from qpass.backend.match import Match, value

_CALLERS = 0  # All inputs count as one piece of memory: a later call may pass tensors that overlap.


def written_by(node: fx.Node) -> Iterator[fx.Node]:
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        yield from node.all_input_nodes
    elif isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable:
        for place, formal in enumerate(node.target._schema.arguments):
            if formal.alias_info is not None and formal.alias_info.is_write:
                given = node.args[place] if place < len(node.args) else node.kwargs.get(formal.name)
                yield from (leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, fx.Node))


def _storage(node: fx.Node) -> int | None:
    tensor = value(node)
    return tensor.untyped_storage()._cdata if isinstance(tensor, Tensor) and tensor.layout == torch.strided else None


class Writes:
    """Made once for a graph. It stays right as nodes come and go, if no new one writes."""

    def __init__(self, graph: fx.Graph) -> None:
        self._inputs = {_storage(node) for node in graph.nodes if node.op in ("placeholder", "get_attr")} - {None}
        self._writers: dict[int | None, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            for written in written_by(node):
                self._writers[self._memory(written)].append(node)

    def _memory(self, node: fx.Node) -> int | None:
        storage = _storage(node)
        return _CALLERS if storage in self._inputs else storage

    def objection(self, found: Match) -> str | None:
        """Why one node in the root's place, which writes nothing, could not stand for the match."""
        root, first = found.nodes[0], min(found.nodes)
        for operand in found.inputs:
            if (memory := self._memory(operand)) is None:
                continue
            writers = self._writers.get(memory, [])
            for writer in writers[bisect.bisect_left(writers, first) : bisect.bisect_right(writers, root)]:
                if not writer._erased and writer not in found.nodes:
                    return f"{writer} writes to {operand} in between"
                if writer in found.nodes and not _is_private(operand, found):
                    return f"{writer} writes to {operand}, which others may read"
        return None


def _is_private(operand: fx.Node, found: Match) -> bool:
    """A fresh tensor, which only one node of the match ever sees."""
    return (
        isinstance(operand.target, torch._ops.OpOverload)
        and all(_storage(source) != _storage(operand) for source in operand.all_input_nodes)
        and len(operand.users) == 1
        and sum(_storage(other) == _storage(operand) for other in found.inputs) == 1
        and found.leaves.count(operand) == 1
    )
