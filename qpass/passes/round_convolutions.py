"""Round the weights of the unsigned layers, and correct their offsets. Needs their grids; leaves their operands."""

import functools
import math
from collections import defaultdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qpass.graph.grids import weight_grid
from qpass.graph.program import Program, UnsignedLayer
from qpass.graph.replay import ValueOf
from qpass.graph.stages import Stage
from qpass.kernels.operands import Operands
from qpass.numerics import packing
from qpass.numerics.activations import ActivationGrid
from qpass.numerics.curvature import SecondMoments
from qpass.numerics.kernel_rounding import round_kernels
from qpass.numerics.patches import Window, as_matrix, for_each_weight
from qpass.numerics.rounding import Channels, Rounded, round_weight
from qpass.numerics.weights import WeightGrid
from qpass.passes.probes import Probes, run_probes

# Neighbouring patches are much alike, so a sample of each image's tells nearly as much as all of them.
_PATCHES_AN_IMAGE = 256
_FEWEST_ROWS = 16
# The patches, for each input, at which measured correlations count as much as their absence.
_CAUTION = 0.5
# GPTQ's time grows with the cube of a patch's width, while wide layers have few patches to learn from and gain little.
_WIDEST_FOR_GPTQ = 1024


class _PatchObserver:
    """The mean patch of the multiplied input, and for GPTQ the patches' second moments."""

    def __init__(self, layer: UnsignedLayer) -> None:
        self._grid = layer.grids["input"]
        self._multiplier = self._grid.multiplier
        self.clipped = self.values = 0
        self._generator = torch.Generator().manual_seed(0)
        self._kernel = layer.weight.parameter.shape[2:]
        self._sum, self._count = self._multiplier.new_zeros(*self._kernel, len(self._multiplier)), 0
        self._width = _hessian_width(layer)
        self.hessian = SecondMoments(self._width, self._multiplier.device) if self._width > 1 else None

    @property
    def mean(self) -> Tensor:
        """[*kernel, channels]. Padding makes it differ from one kernel position to the next."""
        return self._sum / max(self._count, 1) * self._multiplier

    def update(self, stage: Stage, value_of: ValueOf) -> None:
        x = value_of(stage.sources[0]).to(self._multiplier)
        steps = (x.movedim(1, -1) if self._kernel else x) * self._multiplier - self._grid.middle
        self.clipped += int(ActivationGrid(scale=self._grid.scale).clipped(steps).sum())
        self.values += x.numel()
        settings: Any = stage.node.args[3:]
        patches = Window.of(self._kernel, *settings).patches(x) if self._kernel else x
        places = patches.shape[: len(self._kernel) + 1]
        self._sum += patches.sum(tuple(range(len(places))))
        self._count += places.numel()
        if self.hessian is not None:
            chosen = torch.randperm(places.numel(), generator=self._generator, device="cpu")
            rows = patches[torch.unravel_index(chosen[: _PATCHES_AN_IMAGE * len(x)], places)]
            # Centred, since the offset makes up for the mean's share of the error.
            rows = rows * self._multiplier - self.mean
            is_whole = self._width == self._sum.numel()
            self.hessian.update((rows if is_whole else rows.movedim(-1, 1)).reshape(-1, self._width))


def round_convolutions(program: Program) -> None:
    if not program.unsigned:
        return
    observers = {layer: _PatchObserver(layer) for layer in program.unsigned.values()}
    probes = {trace: _probes(stages, observers) for trace, stages in program.stages.items()}
    run_probes(program, "Rounding convolutions", probes)
    for layer, observer in observers.items():
        layer.clip_rate = observer.clipped / max(observer.values, 1)
        layer.rounded = _rounded(layer, observer, program).to(layer.weight.parameter.device)
    stages = [stage for stages in program.stages.values() for stage in stages]
    program.record({stage.layer.weight.parameter for stage in stages if stage.norm}, "batch norm folds in on export")


def _probes(stages: list[Stage], observers: dict[UnsignedLayer, _PatchObserver]) -> Probes:
    probes: Probes = defaultdict(list)
    for stage in stages:
        if stage.kind == "product":
            probes[stage.node].append(functools.partial(observers[stage.layer].update, stage))
    return probes


def _width(layer: UnsignedLayer) -> int:
    return math.prod(layer.weight.parameter.shape[1:])


def _hessian_width(layer: UnsignedLayer) -> int:
    """The inputs that GPTQ passes errors between: a whole patch, one channel's kernel positions, or one alone."""
    if layer.recipe.rounding != "gptq":
        return 1
    widths = [_width(layer)] * (layer.groups == 1) + [math.prod(layer.weight.parameter.shape[2:]), 1]
    return next(width for width in widths if width <= _WIDEST_FOR_GPTQ)


def _rounded(layer: UnsignedLayer, observer: _PatchObserver, program: Program) -> Operands:
    inputs, parameter, grid = layer.grids["input"], layer.weight.parameter, weight_grid(layer.recipe)
    assert grid is not None
    if parameter.shape[:2] == (layer.groups, 1) and layer.groups > 1:
        grid = grid._replace(limits_pairs=False)  # Depthwise kernels widen their bytes before they multiply.

    def met(values: Tensor) -> Tensor:
        each_position = values.expand(*parameter.shape[2:], -1)
        return as_matrix(for_each_weight(each_position, len(parameter), layer.groups))

    weight, width = as_matrix(parameter.detach().to(inputs.multiplier)) / met(inputs.multiplier), _width(layer)
    codes, scale, _ = _codes(layer, weight, grid, observer, program)

    levels = codes * scale[:, None]
    lost_on_average = ((weight - levels) * met(observer.mean)).sum(1)
    offset = codes.sum(1) * scale * inputs.middle + lost_on_average
    program.record([parameter], "bias corrected")
    codes = F.pad(codes, (0, packing.padded(width) - width))
    return Operands(codes, scale, offset, inputs.middle / inputs.multiplier, inputs.multiplier, inputs.scale)


def _codes(
    layer: UnsignedLayer, weight: Tensor, grid: WeightGrid, observer: _PatchObserver, program: Program
) -> Rounded:
    width, parameters = weight.shape[1], [layer.weight.parameter]
    if observer.hessian is None or observer.hessian.rows < _FEWEST_ROWS:
        return round_weight([weight], grid, Channels.independent(weight.new_ones(width), grid.size_for(width)))
    hessian = observer.hessian.damped(_CAUTION)
    channels = Channels.coupled(hessian, grid.size_for(len(hessian)), layer.recipe.activation_order)
    if len(hessian) == width:
        program.record(parameters, "GPTQ")
        return round_weight([weight], grid, channels)
    program.record(parameters, "GPTQ within kernels")
    return round_kernels(weight, grid, channels)
