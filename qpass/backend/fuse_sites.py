"""Run the layers of a site, such as Q, K and V, as one product. Their codes are adjacent already."""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import fx

import qpass.ops  # noqa: F401 (defines the operators)
from qpass.backend.aten import writes

LINEAR = torch.ops.qpass.linear.default


def fuse_sites(graph: fx.Graph) -> int:
    """Returns how many groups were fused."""
    siblings: dict[tuple[Any, ...], list[fx.Node]] = defaultdict(list)
    barriers = 0
    for node in graph.nodes:
        if node.target is LINEAR:
            x, bias, _, _, *site = cast(tuple[Any, ...], node.args)
            if (bias is None or bias.op in ("placeholder", "get_attr")) and not _was_written_to(x):
                siblings[x, barriers, *site].append(node)
        else:
            barriers += _is_barrier(node)
    runs = [run for nodes in siblings.values() for run in _adjacent(nodes) if len(run) > 1]
    for run in runs:
        _fuse(graph, run)
    return len(runs)


def _was_written_to(node: fx.Node) -> bool:
    """Then two layers may see different values. Dynamo's tensors count writes, also those through a view."""
    value = node.meta.get("example_value")
    return value is not None and value._version > 0


def _is_barrier(node: fx.Node) -> bool:
    """A switch of grad mode, or a write in an ATen graph: no product moves across one."""
    return writes(node) or getattr(node.target, "__name__", "") in (
        "_set_grad_enabled",
        "_enter_inference_mode",
        "_exit_inference_mode",
    )


def _range(node: fx.Node) -> tuple[int, int]:
    return node.args[2], node.args[3]  # type: ignore[return-value]


def _adjacent(nodes: list[fx.Node]) -> Iterator[list[fx.Node]]:
    run: list[fx.Node] = []
    for node in sorted((node for node in nodes if all(isinstance(end, int) for end in _range(node))), key=_range):
        if run and _range(run[-1])[1] != _range(node)[0]:
            yield run
            run = []
        run.append(node)
    yield run


def _fuse(graph: fx.Graph, run: list[fx.Node]) -> None:
    x, _, start, _, *site = run[0].args
    biases: list[Any] = [node.args[1] for node in run]
    sizes = [stop - first for first, stop in map(_range, run)]
    with graph.inserting_before(min(run)):
        bias = None
        if present := next(filter(None, biases), None):
            parts = [
                part or graph.call_method("new_zeros", (present, size))
                for part, size in zip(biases, sizes, strict=True)
            ]
            bias = graph.call_function(torch.cat, (parts,))
        fused = graph.call_function(LINEAR, (x, bias, start, _range(run[-1])[1], *site))
        pieces = graph.call_method("split", (fused, sizes, -1))
        # The model may take any view of a layer's output. Inductor drops the copies that are not needed.
        results = [
            graph.call_method("contiguous", (graph.call_function(operator.getitem, (pieces, index)),))
            for index in range(len(run))
        ]
    for node, result in zip(run, results, strict=True):
        node.replace_all_uses_with(result)
        graph.erase_node(node)
