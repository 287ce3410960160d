"""The memory that weights and a KV cache will take, worked out before anything is loaded."""

import bisect
import functools
import math
import numbers
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import nn

from qpass.graph.grids import site_bytes
from qpass.graph.setup import covered
from qpass.recipe import Recipe, resolve, settle

_USUAL_TOKENS = 4096
_MOST_TOKENS = 2**62


class CacheLayers(NamedTuple):
    values: int  # Of keys and values together, for one token.
    window: int | None = None  # The most tokens that they hold.


class Matrix(NamedTuple):
    """A weight that `quantize` would pack."""

    parameter: nn.Parameter
    inputs: int
    source: Hashable  # The same for the matrices that read one activation.
    is_head: bool


class Outline(Protocol):
    """A model without its weights."""

    model: nn.Module
    dtype: torch.dtype  # The one that it would load in.

    def matrices(self) -> list[Matrix]: ...

    def cache_layers(self) -> list[CacheLayers]: ...


@dataclass(frozen=True)
class Plan:
    """Sizes are in bytes. Activations and the runtime's own memory are not counted."""

    model: str | None  # The class that was counted.
    parameters: int
    weights: int
    cache: int
    batch: int
    tokens: int
    kv_bits: float
    crossover: int | None  # The fewest tokens in each sequence at which the cache is the larger, if it ever is.

    @property
    def total(self) -> int:
        return self.weights + self.cache

    @property
    def dominant(self) -> Literal["weights", "cache"]:
        return "cache" if self.cache > self.weights else "weights"

    def __str__(self) -> str:
        counted = f"{self.parameters:,} parameters" + (f" of {self.model}" if self.model else "")
        workload = f"{self.batch:,} x {self.tokens:,} tokens at {self.kv_bits:g} bits" if self.cache else "none counted"
        verdict = "the cache dominates" if self.dominant == "cache" else "the weights dominate"
        if self.crossover is not None:
            verdict += f"; the cache is the larger from {self.crossover:,} tokens a sequence"
        rows = [
            ("weights", self.weights, f"{counted}, at {8 * self.weights / self.parameters:.3g} bits"),
            ("cache", self.cache, workload),
            ("total", self.total, verdict),
        ]
        decimals = 1 if self.total >= 1e9 else 11 - math.floor(math.log10(self.total))  # Three digits of a small total.
        return "\n".join(f"{name:<7} {size / 1e9:8.{decimals}f} GB  {remark}" for name, size, remark in rows)


def make_plan(
    outline: Outline | None,
    recipe: str | Recipe | None = None,
    *,
    bits: float | None = None,
    dtype: torch.dtype | None = None,
    batch: int = 1,
    tokens: int | None = None,
    kv_bits: float | None = None,
    **sizes: float | None,
) -> Plan:
    """`sizes` are `parameters`, `layers`, `kv_heads` and `head_size`, which stand in for an outline."""
    given = {name: _whole(name, value) for name, value in sizes.items() if value is not None}
    batch, length = _whole("batch", batch), _USUAL_TOKENS if tokens is None else _whole("tokens", tokens, least=0)
    if recipe is not None and bits is not None:
        raise ValueError("recipe= sets the bits of each layer. Give it or bits=, not both")
    dtype = dtype or (outline.dtype if outline else torch.bfloat16)
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"dtype= must be a float type such as torch.bfloat16, not {dtype!r}")
    weight_bits, kv_bits = _bits("bits", bits, dtype), _bits("kv_bits", kv_bits, dtype)

    if outline is None:
        if recipe is not None or "parameters" not in given:
            raise ValueError("plan needs a config; or parameters=, with bits= in place of a recipe")
        name, parameters = None, given.pop("parameters")
        layers = _plain_cache(**given) if given or tokens else []
    else:
        if given:
            raise ValueError(f"A config has its own {', '.join(given)}. Give the config or the numbers, not both")
        name, parameters = type(outline.model).__name__, sum(own.numel() for own in outline.model.parameters())
        layers = outline.cache_layers() if length else []
    weights = _stored_bytes(outline, recipe, dtype) if outline and not bits else math.ceil(parameters * weight_bits / 8)
    cache = functools.partial(_cache_bytes, layers, batch, kv_bits)
    crossover = bisect.bisect_right(range(_MOST_TOKENS), weights, key=cache) if cache(_MOST_TOKENS) > weights else None
    return Plan(name, parameters, weights, cache(length), batch, length, kv_bits, crossover)


def _plain_cache(layers: int = 0, kv_heads: int = 0, head_size: int = 0) -> list[CacheLayers]:
    if not (layers and kv_heads and head_size):
        raise ValueError("Without a config, a cache needs all of layers=, kv_heads= and head_size=")
    return [CacheLayers(layers * 2 * kv_heads * head_size)]


def _cache_bytes(layers: Sequence[CacheLayers], batch: int, bits: float, tokens: int) -> int:
    values = sum(own.values * (tokens if own.window is None else min(tokens, own.window)) for own in layers)
    return math.ceil(batch * values * bits / 8)


def _stored_bytes(outline: Outline, recipe: str | Recipe | None, dtype: torch.dtype) -> int:
    """As `summary(quantize(model, recipe)).bytes` counts them."""
    sites = {} if recipe is None else _sites(outline, resolve(recipe, "torch", has_data=True, knows_paths=True))
    packed = {parameter for members in sites.values() for parameter in members}
    floats = sum(parameter.numel() for parameter in outline.model.parameters() if parameter not in packed)
    stores = sum(
        site_bytes(own, sum(parameter.numel() for parameter in members) // inputs, inputs)
        for (_, inputs, own), members in sites.items()
    )
    floats += len(sites)  # Each store's `dtype_probe`.
    return stores + floats * dtype.itemsize + sum(buffer.nbytes for buffer in outline.model.buffers())


def _sites(outline: Outline, recipe: Recipe) -> dict[tuple[Hashable, int, Recipe], list[nn.Parameter]]:
    model = outline.model
    overrides = [
        (set(map(model.get_parameter, covered(pattern, model, "Recipe.overrides"))), dict(change))
        for pattern, change in recipe.overrides
    ]
    sites = defaultdict(list)
    for matrix in outline.matrices():
        changes: list[Any] = [change for named, change in overrides if matrix.parameter in named]
        own = settle(recipe.for_layer(changes, matrix.is_head), has_data=True, has_stand_in=True)
        sites[matrix.source, matrix.inputs, own].append(matrix.parameter)
    return sites


def _whole(name: str, value: Any, least: int = 1) -> int:
    """`13e9` is a float, and counts."""
    if not _is_number(value) or value < least or not math.isclose(value, round(value), rel_tol=1e-12):
        raise ValueError(f"{name}= must be a whole number of at least {least}, not {value!r}")
    return round(value)


def _bits(name: str, value: Any, dtype: torch.dtype) -> float:
    if value is not None and not (_is_number(value) and 0 < value <= 64):
        raise ValueError(f"{name}= must be a number above 0 and up to 64, not {value!r}")
    return 8 * dtype.itemsize if value is None else value


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
