"""Mixed precision: the best model of a size, or the smallest under a KL divergence."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from qpass.evidence.evaluate import Exam, evaluate
from qpass.evidence.menu import Choice, Grid, Menu
from qpass.evidence.summary import summarize
from qpass.graph.adapter import Adapter
from qpass.graph.batches import Sample
from qpass.recipe import Recipe

# Gives a new quantized model from a recipe, the weights to leave in float, and calibration samples.
Build = Callable[[Recipe, Sequence[str], list[Sample]], nn.Module]

_GROUPS = {2: (64,), 3: (64, 32), 4: (64, 32), 5: (128, 64), 6: (128,), 7: (128,), 8: ("channel",)}
# Seven bits run at half the speed of eight, and save little.
_USUAL_BITS = (2, 3, 4, 5, 6, 8)
_PILOT_BITS = 4
_TOKENS_FOR_PILOT, _TOKENS_FOR_ESTIMATE = 8192, 2048
_SAMPLES_OF_OTHER_DATA = 64
_HELD_OUT_SHARE = 4
_USUAL_TRIALS, _MOST_TRIALS = 4, 10
# A model that uses this much of its KL is within a sixth of a bit of the smallest.
_NEAR_ENOUGH = 0.8


@dataclass(frozen=True)
class Budget:
    bits: float | None
    max_kl: float | None
    weight_bits: Iterable[int] | None

    def __post_init__(self) -> None:
        if self.bits is not None and self.max_kl is not None:
            raise ValueError("Give bits= or max_kl=, not both")
        for name, value in (("bits", self.bits), ("max_kl", self.max_kl)):
            if value is not None and (
                isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf
            ):
                raise ValueError(f"{name}= must be a number above 0, not {value!r}")
        if self.weight_bits is not None:
            given = tuple(self.weight_bits) if isinstance(self.weight_bits, Iterable) else ()
            if not self or not given or not set(given) <= _GROUPS.keys():
                raise ValueError("weight_bits= lists the widths, from 2 to 8, that bits= or max_kl= may choose from")
            object.__setattr__(self, "weight_bits", given)

    def __bool__(self) -> bool:
        return self.bits is not None or self.max_kl is not None


@dataclass
class Search:
    model: nn.Module
    adapter: Adapter
    recipe: Recipe
    resolve: Callable[[Recipe], Recipe]  # Raises for a recipe that the target cannot run.
    build: Build
    calibration: list[Sample]

    def menu(self, budget: Budget, probing: list[Sample]) -> Menu:
        grids = self._grids(budget.weight_bits or _USUAL_BITS)
        if not (probing := probing or self.calibration or self._stand_in()):
            raise ValueError("Mixed precision has to run the model: pass calibration= or example_inputs=")
        trial = min(grids, key=lambda grid: abs(grid["weight_bits"] - _PILOT_BITS))
        # What the user's overrides name is not ours to choose for, so it keeps the grid that they build on.
        usual = {field: getattr(self.recipe, field) for field in trial}
        kept = {pattern: usual | dict(changes) for pattern, changes in self.recipe.overrides}
        quick = replace(self.recipe, **trial, curvature=False, correction=None, overrides=kept)
        pilot = self.build(quick, (), self._spread(self.calibration, _TOKENS_FOR_PILOT))
        # From the other end, so that where there is enough data, the pilot was not fitted to it.
        probing = self._spread(probing[::-1], _TOKENS_FOR_ESTIMATE)
        return Menu(pilot, self.model, probing, self.adapter, self.recipe, self.resolve(self.recipe), grids)

    def best_within(self, bits: float, menu: Menu) -> tuple[Choice, nn.Module, dict[str, Any]]:
        aim = bits
        while (choice := menu.best_within(aim)) is not None:
            if menu.is_all_float(choice):
                raise ValueError(f"There is nothing to quantize: bits={bits:g} leaves room for every weight in float")
            result = self.build(choice.recipe, choice.protected, self.calibration)
            if (actual := summarize(result).bits) <= bits:
                return choice, result, {"bits": bits, "predicted_kl": choice.kl}
            aim = min(aim, choice.bits) - (actual - bits) - 1e-6
        least = math.ceil(100 * menu.fewest_bits) / 100
        raise ValueError(
            f"bits={bits:g} is too few: with its scales, this model takes at least {least:g} bits a weight"
        )

    def cheapest_under(
        self, max_kl: float, menu: Menu, held_out: list[Sample]
    ) -> tuple[Choice, nn.Module, dict[str, Any]]:
        """Each trial is measured, and tells how far off the predictions are."""
        best, aim = None, max_kl
        trials: dict[Choice, dict[str, Any]] = {}
        for attempt in range(_MOST_TRIALS):
            choice = menu.cheapest_under(aim)
            if choice is None or menu.is_all_float(choice) or (best and choice.bits >= best[0].bits):
                break
            if choice in trials:  # It failed, and its prediction was too low to move the aim past it.
                aim = 0.9 * choice.kl
                continue
            result = self.build(choice.recipe, choice.protected, self.calibration)
            scores = evaluate(result, self.model, Exam(self.adapter, held_out), allow_overlap=True)
            if (high := scores.intervals["kl"].high) == math.inf:
                raise ValueError("max_kl= has too little held-out data to tell its noise: give it at least two samples")
            trials[choice] = {"bits": choice.bits, "predicted_kl": choice.kl, "kl": scores.kl, "kl_at_most": high}
            best = (choice, result) if high <= max_kl else best
            if best and (_NEAR_ENOUGH * max_kl <= high <= max_kl or len(trials) >= _USUAL_TRIALS):
                break
            caution = 0.93 if best or attempt < _USUAL_TRIALS - 1 else 0.6
            aim = choice.kl * (caution * max_kl / max(high, 1e-12) if math.isfinite(high) else 0.1) or aim
        if best is None:
            nearest = min((trial["kl_at_most"] for trial in trials.values()), default=None)
            found = "" if nearest is None else f": the nearest reached {nearest:.3g}"
            raise ValueError(f"No quantized model was found that meets max_kl={max_kl:g}{found}")
        return *best, {"max_kl": max_kl, **trials[best[0]], "trials": list(trials.values())}

    def _grids(self, widths: Iterable[int]) -> list[Grid]:
        grids, refusal = [], None
        every: list[Grid] = [
            {"weight_bits": bits, "group_size": size, "symmetric": bits == 8, "step_bits": "auto"}
            for bits in widths
            for size in _GROUPS[bits]
        ]
        for grid in every:
            try:
                self.resolve(replace(self.recipe, **grid, overrides=()))
                grids.append(grid)
            except ValueError as error:
                refusal = error
        if refusal and not grids:
            raise refusal
        return grids

    def _stand_in(self) -> list[Sample]:
        return list(map(Sample, self.adapter.stand_in_data(self.model, _TOKENS_FOR_ESTIMATE)))

    def _spread(self, samples: list[Sample], tokens: int) -> list[Sample]:
        """About so many tokens, from all through the data."""
        held = self.adapter.count_tokens(self.model, [sample.call for sample in samples])
        if held and held > 2 * tokens * len(samples):
            samples = [part for sample in samples for part in _rows(sample, held // tokens)]
        return samples[:: max(1, held // tokens if held else len(samples) // _SAMPLES_OF_OTHER_DATA)]


def held_out_split(samples: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Calibration data, and the last quarter of each slice. Too few batches are parted into their rows first.

    Samples from between the others would often share their documents, and so be too easy.
    """
    if len(samples) < 2 * _HELD_OUT_SHARE:
        samples = [row for sample in samples for row in _rows(sample, 2 * _HELD_OUT_SHARE)]
    sizes = Counter(sample.slice for sample in samples)
    left = sizes.copy()
    kept: list[Sample] = []
    held: list[Sample] = []
    for sample in samples:
        size = sizes[sample.slice]
        (held if left[sample.slice] <= max(size > 1, size // _HELD_OUT_SHARE) else kept).append(sample)
        left[sample.slice] -= 1
    if not held:
        raise ValueError("max_kl= is measured on held-out data: pass held_out=, or more calibration samples to split")
    return kept, held


def _rows(sample: Sample, most: int) -> list[Sample]:
    tensors = sample.call.tensors()
    if any(tensor.ndim < 2 or len(tensor) != len(tensors[0]) for tensor in tensors):
        return [sample]
    parts = min(len(tensors[0]), most)
    pieces = (pytree.tree_map_only(Tensor, functools.partial(_part, parts, i), sample.call) for i in range(parts))
    return [Sample(call, sample.slice) for call in pieces]


def _part(parts: int, index: int, tensor: Tensor) -> Tensor:
    return tensor.tensor_split(parts)[index]
