"""What to do to a model, as data."""

import typing
from dataclasses import dataclass, replace
from typing import Literal

Target = Literal["torch", "onnx"]


@dataclass(frozen=True)
class Recipe:
    """The defaults are the `w8a8` preset. docs/recipes.md explains each field."""

    weight_bits: Literal[8, None] = 8
    activations: Literal["dynamic", "static", "float"] = "dynamic"
    smoothing: float | Literal["auto"] | None = "auto"
    fold_scales: Literal["auto", True, False] = "auto"
    rotation: Literal["auto", "online", "folded", None] = "auto"
    rounding: Literal["auto", "nearest", "gptq"] = "auto"
    observer: Literal["auto", "minmax", "percentile", "mse", "entropy"] = "auto"

    def __post_init__(self) -> None:
        for name, kind in typing.get_type_hints(Recipe).items():
            if typing.get_origin(kind) is Literal and getattr(self, name) not in typing.get_args(kind):
                raise ValueError(f"Recipe.{name} must be one of {typing.get_args(kind)}, not {getattr(self, name)!r}")
        is_strength = type(self.smoothing) in (int, float) and 0 <= typing.cast(float, self.smoothing) <= 1
        if not is_strength and self.smoothing not in ("auto", None):
            raise ValueError(f"Recipe.smoothing must be 'auto', None or a number from 0 to 1, not {self.smoothing!r}")
        if self.observer != "auto" and self.activations != "static":
            raise ValueError("Recipe.observer sets a static scale, so it needs activations='static'")

    @property
    def format(self) -> str:
        weights = f"w{self.weight_bits or 32}"
        return weights + {"dynamic": "a8", "static": "a8-static", "float": "a16"}[self.activations]


PRESETS = {
    "w8a8": Recipe(),
    "w8a8-static": Recipe(activations="static"),
    "w8a16": Recipe(activations="float"),
}


def resolve(recipe: str | Recipe, target: str, has_data: bool, knows_paths: bool) -> Recipe:
    """The recipe to run, with what depends on the target, the data or the model settled. Refuses the impossible."""
    if not isinstance(recipe, Recipe):
        if not isinstance(recipe, str) or recipe not in PRESETS:
            raise ValueError(f"Unknown recipe {recipe!r}. Give a qpass.Recipe, or one of {', '.join(PRESETS)}")
        recipe = PRESETS[recipe]
    if target not in typing.get_args(Target):
        raise ValueError(f"Unknown target {target!r}. The targets are {', '.join(typing.get_args(Target))}")
    if not has_data and recipe.activations == "static":
        raise ValueError("A static recipe takes its scales from data: pass calibration=, or use 'w8a8'")
    if not has_data and recipe.rounding == "gptq":
        raise ValueError("GPTQ rounding needs data: pass calibration=")
    if recipe.rotation == "auto":
        recipe = replace(recipe, rotation="folded" if target == "onnx" else "online")
    if recipe.fold_scales == "auto":
        # In our own kernels a scale is free, so there a fold is worth no risk of a reader that no trace showed.
        recipe = replace(recipe, fold_scales=target != "torch" or knows_paths)
    if recipe.rounding == "auto":
        recipe = replace(recipe, rounding="gptq" if has_data else "nearest")
    return recipe
