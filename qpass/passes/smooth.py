"""SmoothQuant, with its strength chosen by each site's measured output error. Leaves the scales in the transform."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from qpass.graph.program import Program, Site
from qpass.numerics import int8, smoothing
from qpass.numerics.error import OutputError
from qpass.numerics.statistics import ChannelStatistics, typical_length
from qpass.numerics.transform import Transform
from qpass.passes.observe import observed
from qpass.recipe import Recipe

_STRENGTHS = (0.25, 0.4, 0.5, 0.6, 0.75)
# With fewer rows than this, a mean is mostly noise.
_FEWEST_ROWS_TO_CENTRE = 64
# In typical lengths. A few massive tokens, such as the first, would otherwise decide for all.
_LONGEST_ROW = 3


class _Candidate(NamedTuple):
    description: str
    scales: Tensor | None
    transform: Transform


def smooth(program: Program) -> None:
    def make_observer(site: Site) -> ChannelStatistics:
        return ChannelStatistics(site.width, site.transform.multiplier.device)

    for site, statistics in observed(program, "Smoothing", make_observer):
        if statistics is None:
            program.remark(site.parameters, "not smoothed: no data reached it")
            continue
        if program.has_real_data and (dead := int(((statistics.low == 0) & (statistics.high == 0)).sum())):
            program.remark(site.parameters, f"always zero in calibration: {dead} of {site.width} channels")
        best = _choose(site, statistics, program.recipe)
        site.transform, site.smoothing = best.transform, best.scales
        if best.scales is None:
            program.remark(site.parameters, "not smoothed: no strength lowered its error")
        else:
            program.record(site.parameters, best.description)


def _choose(site: Site, statistics: ChannelStatistics, recipe: Recipe) -> _Candidate:
    weight = site.matrix()
    rows, counts = statistics.sample.result()
    cap = _LONGEST_ROW * typical_length(rows, counts)
    error = OutputError(rows, counts * (cap / rows.norm(dim=-1)).nan_to_num(1).clamp(max=1) ** 2, weight)

    def measure(candidate: _Candidate) -> float:
        scale = int8.scale_for(error.peak(candidate.transform)) if recipe.activations == "static" else None
        return error(candidate.transform, recipe.activations != "float", scale)

    return min(_candidates(site.transform, statistics, weight.norm(dim=0), recipe), key=measure)


def _candidates(
    base: Transform, statistics: ChannelStatistics, weight_size: Tensor, recipe: Recipe
) -> Iterator[_Candidate]:
    strengths: tuple[float, ...] = _STRENGTHS
    if isinstance(recipe.smoothing, int | float):
        strengths = (recipe.smoothing,)
    else:
        yield _Candidate("", None, base)
    shift = statistics.mean if statistics.rows >= _FEWEST_ROWS_TO_CENTRE else 0 * statistics.mean
    # A rotated row's scale follows its channels' spread. Any other scale has to cover their peaks.
    sizes = [statistics.spread(shift)]
    if recipe.activations == "static" or base.block == 1:
        sizes.append(statistics.peak(shift))
    for size, strength in itertools.product(sizes, strengths):
        scales = smoothing.channel_scales(size, weight_size, strength, statistics.rows)
        yield _Candidate(f"smoothed {strength:g}", scales, Transform(shift, base.multiplier / scales, base.block))
