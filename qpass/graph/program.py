"""The state that passes read and rewrite."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from qpass.graph.adapter import Adapter, Call
from qpass.graph.capture import Trace
from qpass.graph.nodes import origin
from qpass.graph.products import Product
from qpass.graph.stages import Stage
from qpass.kernels.operands import Operands
from qpass.numerics.activations import ActivationGrid
from qpass.numerics.curvature import SecondMoments
from qpass.numerics.transform import Transform
from qpass.numerics.unsigned import Role, UnsignedGrid
from qpass.numerics.weights import WeightGrid
from qpass.recipe import Recipe


@dataclass(eq=False)
class Weight:
    parameter: nn.Parameter
    names: list[str]  # More than one if it is tied.
    transposed: bool = False  # Stored [inputs, outputs].
    is_looked_up: bool = False  # It is also an embedding table.
    row_sizes: Tensor | None = None  # The root mean square of each transformed row: the unit of `curvature`.
    curvature: list[SecondMoments] = field(default_factory=list)  # Between its outputs, for equal runs of them.

    @property
    def input_axis(self) -> int:
        return -2 if self.transposed else -1

    def matrix(self) -> Tensor:
        """[outputs, inputs], with experts stacked."""
        return self.parameter.detach().movedim(self.input_axis, -1).flatten(0, -2)


@dataclass(eq=False)
class Site:
    """One activation and every weight that multiplies it. They share one transform, one scale and one store."""

    weights: list[Weight]
    products: dict[Trace, list[Product]]
    recipe: Recipe
    transform: Transform
    weight_grid: WeightGrid | None
    input_grid: ActivationGrid | None
    smoothing: Tensor | None = None  # The part of the transform's scales that a producer could take over.
    channel_power: Tensor | None = None  # The transformed input's mean squares, which weigh a searched clip.
    # By the first product that reads an activation, and then by batch: how much the output feels each row.
    sensitivities: dict[fx.Node, dict[int, Tensor]] = field(default_factory=dict)
    clip_rate: float | None = None  # The share of its input's values that calibration saw beyond the grid.
    experts_reached: set[int] = field(default_factory=set)
    rounded: Operands | None = None

    @property
    def name(self) -> str:
        return layer_name(self.weights[0].names[0])

    @property
    def width(self) -> int:
        return len(self.transform.multiplier)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [weight.parameter for weight in self.weights]

    @property
    def is_looked_up(self) -> bool:
        return any(weight.is_looked_up for weight in self.weights)

    def rows_of(self, parameter: nn.Parameter) -> range:
        """Where one of its weights lies in `matrix`."""
        start = 0
        for weight in self.weights:
            stop = start + weight.parameter.numel() // self.width
            if weight.parameter is parameter:
                return range(start, stop)
            start = stop
        raise KeyError(parameter)

    def sensitivity(self, reader: fx.Node, batch: int) -> Tensor | None:
        """A batch that was not weighed takes the mean of a few others, position by position."""
        known = self.sensitivities.get(reader)
        if not known or batch in known:
            return known[batch] if known else None
        return torch.stack(list(itertools.islice(known.values(), 16))).mean(0)

    def by_activation(self, trace: Trace) -> list[list[Product]]:
        """The trace's products in the order that they run, with those that read the same rows together."""
        readers = defaultdict(list)
        for product in sorted(self.products.get(trace, ()), key=lambda product: product.node.meta["position"]):
            readers[origin(product.input), product.experts].append(product)
        return list(readers.values())

    def matrix(self) -> Tensor:
        """All weights as one float32 [outputs, inputs] matrix, where calibration runs."""
        return torch.cat([weight.matrix().to(self.transform.multiplier) for weight in self.weights])


@dataclass(eq=False)
class UnsignedLayer:
    """A convolution, or the classifier after the last one. It reads unsigned codes, and has a store to itself."""

    weight: Weight
    recipe: Recipe
    groups: int
    grids: dict[Role, UnsignedGrid] = field(default_factory=dict)
    clip_rate: float | None = None
    rounded: Operands | None = None

    @property
    def name(self) -> str:
        return layer_name(self.weight.names[0])


@dataclass(eq=False)
class Turn:
    """A rotation that a fold has made, and that can be turned further."""

    readers: set[nn.Parameter]  # The weights whose input it rotates.
    block: int
    keeps_ones: bool  # It must commute with LayerNorm's centring.
    apply: Callable[[Tensor], None]


@dataclass(eq=False)
class Program:
    """A private copy of the user's model, and what is known about it."""

    model: nn.Module
    adapter: Adapter
    recipe: Recipe
    device: torch.device | None  # Where to calibrate, if not where each layer lies.
    example: Call | None
    data: list[Call]
    has_real_data: bool
    skipped: dict[nn.Parameter, str]  # To be left exactly as they are, and why.
    names: dict[nn.Parameter, list[str]]
    originals: set[nn.Parameter]  # The user's own, which the copy must never reach.
    heads: set[nn.Parameter] = field(default_factory=set)
    recipes: dict[nn.Parameter, Recipe] = field(default_factory=dict)  # Each one's own, with its methods settled.
    trace: Trace | None = None  # Of the example: the graph that analyses read.
    traced_data: list[tuple[Trace, Call]] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    unsigned: dict[nn.Parameter, UnsignedLayer] = field(default_factory=dict)
    stages: dict[Trace, list[Stage]] = field(default_factory=dict)  # Around the unsigned layers.
    float_convolutions: dict[nn.Parameter, str] = field(default_factory=dict)  # With the reason.
    left_float: dict[nn.Parameter, str] = field(default_factory=dict)
    turns: list[Turn] = field(default_factory=list)
    boundaries: list[str] = field(default_factory=list)  # Modules whose input is rotated.
    rewrites: dict[nn.Parameter, list[str]] = field(default_factory=lambda: defaultdict(list))
    remarks: dict[nn.Parameter, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def is_rotated(self, site: Site) -> bool:
        """Whether a fold has rotated its input already."""
        return any(turn.readers.issuperset(site.parameters) for turn in self.turns)

    def record(self, parameters: Iterable[nn.Parameter], rewrite: str) -> None:
        for parameter in parameters:
            self.rewrites[parameter].append(rewrite)

    def remark(self, parameters: Iterable[nn.Parameter], remark: str) -> None:
        for parameter in parameters:
            self.remarks[parameter].append(remark)


def layer_name(parameter_name: str) -> str:
    return parameter_name.removesuffix(".weight")
