"""Round the weights of the unsigned layers, and correct their offsets. Needs their grids; leaves their operands."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from qpass.graph.grids import weight_grid
from qpass.graph.program import Program, UnsignedLayer
from qpass.graph.replay import ValueOf
from qpass.graph.stages import Stage
from qpass.kernels.operands import Operands
from qpass.numerics import packing
from qpass.numerics.curvature import SecondMoments
from qpass.numerics.patches import Window, as_matrix, for_each_weight
from qpass.numerics.rounding import Channels, round_weight
from qpass.passes.probes import Probes, run_probes

# The observers of one run through the data take about this much.
_BLOCK_BYTES = 2**30
# Neighbouring patches are much alike, so a sample of each image's tells nearly as much as all of them.
_PATCHES_AN_IMAGE = int(os.environ.get("PATCHES", 256))
_FEWEST_ROWS = 16
# As in `round.py`.
_CAUTION = float(os.environ.get("CAUTION", 7))


class _PatchObserver:
    """The mean patch of the multiplied input, and for GPTQ the patches' second moments."""

    def __init__(self, layer: UnsignedLayer) -> None:
        self._multiplier = layer.grids["input"].multiplier
        self._generator = torch.Generator().manual_seed(0)
        self._kernel = layer.weight.parameter.shape[2:]
        self._sum, self._count = self._multiplier.new_zeros(*self._kernel, len(self._multiplier)), 0
        self.hessian = SecondMoments(_width(layer), self._multiplier.device) if _uses_gptq(layer) else None

    @property
    def mean(self) -> Tensor:
        """[*kernel, channels]. Padding makes it differ from one kernel position to the next."""
        return self._sum / max(self._count, 1) * self._multiplier

    def update(self, stage: Stage, value_of: ValueOf) -> None:
        x = value_of(stage.sources[0]).to(self._multiplier)
        patches = Window.of(self._kernel, *stage.node.args[3:]).patches(x) if self._kernel else x
        places = patches.shape[: len(self._kernel) + 1]
        self._sum += patches.sum(tuple(range(len(places))))
        self._count += places.numel()
        if self.hessian is not None:
            chosen = torch.randperm(places.numel(), generator=self._generator, device="cpu")
            rows = patches[torch.unravel_index(chosen[: _PATCHES_AN_IMAGE * len(x)], places)]
            self.hessian.update((rows * self._multiplier).flatten(1))


def round_convolutions(program: Program) -> None:
    for block in _blocks(list(program.unsigned.values())):
        observers = {layer: _PatchObserver(layer) for layer in block}
        probes = {trace: _probes(stages, observers) for trace, stages in program.stages.items()}
        run_probes(program, "Rounding convolutions", probes)
        for layer in block:
            layer.rounded = _rounded(layer, observers[layer], program).to(layer.weight.parameter.device)
    stages = [stage for stages in program.stages.values() for stage in stages]
    program.record({stage.layer.weight.parameter for stage in stages if stage.norm}, "batch norm folds in on export")


def _probes(stages: list[Stage], observers: dict[UnsignedLayer, _PatchObserver]) -> Probes:
    probes: Probes = defaultdict(list)
    for stage in stages:
        if stage.kind == "product" and stage.layer in observers:
            probes[stage.node].append(functools.partial(observers[stage.layer].update, stage))
    return probes


def _width(layer: UnsignedLayer) -> int:
    return math.prod(layer.weight.parameter.shape[1:])


def _hessian_bytes(layer: UnsignedLayer) -> int:
    return torch.float32.itemsize * _width(layer) ** 2


def _uses_gptq(layer: UnsignedLayer) -> bool:
    return layer.recipe.rounding == "gptq" and layer.groups == 1 and _hessian_bytes(layer) <= _BLOCK_BYTES


def _blocks(layers: list[UnsignedLayer]) -> Iterator[list[UnsignedLayer]]:
    block: list[UnsignedLayer] = []
    for layer in layers:
        if sum(map(_hessian_bytes, filter(_uses_gptq, [*block, layer]))) > _BLOCK_BYTES:
            yield block
            block = []
        block.append(layer)
    if block:
        yield block


def _rounded(layer: UnsignedLayer, observer: _PatchObserver, program: Program) -> Operands:
    inputs, parameter, grid = layer.grids["input"], layer.weight.parameter, weight_grid(layer.recipe)
    assert grid is not None
    if parameter.shape[:2] == (layer.groups, 1) and layer.groups > 1:
        grid = grid._replace(limits_pairs=False)  # Depthwise kernels widen their bytes before they multiply.

    def met(values: Tensor) -> Tensor:
        each_position = values.expand(*parameter.shape[2:], -1)
        return as_matrix(for_each_weight(each_position, len(parameter), layer.groups))

    weight, width = as_matrix(parameter.detach().to(inputs.multiplier)) / met(inputs.multiplier), _width(layer)
    channels = Channels.independent(weight.new_ones(width), grid.size_for(width))
    if observer.hessian is not None and observer.hessian.rows >= _FEWEST_ROWS:
        hessian = observer.hessian.damped(_CAUTION)
        channels = Channels.coupled(hessian, grid.size_for(width), layer.recipe.activation_order)
        program.record([parameter], "GPTQ")
    codes, scale, _ = round_weight([weight], grid, channels)

    levels = codes * scale[:, None]
    lost_on_average = ((weight - levels) * met(observer.mean)).sum(1)
    offset = codes.sum(1) * scale * inputs.middle + lost_on_average
    program.record([parameter], "bias corrected")
    codes = F.pad(codes, (0, packing.padded(width) - width))
    return Operands(codes, scale, offset, inputs.middle / inputs.multiplier, inputs.multiplier, inputs.scale)
