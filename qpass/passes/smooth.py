"""SmoothQuant, with its strength chosen by each site's measured output error. Leaves the scales in the transform."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qpass.graph.program import Program, Site
from qpass.numerics import int8, smoothing
from qpass.numerics.error import OutputError
from qpass.numerics.statistics import ChannelStatistics, typical_length
from qpass.numerics.transform import Transform
from qpass.passes.observe import observed
from qpass.recipe import Recipe
import os

_STRENGTHS = (0.25, 0.4, 0.5, 0.6, 0.75)
# With fewer rows than this, a mean is mostly noise.
_FEWEST_ROWS_TO_CENTRE = 64


class _Candidate(NamedTuple):
    description: str
    scales: Tensor | None
    transform: Transform


def smooth(program: Program) -> None:
    def make_observer(site: Site) -> ChannelStatistics:
        return ChannelStatistics(site.width, site.transform.shift.device)

    for site, statistics in observed(program, "Smoothing", make_observer):
        if statistics is None:
            program.remark(site.parameters, "not smoothed: no data reached it")
            continue
        best = _choose(site, statistics, program.recipe)
        site.transform, site.smoothing = best.transform, best.scales
        if best.scales is None:
            program.remark(site.parameters, "not smoothed: no strength lowered its error")
        else:
            program.record(site.parameters, best.description)


def _choose(site: Site, statistics: ChannelStatistics, recipe: Recipe) -> _Candidate:
    weight = site.matrix()
    rows, counts = statistics.sample.result()
    # A few massive tokens, such as the first, would otherwise decide for all.
    cap = float(os.environ.get("CAP", 3)) * typical_length(rows, counts)
    error = OutputError(rows, counts * (cap / rows.norm(dim=-1)).nan_to_num(1).clamp(max=1) ** 2, weight)

    def measure(candidate: _Candidate) -> float:
        scale = int8.scale_for(error.peak(candidate.transform)) if recipe.activations == "static" else None
        return error(candidate.transform, recipe.activations != "float", scale)

    return min(_candidates(site, statistics, weight, recipe), key=measure)


def _candidates(site: Site, statistics: ChannelStatistics, weight: Tensor, recipe: Recipe) -> Iterator[_Candidate]:
    base = site.transform
    if recipe.smoothing == "auto":
        yield _Candidate("", None, base)
    shift = statistics.mean if statistics.rows >= _FEWEST_ROWS_TO_CENTRE else base.shift
    if os.environ.get("NOSHIFT"):
        shift = base.shift
    sizes = [(statistics.spread(shift), weight.norm(dim=0))]
    if recipe.activations == "static" or base.block == 1:
        sizes.append((statistics.peak(shift), weight.norm(dim=0)))
    for activation_size, weight_size in sizes:
        for strength in _STRENGTHS if recipe.smoothing == "auto" else (recipe.smoothing,):
            scales = smoothing.channel_scales(activation_size, weight_size, strength, statistics.rows)
            yield _Candidate(f"smoothed {strength:g}", scales, Transform(shift, base.multiplier / scales, base.block))
