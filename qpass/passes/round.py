"""Round each site: its input's static scale if the recipe has one, then the weights' codes."""

import torch
from torch import Tensor

from qpass import progress
from qpass.graph.program import Program, Site
from qpass.kernels.operands import Operands
from qpass.numerics import packing
from qpass.numerics.correction import Drift
from qpass.numerics.curvature import SecondMoments, inverse_factor
from qpass.numerics.rounding import Channels, Outputs, Rounded, round_weight
from qpass.passes.input_range import RangeObserver, set_static_scale
from qpass.passes.observe import Reading, observed

# The rows, for each channel or output, at which measured correlations count as much as their absence.
_CAUTION = 7
_FEWEST_ROWS = 16


class _RoundingObserver:
    """Sees the input as the kernel will multiply it."""

    def __init__(self, site: Site) -> None:
        self._site, recipe = site, site.recipe
        adapts = recipe.rounding == "gptq" or recipe.correction is not None
        self.range = RangeObserver() if recipe.activations == "static" else None
        self.hessian: SecondMoments | None = None
        self.drift: Drift | None = None
        if adapts and recipe.weight_bits is not None and not site.is_looked_up:
            self.hessian = SecondMoments(packing.padded(site.width), site.transform.multiplier.device)

    def update(self, reading: Reading) -> None:
        site = self._site
        rows = site.transform.of_input(reading.rows)
        if self.range:
            self.range.update(rows)
        if self.hessian is None:
            return
        if site.input_grid and site.input_grid.bits < 8 and not self.range:
            rows = site.input_grid.snap(rows)
        # Halfway between counting every token alike and counting its true cost, which a few tokens would dominate.
        length = rows.norm(dim=-1)
        factor = ((1 if reading.sensitivity is None else reading.sensitivity) / length).sqrt()
        factor = factor.where(length > 1e-15, 0)[:, None]
        errors = None if reading.exact is None else site.transform.of_input(reading.exact).sub_(rows).mul_(factor)
        self.hessian.update(rows.mul_(factor))
        if site.recipe.correction is not None and errors is not None:
            stream = None if reading.stream_error is None else reading.stream_error * factor
            self.drift = self.drift or Drift(site.transform.of_weight(site.matrix()), stream is not None)
            self.drift.update(rows, errors, stream)


def round_sites(program: Program) -> None:
    """Leaves each site's operands, with plain codes, on the device of its weights."""
    recipes = [site.recipe for site in program.sites]
    corrects = any(recipe.correction is not None for recipe in recipes)
    if corrects or any(recipe.rounding == "gptq" or recipe.activations == "static" for recipe in recipes):
        for site, observer in observed(program, "Rounding", program.sites, _RoundingObserver, in_turn=corrects):
            _remark_on_reach(site, observer is not None, program)
            _round(site, observer, program)
    else:
        for site in progress.track("Rounding", program.sites):
            _round(site, None, program)


def _remark_on_reach(site: Site, is_reached: bool, program: Program) -> None:
    if not is_reached:
        program.remark(site.parameters, "no calibration data reached it")
        return
    for stack in (parameter for parameter in site.parameters if parameter.ndim == 3):
        if missed := sorted(set(range(len(stack))) - site.experts_reached):
            program.remark([stack], f"no calibration data reached experts {missed}, which take the others' scales")


def _round(site: Site, observer: _RoundingObserver | None, program: Program) -> None:
    transform, weight, grid = site.transform, site.matrix(), site.weight_grid
    shift = offset = None
    if site.recipe.centres_input:
        shift = torch.zeros_like(transform.multiplier) if transform.shift is None else transform.shift
        offset = weight @ shift
    weight = transform.of_weight(weight)
    if site.recipe.activations == "static":
        set_static_scale(site, weight, observer.range if observer else None, program)
    rounded = _codes(site, weight, observer, program) if grid else Rounded(weight, weight.new_ones(len(weight)), None)

    operands = Operands(rounded.codes, rounded.scale, offset, shift, transform.multiplier, block=transform.block)
    if inputs := site.input_grid:
        operands = operands._replace(input_scale=inputs.scale, input_clip=inputs.clip)
    operands = operands._replace(
        input_bits=inputs.bits if inputs else 0, input_symmetric=not inputs or inputs.symmetric
    )
    if grid and grid.word is not None:
        operands = operands._replace(groups=rounded.groups, bits=grid.bits, group_size=grid.size_for(weight.shape[1]))
    site.rounded = operands.to(site.weights[0].parameter.device)
    site.sensitivities = {}


def _codes(site: Site, weight: Tensor, observer: _RoundingObserver | None, program: Program) -> Rounded:
    recipe, grid, width = site.recipe, site.weight_grid, weight.shape[1]
    assert grid is not None
    power = weight.new_ones(width) if site.channel_power is None or site.is_looked_up else site.channel_power
    channels = Channels.independent(power, grid.size_for(width))
    if (hessian := _hessian(site, observer, program)) is not None:
        coupled = Channels.coupled(hessian, grid.size_for(width), recipe.activation_order)
        if observer and observer.drift:
            fixed = None if isinstance(recipe.correction, str) else recipe.correction
            weight, strength = observer.drift.corrected(coupled.inverse_root(), fixed)
            program.record(site.parameters, f"corrected {strength:.2f}")
        if recipe.rounding == "gptq":
            channels = coupled
            program.record(site.parameters, "GPTQ")
    parts = weight.split([len(site.rows_of(parameter)) for parameter in site.parameters])
    return round_weight(parts, grid, channels, _outputs(site, program), recipe.clip_search)


def _hessian(site: Site, observer: _RoundingObserver | None, program: Program) -> Tensor | None:
    if observer and observer.hessian and observer.hessian.rows >= _FEWEST_ROWS:
        return observer.hessian.damped(_CAUTION, site.transform.block)
    if observer and observer.hessian:
        program.remark(site.parameters, "no GPTQ: too few tokens reached it")
    elif observer and site.is_looked_up and site.recipe.rounding == "gptq":
        program.remark(site.parameters, "no GPTQ: it would make the embedding's rows less exact")
    return None


def _outputs(site: Site, program: Program) -> list[Outputs]:
    blocks = []
    for weight in site.weights:
        own = site.rows_of(weight.parameter)
        rows = torch.arange(own.start, own.stop, device=site.transform.multiplier.device)
        curvature, weight.curvature = weight.curvature, []
        if not curvature or weight.row_sizes is None or min(moments.rows for moments in curvature) < _FEWEST_ROWS:
            blocks.append(Outputs(rows))
            continue
        program.record([weight.parameter], "output curvature")
        for moments, some in zip(curvature, rows.chunk(len(curvature)), strict=True):
            matrix = moments.damped(_CAUTION)
            order = matrix.diagonal().argsort(descending=True, stable=True)
            sizes = weight.row_sizes[some - own.start]
            # A row of next to nothing has no room for another's error.
            has_room = sizes[order] > 1e-6 * sizes.max()
            order, rest = order[has_room], order[~has_room]
            blocks += [
                Outputs(some[order], inverse_factor(matrix[order][:, order]) * sizes[order]),
                Outputs(some[rest]),
            ]
    return blocks
