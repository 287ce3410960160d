"""Applying folds, each checked to keep the float function: on the nodes around it, and then on the live model."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from qpass import progress
from qpass.graph.adapter import Path, tensors_in
from qpass.graph.channels import ChannelAnalysis, Fold
from qpass.graph.nodes import Declined
from qpass.graph.program import Program, Site
from qpass.graph.replay import evaluate
from qpass.numerics.basis import Change, changed

T = TypeVar("T")
Edits = dict[nn.Parameter, list[Change]]

_HISTORY = "qpass_folds"


def fold_each(program: Program, sites: list[Site], fold: Callable[[Site, Fold], T], otherwise: str) -> dict[Site, T]:
    """Try a fold at each site. Returns the results of those that held; the others get a remark with the reason."""
    if not sites or program.trace is None:
        return {}
    analysis = ChannelAnalysis(program, program.trace)
    results: dict[Site, T] = {}
    refusals: dict[Site, str] = {}
    try:
        with keeping_function(program):
            for site in progress.track("Folding", sites):
                try:
                    results[site] = fold(site, analysis.fold_for(site))
                except Declined as refusal:
                    refusals[site] = str(refusal)
    except Declined as refusal:
        results, refusals = {}, dict.fromkeys(sites, str(refusal)) | refusals
    for site, reason in refusals.items():
        program.remark(site.parameters, f"{otherwise}: {reason}")
    return results


def apply_checked(edits: Edits, region: list[fx.Node]) -> None:
    """Change parameters if the region's results stay as they were on random input; else raise `Declined`."""
    before = _run_region(region)
    with undone_on_refusal(list(edits)):
        apply(edits)
        if not _agree(before, _run_region(region), 2e-2 if _has_half_precision(edits) else 1e-4):
            raise Declined("the fold changed its float result")


def apply(edits: Edits) -> None:
    for parameter, changes in edits.items():
        parameter.data = changed(parameter, changes)
        setattr(parameter, _HISTORY, [*history(parameter), changes])


def history(parameter: nn.Parameter) -> list[list[Change]]:
    """Each fold that it has been through."""
    return getattr(parameter, _HISTORY, [])


@contextlib.contextmanager
def undone_on_refusal(parameters: list[nn.Parameter]) -> Iterator[None]:
    saved = {parameter: (parameter.data, history(parameter)) for parameter in parameters}
    try:
        yield
    except Declined:
        for parameter, (data, folds) in saved.items():
            parameter.data = data
            setattr(parameter, _HISTORY, folds)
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
        return _random_value(node, generator)

    values = [value_of(node) for node in region]
    return [value for node, value in zip(region, values, strict=True) if members.isdisjoint(node.users)]


def _random_value(node: fx.Node, generator: torch.Generator) -> Tensor:
    """With the strides that it had, which a later view depends on. A mask or an index is all ones."""
    shape, stride, dtype, device = (node.meta[key] for key in ("shape", "stride", "dtype", "device"))
    length = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, stride, strict=True))
    flat = torch.randn(length, generator=generator, device="cpu") if dtype.is_floating_point else torch.ones(length)
    return flat.to(device, dtype).as_strided(shape, stride)


def _has_half_precision(parameters: Iterable[nn.Parameter]) -> bool:
    return any(parameter.element_size() == 2 for parameter in parameters)


def _agree(expected: list[Any], actual: list[Any], tolerance: float) -> bool:
    for before, after in zip(tensors_in(expected), tensors_in(actual), strict=True):
        finite = before.isfinite()
        before, after = before[finite].double(), after[finite].double()
        if not (before - after).norm() <= tolerance * before.norm():
            return False
    return True
