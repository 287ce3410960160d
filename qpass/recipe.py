"""What to do to a model, as data."""

import typing
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

Target = Literal["torch", "onnx"]
Bits = Literal[2, 3, 4, 5, 6, 7, 8]

_GROUP_MULTIPLE = 32
_FOR_RUNTIME = ("online_block", "centring", "limit_pairs", "signed_steps", "convolutions")
_WHOLE_MODEL = ("fold_scales", "rotation", "overrides", *_FOR_RUNTIME)
_FRACTIONS = {"smoothing": ("auto", "awq", None), "activation_clip": ("auto",), "correction": ("auto", "fitted", None)}
_HEAD: dict[str, Any] = {
    **{"weight_bits": 8, "group_size": "channel", "symmetric": True, "step_bits": "auto"},
    **{"activation_bits": 8, "activation_symmetric": True, "activation_clip": "auto"},
}


@dataclass(frozen=True)
class Recipe:
    """The defaults are the `w8a8` preset. docs/recipes.md explains each field."""

    weight_bits: Literal[Bits, None] = 8
    activations: Literal["dynamic", "static", "float"] = "dynamic"
    smoothing: float | Literal["auto", "awq"] | None = "auto"
    fold_scales: Literal["auto", True, False] = "auto"
    rotation: Literal["auto", "online", "folded", "heads", "full", "learned", None] = "auto"
    rounding: Literal["auto", "nearest", "gptq"] = "auto"
    observer: Literal["auto", "minmax", "percentile", "mse", "entropy"] = "auto"
    group_size: int | Literal["channel", "tensor"] = "channel"
    symmetric: Literal[True, False] = True
    step_bits: Literal["auto", 4, 8] = "auto"
    activation_bits: Bits = 8
    activation_symmetric: Literal[True, False] = True
    activation_clip: float | Literal["auto"] = "auto"
    clip_search: Literal[True, False] = True
    activation_order: Literal[True, False] = True
    correction: float | Literal["auto", "fitted"] | None = "auto"
    curvature: Literal["auto", True, False] = "auto"
    # Given as a mapping from names to a preset's name or to fields. Kept as pairs, so that a recipe stays hashable.
    overrides: Any = ()
    online_block: Literal["auto", 16, 32, 64, 128] = "auto"
    centring: Literal["auto", "sparing", True, False] = "auto"
    limit_pairs: Literal["auto", True, False] = "auto"
    signed_steps: Literal["auto", True, False] = "auto"
    convolutions: Literal["auto", True, False] = "auto"

    def __post_init__(self) -> None:
        for name, kind in typing.get_type_hints(Recipe).items():
            if typing.get_origin(kind) is Literal and getattr(self, name) not in typing.get_args(kind):
                raise ValueError(f"Recipe.{name} must be one of {typing.get_args(kind)}, not {getattr(self, name)!r}")
        for name, words in _FRACTIONS.items():
            value = getattr(self, name)
            if not (type(value) in (int, float) and 0 <= value <= 1) and value not in words:
                raise ValueError(f"Recipe.{name} must be a number from 0 to 1 or one of {words}, not {value!r}")
        size = self.group_size
        if size not in ("channel", "tensor") and not (type(size) is int and size > 0 and size % _GROUP_MULTIPLE == 0):
            raise ValueError(f"Recipe.group_size must be 'channel', 'tensor' or a multiple of 32, not {size!r}")
        if conflict := self._conflict():
            raise ValueError(f"Recipe.{conflict}")
        pairs = tuple((pattern, _changes(pattern, change)) for pattern, change in dict(self.overrides).items())
        object.__setattr__(self, "overrides", pairs)
        for _, changes in pairs:
            replace(self, overrides=(), **dict(changes))

    def _conflict(self) -> str | None:
        if self.observer != "auto" and self.activations != "static":
            return "observer sets a static scale, so it needs activations='static'"
        if self.step_bits == 4 and not self.has_coarse_weights:
            return "step_bits=4 serves weights of up to 4 bits"
        if self.activation_bits != 8 and self.activations == "float":
            return "activation_bits needs activations='dynamic' or 'static'"
        if not self.activation_symmetric and (self.activations != "dynamic" or self.activation_bits == 8):
            return "activation_symmetric=False needs activations='dynamic' with up to 7 activation_bits"
        if self.activation_clip != "auto" and (self.activations != "dynamic" or not self.activation_clip):
            return "activation_clip must be above 0, and needs activations='dynamic'"
        return None

    @property
    def format(self) -> str:
        inputs = "a16" if self.activations == "float" else f"a{self.activation_bits}"
        return f"w{self.weight_bits or 32}{inputs}" + "-static" * (self.activations == "static")

    @property
    def packs_codes(self) -> bool:
        """Otherwise the weights are plain int8, or float."""
        is_plain = self.weight_bits == 8 and self.symmetric and isinstance(self.group_size, str)
        return self.weight_bits is not None and not is_plain

    @property
    def has_coarse_weights(self) -> bool:
        return (self.weight_bits or 8) <= 4

    @property
    def has_fine_input(self) -> bool:
        """Whether the activations' rounding is negligible beside the weights'."""
        return self.has_coarse_weights and self.activations != "static" and self.activation_bits == 8

    @property
    def centres_input(self) -> bool:
        """Elsewhere the shifts and offsets would cost more bits than they are worth."""
        return not self.has_fine_input

    @property
    def clips_input(self) -> bool:
        is_asked = self.activation_bits < 8 if self.activation_clip == "auto" else self.activation_clip < 1
        return is_asked and self.activations == "dynamic"

    def for_layer(self, changes: list[Mapping[str, Any]], is_head: bool) -> "Recipe":
        """With the overrides that name a layer, in order. A head gets 8 bits unless they give it bits of its own."""
        merged = {name: value for change in changes for name, value in change.items()}
        if is_head and self.weight_bits is not None and "weight_bits" not in merged:
            is_coarse = self.weight_bits < 8 or self.activation_bits < 8
            merged = (_HEAD if is_coarse else {}) | merged
        return replace(self, overrides=(), **merged)


