"""What each site would cost, in bytes and in KL, at each precision; and the best choice for a budget.

One pilot model is rounded and its sites' KL estimated. On any other grid, the weights' share of that goes with their
squared error.
"""

import glob
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from qpass.evidence.sensitivity import estimate
from qpass.evidence.sites import Sites, StoredSite
from qpass.graph.adapter import Adapter
from qpass.graph.batches import Sample
from qpass.graph.grids import site_bytes, weight_grid
from qpass.graph.setup import covered
from qpass.nn import UnsignedStore
from qpass.numerics.knapsack import Frontier
from qpass.numerics.weights import WeightGrid
from qpass.recipe import Recipe, settle

Grid = dict[str, Any]

_WEIGHT_ROWS = 128
_FINE_INPUT = {"activation_bits": 8, "activation_symmetric": True, "activation_clip": "auto"}


class Option(NamedTuple):
    override: Grid | None  # None for float; empty for a site that is not ours to choose for.
    bytes: int
    kl: float


class Choice(NamedTuple):
    recipe: Recipe
    protected: tuple[str, ...]  # Patterns of the weights that stay float.
    bits: float
    kl: float  # Predicted.


class Menu:
    def __init__(
        self,
        pilot: nn.Module,
        model: nn.Module,
        samples: Sequence[Sample],
        adapter: Adapter,
        recipe: Recipe,
        settled: Recipe,
        grids: list[Grid],
    ) -> None:
        """`settled` is `recipe` for its target."""
        sites, self._recipe = Sites(pilot, model), recipe
        of_weights, of_inputs = estimate(
            pilot,
            sites,
            samples,
            adapter,
            [lambda _, p: p.with_weights_rounded(), lambda site, p: p.with_input_rounded(sites.float_weight(site))],
        )
        if not all(map(math.isfinite, (*of_weights.values(), *of_inputs.values()))):
            raise ValueError("The model's output or its gradient has NaN or infinity, so its sites cannot be weighed")
        pinned = {name for pattern, _ in recipe.overrides for name in covered(pattern, model, "Recipe.overrides")}
        heads = set(adapter.heads(model))
        self.weights = sum(site.weight_count for site in sites)
        self._names, self._options = [], []
        for site in sites:
            names = [layer.weight_name for layer in site.layers]
            if isinstance(site.store, UnsignedStore) or not pinned.isdisjoint(names):
                options = [Option({}, site.store.plain_bytes(), of_weights[site] + of_inputs[site])]
            else:
                is_head = any(model.get_parameter(name) in heads for name in names)
                # Nothing is gained by a coarse input to the head, or to 8-bit weights.
                fine = _FINE_INPUT if recipe.activation_bits < 8 else {}
                overrides = [grid | fine if is_head or grid["weight_bits"] == 8 else grid for grid in grids]
                options = _options(site, sites, settled, overrides, of_weights[site], of_inputs[site])
            self._names.append([glob.escape(name) for name in names])
            self._options.append(options)
        self._frontier = Frontier([[(option.bytes, option.kl) for option in own] for own in self._options])

    @property
    def fewest_bits(self) -> float:
        return 8 * self._frontier.sizes[0] / self.weights

    def best_within(self, bits: float) -> Choice | None:
        fitting = np.flatnonzero(8 * self._frontier.sizes <= bits * self.weights)
        return self._choice(int(fitting[-1])) if len(fitting) else None

    def cheapest_under(self, kl: float) -> Choice | None:
        fitting = np.flatnonzero(self._frontier.losses <= kl)
        return self._choice(int(fitting[0])) if len(fitting) else None

    def _choice(self, total: int) -> Choice:
        chosen = [own[index] for own, index in zip(self._options, self._frontier.options(total), strict=True)]
        named = [(name, option.override) for own, option in zip(self._names, chosen, strict=True) for name in own]
        overrides = dict(self._recipe.overrides) | {name: override for name, override in named if override}
        return Choice(
            replace(self._recipe, overrides=overrides),
            tuple(name for name, override in named if override is None),
            8 * sum(option.bytes for option in chosen) / self.weights,
            sum(option.kl for option in chosen),
        )

    def is_all_float(self, choice: Choice) -> bool:
        return len(choice.protected) == sum(map(len, self._names))


def _options(
    site: StoredSite, sites: Sites, recipe: Recipe, overrides: list[Grid], of_weights: float, of_input: float
) -> list[Option]:
    weight, stored = sites.float_weight(site), site.store.operands()
    rows = stored.transform.of_weight(weight[:: -(-len(weight) // _WEIGHT_ROWS)])

    def error(grid: WeightGrid | None) -> float:
        assert grid is not None
        return (grid.snap(rows) - rows).double().square().sum().item()

    word = None if stored.groups is None else stored.groups.dtype
    of_pilot = error(WeightGrid(stored.bits, word is None, stored.group_size or None, word=word)) or 1
    options = [Option(None, weight.nbytes, 0)]
    for override in overrides:
        own = settle(recipe.for_layer([override], False), False, False)
        kl = of_weights * error(weight_grid(own)) / of_pilot + of_input * 4.0 ** (
            stored.input_bits - own.activation_bits
        )
        options.append(Option(override, site_bytes(own, *weight.shape), kl))
    return options
