"""From a layer's recipe to the grids that it is rounded on."""

import torch

from qpass.numerics import groups, packing
from qpass.numerics.activations import ActivationGrid
from qpass.numerics.weights import WeightGrid
from qpass.recipe import Recipe

# By bits: near the best for a row of normal values. It stands where no data gives a better one.
_CLIPS = {2: 0.5, 3: 0.7, 4: 0.85, 5: 0.9}


def weight_grid(recipe: Recipe) -> WeightGrid | None:
    if recipe.weight_bits is None:
        return None
    word = {4: groups.NARROW, 8: groups.WIDE}[int(recipe.step_bits)] if recipe.packs_codes else None
    size = recipe.group_size if isinstance(recipe.group_size, int) else None
    grid = WeightGrid(recipe.weight_bits, recipe.symmetric, size, recipe.group_size == "tensor", word)
    return grid._replace(
        limits_pairs=recipe.limit_pairs is True and word is None and recipe.activations != "float",
        signed_steps=recipe.signed_steps is True and recipe.has_coarse_weights,
    )


def site_bytes(recipe: Recipe, outputs: int, inputs: int) -> int:
    """What the store of a site with this settled recipe holds, in the plain layout."""
    grid, width = weight_grid(recipe), packing.padded(inputs)
    if grid is None or grid.word is None:
        row = width * (4 if grid is None else 1)
    else:
        stored = packing.padded(width, packing.RUN)
        row = stored * grid.bits // 8 + -(-stored // grid.size_for(width)) * grid.word.itemsize
    floats = (outputs + inputs) * (1 + recipe.centres_input) + (recipe.activations == "static") + recipe.clips_input
    return outputs * row + 4 * floats


def input_grid(recipe: Recipe, device: torch.device) -> ActivationGrid | None:
    if recipe.activations == "float":
        return None
    usual = _CLIPS.get(recipe.activation_bits, 1) if recipe.rotation else 1  # Unrotated, a row's peak is its signal.
    clip = usual if recipe.activation_clip == "auto" else recipe.activation_clip
    share = torch.tensor([clip], dtype=torch.float32, device=device) if recipe.clips_input else None
    return ActivationGrid(recipe.activation_bits, recipe.activation_symmetric, share)