def _changes(pattern: Any, change: Any) -> tuple[tuple[str, Any], ...]:
    names = [field.name for field in fields(Recipe) if field.name not in _WHOLE_MODEL]
    if isinstance(change, str | Recipe):
        return tuple((name, getattr(preset(change), name)) for name in names)
    if not isinstance(pattern, str) or not isinstance(change, Mapping | tuple):
        raise TypeError("Recipe.overrides maps a layer's name or a glob to a preset's name, or to a dict of fields")
    if unknown := dict(change).keys() - names:
        raise ValueError(f"Recipe.overrides cannot set {sorted(unknown)} for {pattern!r}. A layer has {names}")
    return tuple(dict(change).items())


PRESETS = {
    "w8a8": Recipe(),
    "w8a8-static": Recipe(activations="static"),
    "w8a16": Recipe(activations="float"),
    "w4a16": Recipe(4, "float", group_size=32, symmetric=False),
    "w4a8": Recipe(4, group_size=32, symmetric=False),
    # Larger groups pay for centring the input, which matters more here.
    "w4a4": Recipe(4, group_size=64, symmetric=False, activation_bits=4, activation_symmetric=False),
}


def preset(recipe: Any) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str) or recipe not in PRESETS:
        raise ValueError(f"Unknown recipe {recipe!r}. Give a qpass.Recipe, or one of {', '.join(PRESETS)}")
    return PRESETS[recipe]


def resolve(recipe: str | Recipe, target: str, has_data: bool, knows_paths: bool) -> Recipe:
    """The recipe with what holds for the whole model settled, by the target and the model. Refuses the impossible."""
    recipe = preset(recipe)
    if target not in typing.get_args(Target):
        raise ValueError(f"Unknown target {target!r}. The targets are {', '.join(typing.get_args(Target))}")
    if recipe.rotation == "auto":
        # A turned residual stream evens out the activations, but at 4 bits it costs the weights more than that gains.
        folded: Any = "heads" if recipe.has_fine_input else "folded"
        recipe = replace(recipe, rotation=folded if target == "onnx" else "online")
    if recipe.fold_scales == "auto":
        # In our own kernels a scale is free, so there a fold is worth no risk of a reader that no trace showed.
        recipe = replace(recipe, fold_scales=target != "torch" or knows_paths)
    recipe = _for_runtime(recipe, target == "onnx")
    for variant in (recipe, *(recipe.for_layer([dict(changes)], False) for _, changes in recipe.overrides)):
        if not has_data and (method := _needs_data(variant)):
            raise ValueError(f"{method} needs data: pass calibration=")
        if target == "onnx" and not _has_onnx_form(settle(variant, has_data, False)):
            raise ValueError(f"This {variant.format} recipe has no ONNX form. The nearest are 'w4a8' and 'w8a8'")
    return recipe


def _for_runtime(recipe: Recipe, is_onnx: bool) -> Recipe:
    """What is free inside our kernels is a node of its own in onnxruntime."""
    usual: dict[str, Any] = dict.fromkeys(_FOR_RUNTIME, is_onnx)
    usual |= {"online_block": 32, "centring": "sparing"} if is_onnx else {"online_block": 128, "centring": True}
    usual["signed_steps"] &= recipe.activations == "dynamic"  # Only the integer kernel is slowed by zero points.
    if is_onnx and recipe.has_fine_input:
        usual["step_bits"] = 8  # Its blocks have a float step anyway, and only whole zero points.
    return replace(recipe, **{name: value for name, value in usual.items() if getattr(recipe, name) == "auto"})


def _needs_data(recipe: Recipe) -> str | None:
    methods = {
        "A static recipe's scale": recipe.activations == "static",
        "GPTQ rounding": recipe.rounding == "gptq",
        "AWQ": recipe.smoothing == "awq",
        "Correction": recipe.correction not in ("auto", None),
        "Rounding by curvature": recipe.curvature is True,
        "A learned rotation": recipe.rotation == "learned",
    }
    return next((name for name, is_used in methods.items() if is_used), None)


def _has_onnx_form(recipe: Recipe) -> bool:
    stays_packed = recipe.has_coarse_weights and recipe.activations != "static"
    has_fast_weights = stays_packed or not recipe.packs_codes or recipe.step_bits == 4
    return has_fast_weights and recipe.activation_bits == 8 and not recipe.clips_input


def settle(recipe: Recipe, has_data: bool, has_stand_in: bool) -> Recipe:
    """A layer's recipe with its methods chosen."""
    is_coarse, is_short = recipe.has_coarse_weights, (recipe.weight_bits or 8) < 8
    # A named rounding is that method alone. A static site's error is nearly all its input's, which no rounding helps.
    is_best = recipe.rounding == "auto" and has_data and recipe.activations != "static" and bool(recipe.weight_bits)
    if recipe.rounding == "auto":
        recipe = replace(recipe, rounding="gptq" if has_data or (has_stand_in and is_short) else "nearest")
    if recipe.curvature == "auto":
        recipe = replace(recipe, curvature=is_best)
    if recipe.correction == "auto":
        recipe = replace(recipe, correction="fitted" if is_best else None)
    if recipe.step_bits == "auto":
        is_narrow = is_coarse and (recipe.rotation is not None or recipe.activations != "float")
        recipe = replace(recipe, step_bits=4 if is_narrow else 8)
    return recipe
