"""Measure how much the model's output feels each product: for each token, and between the outputs of each weight.

One backward pass a batch gives both. It starts from noise whose covariance is the curvature of the KL divergence from
the float model, or for a model that predicts no tokens, of its outputs' relative squared error.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from qpass import progress
from qpass.graph.adapter import Call
from qpass.graph.capture import Trace
from qpass.graph.products import Product
from qpass.graph.program import Program, Site, Weight
from qpass.graph.replay import ValueOf, float_step, replay
from qpass.numerics import divergence
from qpass.numerics.curvature import SecondMoments

# The curvature between outputs is kept in blocks, as wide as lets all of them fit in this.
_CURVATURE_BYTES = 2**31
_MANY_BATCHES = 24
_BLOCKS = (2048, 1024, 512, 256, 128, 64)


def measure_sensitivity(program: Program, sites: list[Site], with_curvature: bool = True) -> None:
    """Leaves each site's `sensitivities`, and its weights' `curvature`. A model with no gradient gets a note."""
    weights = [(site, weight) for site in sites for weight in site.weights]
    for site, weight in weights:
        rows = site.transform.of_weight(weight.matrix().to(site.transform.multiplier))
        weight.row_sizes = rows.square().mean(-1).sqrt()
    # A head has too many outputs for what they would gain, and each expert sees too few rows.
    curved = [w for _, w in weights if with_curvature and w.parameter.ndim == 2 and w.parameter not in program.heads]
    outputs = [len(weight.matrix()) for weight in curved]
    block = next((size for size in _BLOCKS if 4 * sum(n * min(n, size) for n in outputs) <= _CURVATURE_BYTES), 32)
    for weight, count in zip(curved, outputs, strict=True):
        assert weight.row_sizes is not None
        weight.curvature = [
            SecondMoments(len(part), part.device) for part in weight.row_sizes.chunk(-(-count // block))
        ]

    generator = torch.Generator().manual_seed(0)
    try:
        for batch, (trace, call) in progress.track("Weighing", _batches_to_weigh(program) if sites else ()):
            with torch.enable_grad(), _saving_where_the_model_lies(program):
                _backward(program, sites, trace, call, batch, generator)
    except RuntimeError as error:
        for site, weight in weights:
            site.sensitivities, weight.curvature = {}, []
        program.notes.append(f"Rounding ignores the output's curvature: {str(error).splitlines()[0]}")


def _batches_to_weigh(program: Program) -> Iterator[tuple[int, tuple[Trace, Call]]]:
    """A backward pass costs as much as all the rest. Of many batches with one graph, half tell nearly as much."""
    sharing = collections.Counter(trace for trace, _ in program.traced_data)
    seen: collections.Counter[Trace] = collections.Counter()
    for batch, (trace, call) in enumerate(program.traced_data):
        seen[trace] += 1
        if sharing[trace] < _MANY_BATCHES or seen[trace] % 2:
            yield batch, (trace, call)


def _saving_where_the_model_lies(program: Program) -> Any:
    """Otherwise a device that only calibrates would end up holding every weight."""
    is_lent = program.device is not None and program.device.type != "cpu" and next(iter(program.names)).is_cpu
    return torch.autograd.graph.save_on_cpu() if is_lent else contextlib.nullcontext()


def _backward(
    program: Program, sites: list[Site], trace: Trace, call: Call, batch: int, generator: torch.Generator
) -> None:
    watched = {p.node: (site, p, group[0]) for site in sites for group in site.by_activation(trace) for p in group}
    step = float_step(call, program.device)

    def watching(node: fx.Node, value_of: ValueOf) -> Any:
        if node in watched:
            site, product, first = watched[node]
            rows = product.rows_of(value_of(product.input).detach()).to(site.transform.multiplier)
            collect = functools.partial(_collect, site, product, batch, first.node, site.transform.lengths(rows))
            value = step(node, value_of)
            value = value if value.requires_grad else value.requires_grad_().clone()  # A leaf cannot be written to.
            value.register_hook(collect)
            return value
        value = step(node, value_of)
        if node.op == "output" and (probes := list(_probes(program, call, value, generator))):
            torch.autograd.backward([output for output, _ in probes], [gradient for _, gradient in probes])
        return value

    collections.deque(replay(trace, watching), maxlen=0)


def _probes(
    program: Program, call: Call, outputs: list[Tensor], generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Outputs, each with the gradient to send back from it."""
    for output in (output for output in outputs if output.requires_grad and output.numel()):
        value = output.detach()
        if output is outputs[0] and program.adapter.next_tokens(program.model, call, value) is not None:
            yield output, divergence.curvature_noise(value, generator)
            return
        size = value.float().nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-6)
        yield output, (divergence.signs(value.shape, generator).to(size) / size).to(output.dtype)


def _collect(site: Site, product: Product, batch: int, reader: fx.Node, lengths: Tensor, gradient: Tensor) -> None:
    weight: Weight = next(weight for weight in site.weights if weight.parameter is product.weight)
    assert weight.row_sizes is not None
    # Rounding errors go with the size of their row, so that is the unit of each output.
    sizes = weight.row_sizes if product.is_whole else weight.row_sizes.mean()
    felt = product.rows_of(gradient).to(lengths).nan_to_num(0, 0, 0) * sizes
    sensitivity = felt.norm(dim=-1)
    known = site.sensitivities.setdefault(reader, {})
    known[batch] = sensitivity.hypot(known[batch]) if batch in known else sensitivity
    if product.is_whole and weight.curvature:
        felt *= (lengths / sensitivity).nan_to_num(0, 0, 0).sqrt()[:, None]
        for moments, part in zip(weight.curvature, felt.chunk(len(weight.curvature), -1), strict=True):
            moments.update(part)
