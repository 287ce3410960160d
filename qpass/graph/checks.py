"""Checks that a fold kept the float function: at once on the nodes around it, and then on the live model."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from qpass.graph.adapter import Path, tensors_in
from qpass.graph.nodes import Declined
from qpass.graph.program import Program
from qpass.graph.replay import evaluate

Edits = dict[nn.Parameter, Tensor]


def apply_checked(edits: Edits, region: list[fx.Node]) -> None:
    """Give parameters new values if the region's results stay as they were on random input; else raise `Declined`."""
    before = _run_region(region)
    with undone_on_refusal(list(edits)):
        apply(edits)
        if not _agree(before, _run_region(region), 2e-2 if _has_half_precision(edits) else 1e-4):
            raise Declined("the fold changed its float result")


def apply(edits: Edits) -> None:
    for parameter, value in edits.items():
        parameter.data = value.to(parameter).contiguous()


@contextlib.contextmanager
def undone_on_refusal(parameters: list[nn.Parameter]) -> Iterator[None]:
    saved = {parameter: parameter.data for parameter in parameters}
    try:
        yield
    except Declined:
        for parameter, data in saved.items():
            parameter.data = data
        raise


@contextlib.contextmanager
def keeping_function(program: Program) -> Iterator[None]:
    """Undo the folds made inside, and raise `Declined`, if the live model's results change on any path."""
    assert program.example is not None
    model, expected = program.model, {}
    for path in program.adapter.paths(model, program.example):
        with contextlib.suppress(Exception):  # A path that the float model lacks has nothing to keep.
            expected[path] = _run_path(path, model)
    if not any(expected.values()):
        raise Declined("the model returns no float tensor to check a fold by")
    tolerance = 0.1 if _has_half_precision(model.parameters()) else 1e-3
    with undone_on_refusal(list(model.parameters())):
        yield
        if not all(_agree(before, _run_path(path, model), tolerance) for path, before in expected.items()):
            raise Declined("folding changed the model's float output")


def _run_path(path: Path, model: nn.Module) -> list[Tensor]:
    with torch.random.fork_rng(devices=[]):
        return [tensor for tensor in tensors_in(path(model)) if tensor.is_floating_point()]


def _run_region(region: list[fx.Node]) -> list[Tensor]:
    """The values of the region's last nodes. What comes into it is random, but the same on every run."""
    members, generator = set(region), torch.Generator().manual_seed(0)

    def is_of_parameters(node: fx.Node, depth: int = 4) -> bool:
        sources = node.all_input_nodes
        return node.op == "get_attr" or (depth > 0 and len(sources) == 1 and is_of_parameters(sources[0], depth - 1))

    @functools.cache
    def value_of(node: fx.Node) -> Any:
        if node in members or is_of_parameters(node):
            return evaluate(node, value_of)
        shape, dtype, device = node.meta["shape"], node.meta["dtype"], node.meta["device"]
        if not dtype.is_floating_point:
            return torch.ones(shape, dtype=dtype, device=device)
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    values = [value_of(node) for node in region]
    return [value for node, value in zip(region, values, strict=True) if members.isdisjoint(node.users)]


def _has_half_precision(parameters: Iterable[nn.Parameter]) -> bool:
    return any(parameter.element_size() == 2 for parameter in parameters)


def _agree(expected: list[Any], actual: list[Any], tolerance: float) -> bool:
    for before, after in zip(tensors_in(expected), tensors_in(actual), strict=True):
        finite = before.isfinite()
        before, after = before[finite].double(), after[finite].double()
        if not (before - after).norm() <= tolerance * before.norm():
            return False
    return True
