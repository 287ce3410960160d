"""Round each site: one static scale for all of its layers if the recipe has those, then the weights' codes."""

import torch
from torch import Tensor

from qpass import progress
from qpass.graph.program import Program, Site
from qpass.kernels.operands import Operands
from qpass.numerics import gptq, int8, packing
from qpass.numerics.error import OutputError
from qpass.numerics.observers import OBSERVERS, Histogram
from qpass.numerics.statistics import Hessian, RowSample
from qpass.passes.observe import observed
from qpass.recipe import Recipe


class _RoundingObserver:
    """Sees the input as the kernel will round it."""

    def __init__(self, site: Site, recipe: Recipe) -> None:
        self._transform = site.transform
        device = site.transform.multiplier.device
        self.hessian = Hessian(packing.padded(site.width), device) if recipe.rounding == "gptq" else None
        self.histogram = Histogram() if recipe.activations == "static" else None
        self.sample = RowSample()

    def update(self, rows: Tensor) -> None:
        rows = self._transform.of_input(rows)
        if self.hessian:
            self.hessian.update(rows)
        if self.histogram:
            self.histogram.update(rows)
            self.sample.update(rows)


def round_sites(program: Program) -> None:
    """Leaves each site's operands, with plain codes, on the device of its weights."""
    recipe = program.recipe
    if recipe.rounding == "gptq" or recipe.activations == "static":
        for site, observer in observed(program, "Rounding", lambda site: _RoundingObserver(site, recipe)):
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
    transform, weight = site.transform, site.matrix()
    shift = torch.zeros_like(transform.multiplier) if transform.shift is None else transform.shift
    offset, weight = weight @ shift, transform.of_weight(weight)
    input_scale = _static_scale(site, weight, observer, program) if program.recipe.activations == "static" else None
    if program.recipe.weight_bits is None:
        codes, scale = weight, torch.ones_like(offset)
    else:
        scale = int8.row_scales(weight)
        codes = _codes(site, weight, scale, observer.hessian if observer else None, program).to(torch.int8)
    home = site.weights[0].parameter.device
    tensors = codes.to(home), scale.flatten().to(home), offset.to(home), shift.to(home), transform.multiplier.to(home)
    input_scale = None if input_scale is None else input_scale.to(home)
    site.rounded = Operands(
        *tensors, input_scale, block=transform.block, input_bits=8 * (program.recipe.activations != "float")
    )


def _codes(site: Site, weight: Tensor, scale: Tensor, hessian: Hessian | None, program: Program) -> Tensor:
    if hessian is not None:
        if hessian.rows < site.width:
            program.remark(site.parameters, f"no GPTQ: {hessian.rows} tokens are too few for {site.width} channels")
        elif any(member.is_looked_up for member in site.weights):
            program.remark(site.parameters, "no GPTQ: it would make the embedding's rows less exact")
        else:
            program.record(site.parameters, "GPTQ")
            return gptq.round_weight(weight, scale, hessian.matrix, hessian.rows)
    return int8.round_to_grid(weight, scale)


def _static_scale(site: Site, weight: Tensor, observer: _RoundingObserver | None, program: Program) -> Tensor | None:
    """The scale, among the observers', that leaves the least error at the site's output."""
    if observer is None or observer.histogram is None or not observer.histogram.peak:
        program.remark(site.parameters, "scales each token, as the data gave no range for a static scale")
        return None
    names = OBSERVERS if program.recipe.observer == "auto" else [program.recipe.observer]
    scales = {name: int8.scale_for(weight.new_tensor([OBSERVERS[name](observer.histogram)])) for name in names}
    error = OutputError(*observer.sample.result(), weight)
    as_is = site.transform.identity(weight.shape[1], weight.device)
    best = min(scales, key=lambda name: error(as_is, True, scales[name]))
    program.record(site.parameters, f"{best} scale")
    return scales[best]
