"""SmoothQuant or AWQ, with the strength chosen by each site's output error. Leaves the scales in the transform."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from qpass.graph.program import Program, Site
from qpass.numerics import smoothing
from qpass.numerics.error import OutputError
from qpass.numerics.statistics import ChannelStatistics, typical_length
from qpass.numerics.transform import Transform
from qpass.passes.input_range import measure_clipping, search_clip
from qpass.passes.observe import Reading, observed

_STRENGTHS = (0.25, 0.4, 0.5, 0.6, 0.75)
_AWQ_STRENGTHS = tuple(step / 20 for step in range(20))
# With fewer rows than this, a mean is mostly noise.
_FEWEST_ROWS_TO_CENTRE = 64
# Where centring costs nodes of its own, the times that it must cut a site's squared error.
_GAIN_TO_CENTRE = 3
# In typical lengths. A few massive tokens, such as the first, would otherwise decide for all.
_LONGEST_ROW = 3


class _Candidate(NamedTuple):
    description: str
    scales: Tensor | None
    transform: Transform


class _Observer(ChannelStatistics):
    def __init__(self, site: Site) -> None:
        super().__init__(site.width, site.transform.multiplier.device)

    def update(self, reading: Reading) -> None:  # type: ignore[override]
        super().update(reading.rows)


def smooth(program: Program) -> None:
    sites = [site for site in program.sites if site.recipe.smoothing is not None]
    levelled = list(filter(_needs_only_level_weights, sites))
    for site in levelled:
        scales = smoothing.levelling_scales(site.matrix().norm(dim=0))
        _adopt(site, _scaled(site.transform, "weights levelled", None, scales), program)
    searched = [site for site in sites if site not in levelled]
    for site, statistics in observed(program, "Smoothing", searched, _Observer) if searched and program.data else ():
        if statistics is None:
            program.remark(site.parameters, "not smoothed: no data reached it")
            continue
        if program.has_real_data and (dead := int(((statistics.low == 0) & (statistics.high == 0)).sum())):
            program.remark(site.parameters, f"always zero in calibration: {dead} of {site.width} channels")
        _search(site, statistics, program)


def _needs_only_level_weights(site: Site) -> bool:
    """GPTQ makes up for an input's large channels by itself, so moving them into coarse weights would only harm."""
    recipe = site.recipe
    is_mixed = recipe.rotation != "heads"  # Unmixed, the large channels' own errors would outweigh the rest.
    return recipe.has_fine_input and recipe.smoothing == "auto" and recipe.rounding == "gptq" and is_mixed


def _adopt(site: Site, candidate: _Candidate, program: Program) -> None:
    site.transform, site.smoothing = candidate.transform, candidate.scales
    if candidate.scales is None:
        program.remark(site.parameters, "not smoothed: no strength lowered its error")
    else:
        program.record(site.parameters, candidate.description)


def _search(site: Site, statistics: ChannelStatistics, program: Program) -> None:
    weight = site.matrix()
    rows, counts = statistics.sample.result()
    cap = _LONGEST_ROW * typical_length(rows, counts)
    importance = counts * (cap / rows.norm(dim=-1)).nan_to_num(1).clamp(max=1) ** 2
    error = OutputError(rows, importance, weight)

    def measure(candidate: _Candidate) -> float:
        inputs = site.input_grid
        if inputs and site.recipe.activations == "static":
            inputs = inputs._replace(scale=inputs.scale_for(error.peak(candidate.transform)))
        is_costly = site.recipe.centring == "sparing" and candidate.transform.shift is not None
        return error(candidate.transform, site.weight_grid, inputs) * (_GAIN_TO_CENTRE if is_costly else 1)

    _adopt(site, min(_candidates(site, statistics, weight.norm(dim=0)), key=measure), program)
    search_clip(site, error, program)
    transformed = site.transform.of_input(rows)
    measure_clipping(site, transformed, counts)
    power = importance @ transformed.square()
    site.channel_power = (power / power.mean()).nan_to_num(1) + max(0.05, 10 / statistics.rows)


def _candidates(site: Site, statistics: ChannelStatistics, weight_size: Tensor) -> Iterator[_Candidate]:
    base, recipe = site.transform, site.recipe
    if recipe.smoothing == "awq":
        for strength in _AWQ_STRENGTHS:
            scales = smoothing.awq_scales(statistics.mean_magnitude, strength, statistics.rows)
            yield _scaled(base, f"AWQ {strength:g}", None, scales)
        return
    strengths: tuple[float, ...] = _STRENGTHS
    if isinstance(recipe.smoothing, int | float):
        strengths = (recipe.smoothing,)
    else:
        yield _Candidate("", None, base)
    shifts: list[Tensor | None] = [None]
    if recipe.centres_input and recipe.centring and statistics.rows >= _FEWEST_ROWS_TO_CENTRE:
        shifts = [statistics.mean, None] if recipe.centring == "sparing" else [statistics.mean]
    for shift in shifts:
        centre = torch.zeros_like(weight_size) if shift is None else shift
        # A rotated row's scale follows its channels' spread. Any other scale has to cover their peaks.
        sizes = [statistics.spread(centre)]
        if recipe.activations == "static" or base.block == 1:
            sizes.append(statistics.peak(centre))
        for size, strength in itertools.product(sizes, strengths):
            scales = smoothing.channel_scales(size, weight_size, strength, statistics.rows)
            yield _scaled(base, f"smoothed {strength:g}", shift, scales)


def _scaled(base: Transform, description: str, shift: Tensor | None, scales: Tensor) -> _Candidate:
    return _Candidate(description, scales, Transform(shift, base.multiplier / scales, base.block))
