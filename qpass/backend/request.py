"""What the options of `torch.compile` ask to be done to a float model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from qpass.recipe import Recipe, resolve

_KEYS = ("recipe", "skip", "calibration", "tokenizer")


@dataclass(frozen=True, eq=False)
class Request:
    recipe: Recipe
    skip: tuple[str, ...]
    calibration: Any
    tokenizer: Any
    given: tuple[str, ...]  # The keys that the user wrote.

    def is_like(self, other: "Request") -> bool:
        has_same_data = self.calibration is other.calibration and self.tokenizer is other.tokenizer
        return has_same_data and (self.recipe, self.skip) == (other.recipe, other.skip)

    def refuse_if_explicit(self) -> None:
        """For a model that is quantized already."""
        if self.given:
            raise ValueError(
                f"This model is quantized already, so the option {self.given[0]!r} cannot apply. "
                "Leave it out, or compile the float model"
            )


def split_options(options: Mapping[str, Any]) -> tuple[Request | None, dict[str, Any]]:
    """The request, or None to stay in float; and the options that are not about quantizing."""
    rest = {key: value for key, value in options.items() if key not in _KEYS}
    if (recipe := options.get("recipe", "w8a8")) is None:
        return None, rest
    skip, calibration = options.get("skip") or (), options.get("calibration")
    if isinstance(calibration, Iterator) or isinstance(skip, Iterator):
        raise TypeError("'calibration' and 'skip' are read again when the weights change: give a list, not an iterator")
    patterns = (skip,) if isinstance(skip, str) else tuple(skip)
    given = tuple(key for key in _KEYS if key in options)
    recipe = _without_folds(recipe, has_data=calibration is not None)
    return Request(recipe, patterns, calibration, options.get("tokenizer"), given), rest


def _without_folds(given: str | Recipe, has_data: bool) -> Recipe:
    """The graph goes on reading the model's own norms and biases, so nothing may be folded into them."""
    if isinstance(given, Recipe):
        for name, refused in (("fold_scales", (True,)), ("rotation", ("folded", "heads", "full", "learned"))):
            if getattr(given, name) in refused:
                raise ValueError(
                    f"Recipe({name}={getattr(given, name)!r}) changes the model's own parameters, which torch.compile "
                    "must not do. Call qpass.quantize with it, and compile the result"
                )
        if given.convolutions is True:
            raise ValueError(
                "torch.compile quantizes matrices only. For Recipe(convolutions=True), call qpass.quantize, "
                "and compile the result"
            )
    return replace(resolve(given, "torch", has_data, knows_paths=False), fold_scales=False)
