"""Give each value that passes between convolutions its unsigned grid. Needs the stages; leaves the layers' grids.

Values that are the same codes share a grid. Those joined by a sum or an average share its multiplier, which the layers
on both sides take into their weights.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor, fx

from qpass.graph.program import Program, UnsignedLayer
from qpass.graph.replay import ValueOf
from qpass.graph.stages import UNBOUNDED, Stage, overwritten_unseen, readers, shape_of
from qpass.numerics.unsigned import ChannelPeaks, RangeObserver, Role, equalizing_multiplier
from qpass.passes.probes import Probes, run_probes


class _Slot(NamedTuple):
    layer: UnsignedLayer
    role: Role


class _Sharing:
    """Which slots have one grid, and which one multiplier. The sets also hold the nodes that join them."""

    def __init__(self, program: Program) -> None:
        self.grids, self.multipliers = DisjointSet(), DisjointSet()
        self.slots: dict[_Slot, None] = {}
        self._channels: dict[Hashable, int] = {}
        self._model_inputs: list[fx.Node] = []
        self._bounds: dict[fx.Node, tuple[float, float]] = {}
        for trace, stages in program.stages.items():
            overwritten = overwritten_unseen(trace.graph)
            for stage in stages:
                self._add(stage, overwritten)

    def _add(self, stage: Stage, overwritten: set[fx.Node]) -> None:
        source, result = stage.sources[0], stage.result
        if stage.kind == "product":
            slot = self._slot(stage.layer, "input", source)
            if source not in overwritten:
                self._join(slot, source, has_same_codes=True)
                self._model_inputs += [source] * (source.op == "placeholder")
        else:
            for source in stage.sources:
                self._join(source, result, stage.keeps_codes)
        if stage.layer is not None and not stage.is_classifier:
            slot = self._slot(stage.layer, "sum" if stage.kind == "sum" else "output", result)
            self._join(slot, result, has_same_codes=True)
            self._bounds[result] = stage.bounds

    def _slot(self, layer: UnsignedLayer, role: Role, value: fx.Node) -> _Slot:
        slot = _Slot(layer, role)
        self.slots[slot], self._channels[slot] = None, shape_of(value)[1]
        self._join(slot, slot, has_same_codes=True)
        return slot

    def _join(self, first: Hashable, second: Hashable, has_same_codes: bool) -> None:
        for sets in (self.grids, self.multipliers):
            sets.add(first)
            sets.add(second)
        self.multipliers.merge(first, second)
        if has_same_codes:
            self.grids.merge(first, second)

    def width(self, slot: _Slot) -> int:
        return self._channels[slot]

    @functools.cached_property
    def channels(self) -> dict[Hashable, int]:
        """By shared multiplier. Flattening makes several inputs of each channel."""
        counts: dict[Hashable, int] = defaultdict(int)
        for slot, width in self._channels.items():
            counts[self.multipliers[slot]] = math.gcd(counts[self.multipliers[slot]], width)
        return counts

    def bounds(self, shared: Hashable) -> tuple[float, float]:
        """Those of the clamps that make the values on a grid."""
        known = [self._bounds[node] for node in self.grids.subset(shared) if node in self._bounds] or [UNBOUNDED]
        return min(low for low, _ in known), max(high for _, high in known)

    def is_model_input(self, shared: Hashable) -> bool:
        return any(self.multipliers[node] == shared for node in self._model_inputs)


def calibrate_convolutions(program: Program) -> None:
    if not program.unsigned:
        return
    sharing = _Sharing(program)
    multipliers = _multipliers(program, sharing)
    ranges = {sharing.grids[slot]: RangeObserver(multipliers[sharing.multipliers[slot]]) for slot in sharing.slots}
    _observe(program, "Finding ranges", lambda slot, values: ranges[sharing.grids[slot]].update(values))

    named = {sharing.grids[slot]: name for slot in sharing.slots if (name := slot.layer.recipe.observer) != "auto"}
    grids = {shared: own.grid(named.get(shared, "mse"), sharing.bounds(shared)) for shared, own in ranges.items()}
    for slot in sharing.slots:
        shared, parameters = sharing.grids[slot], [slot.layer.weight.parameter]
        multiplier = grids[shared].multiplier
        spread = multiplier.repeat_interleave(sharing.width(slot) // len(multiplier))
        slot.layer.grids[slot.role] = grids[shared]._replace(multiplier=spread)
        if slot.role == "input":
            program.record(parameters * bool((multiplier != 1).any()), "equalized")
            program.record(parameters, f"{named.get(shared, 'mse')} scale")
            if ranges[shared].is_all_zero:
                program.remark(parameters, "its input was always zero in calibration, so its range is a guess")


def _multipliers(program: Program, sharing: _Sharing) -> dict[Hashable, Tensor]:
    peaks: dict[_Slot, ChannelPeaks] = {}

    def update(slot: _Slot, values: Tensor) -> None:
        if slot not in peaks:
            peaks[slot] = ChannelPeaks(sharing.channels[sharing.multipliers[slot]], values.device)
        peaks[slot].update(values)
        if not peaks[slot].largest.isfinite().all():
            place = "input" if slot.role == "input" else "output"
            raise ValueError(f"The calibration data gives NaN or infinity at the {place} of {slot.layer.name}")

    _observe(program, "Equalizing", update)
    reaches: dict[Hashable, Tensor] = {}
    for slot, own in peaks.items():
        shared, reach = sharing.multipliers[slot], own.reach()
        reaches[shared] = reach.maximum(reaches.get(shared, reach))
    # Nothing before the model's input could take a multiplier in.
    plain = {sharing.multipliers[slot] for slot in sharing.slots if slot.layer.recipe.smoothing is None}
    return {
        shared: torch.ones_like(reach)
        if shared in plain or sharing.is_model_input(shared)
        else equalizing_multiplier(reach)
        for shared, reach in reaches.items()
    }


def _observe(program: Program, title: str, update: Callable[[_Slot, Tensor], None]) -> None:
    run_probes(program, title, {trace: _probes(stages, update) for trace, stages in program.stages.items()})


def _probes(stages: list[Stage], update: Callable[[_Slot, Tensor], None]) -> Probes:
    probes: Probes = defaultdict(list)

    def watch(slot: _Slot, before: fx.Node, values: Callable[[ValueOf], Any]) -> None:
        probes[before].append(lambda value_of: update(slot, values(value_of).float()))

    sums = {stage.node: stage for stage in stages if stage.kind == "sum"}
    for stage in stages:
        if stage.kind == "product":
            watch(_Slot(stage.layer, "input"), stage.node, functools.partial(_value, stage.sources[0]))
        if stage.layer is None or stage.is_classifier:
            continue
        slot, users = _Slot(stage.layer, "sum" if stage.kind == "sum" else "output"), readers(stage.result)
        total = sums.get(users[0]) if len(users) == 1 else None
        if total is not None and total.bounds[0] == 0 and len(set(total.sources)) == 2:
            watch(slot, total.node, functools.partial(_felt_addend, stage.result, total))
        else:
            watch(slot, stage.result.next, functools.partial(_value, stage.result))
    return probes


def _value(node: fx.Node, value_of: ValueOf) -> Tensor:
    return value_of(node)


def _felt_addend(node: fx.Node, total: Stage, value_of: ValueOf) -> Tensor:
    """Once an addend is low enough for the ReLU after the sum to give zero, its grid need not go any lower."""
    (other,) = set(total.sources) - {node}
    return value_of(node).maximum(-value_of(other).clamp(min=0))
