"""Move smoothing scales out of a site's kernel, into the norm or projection before it. Keeps the float function."""

import torch
from torch import Tensor

from qpass import progress
from qpass.graph import checks
from qpass.graph.channels import ChannelAnalysis, Fold
from qpass.graph.nodes import Declined
from qpass.graph.program import Program, Site, layer_name


def fold_scales(program: Program) -> None:
    sites = [site for site in program.sites if site.smoothing is not None]
    if not sites or program.trace is None:
        return
    analysis = ChannelAnalysis(program, program.trace)
    folded: dict[Site, tuple[Fold, Tensor]] = {}
    refusals: dict[Site, Declined] = {}
    try:
        with checks.keeping_function(program):
            for site in progress.track("Folding", sites):
                try:
                    fold = analysis.fold_for(site)
                    folded[site] = fold, _fold(site, fold)
                except Declined as refusal:
                    refusals[site] = refusal
    except Declined as refusal:
        folded, refusals = {}, dict.fromkeys(sites, refusal) | refusals

    for site, (fold, scales) in folded.items():
        shift, multiplier, _ = site.transform
        site.transform = site.transform._replace(shift=shift / scales, multiplier=multiplier * scales)
        program.record(site.parameters, f"folded into {layer_name(program.names[fold.absorbers[0].parameter][0])}")
    for site, reason in refusals.items():
        program.remark(site.parameters, f"scales stay in the kernel: {reason}")


def _fold(site: Site, fold: Fold) -> Tensor:
    """Returns what each input channel is now divided by. Channels with one source share the mean of their scales."""
    assert site.smoothing is not None
    logs = site.smoothing.log().cpu()
    shared = logs.new_zeros(fold.channels).scatter_reduce(0, fold.labels, logs, "mean", include_self=False).exp()
    edits = {}
    for absorber in fold.absorbers:
        value = absorber.parameter.detach().float() + absorber.offset
        edits[absorber.parameter] = value / _along(shared, absorber.axis, value) - absorber.offset
    for weight in site.weights:
        value = weight.parameter.detach().float()
        edits[weight.parameter] = value * _along(shared[fold.labels], weight.input_axis, value)
    checks.apply_checked(edits, fold.nodes)
    return shared[fold.labels].to(site.smoothing)


def _along(vector: Tensor, axis: int, like: Tensor) -> Tensor:
    return vector.to(like) if axis == -1 else torch.unsqueeze(vector.to(like), -1)
