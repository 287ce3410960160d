"""The state that passes read and rewrite."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from qpass.graph.adapter import Adapter, Call
from qpass.graph.capture import Trace
from qpass.graph.products import Product
from qpass.kernels.operands import Operands
from qpass.numerics.transform import Transform
from qpass.recipe import Recipe


@dataclass(eq=False)
class Weight:
    parameter: nn.Parameter
    names: list[str]  # More than one if it is tied.
    transposed: bool = False  # Stored [inputs, outputs].
    is_looked_up: bool = False  # It is also an embedding table.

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
    transform: Transform
    smoothing: Tensor | None = None  # The part of the transform's scales that a producer could take over.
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

    def matrix(self) -> Tensor:
        """All weights as one float32 [outputs, inputs] matrix, where calibration runs."""
        return torch.cat([weight.matrix().to(self.transform.multiplier) for weight in self.weights])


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
    trace: Trace | None = None  # Of the example: the graph that analyses read.
    traced_data: list[tuple[Trace, Call]] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    left_float: dict[nn.Parameter, str] = field(default_factory=dict)
    rotated: set[nn.Parameter] = field(default_factory=set)  # Weights whose input a fold has rotated already.
    boundaries: list[tuple[str, Tensor]] = field(default_factory=list)  # Modules whose input is to be rotated.
    rewrites: dict[nn.Parameter, list[str]] = field(default_factory=lambda: defaultdict(list))
    remarks: dict[nn.Parameter, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def record(self, parameters: Iterable[nn.Parameter], rewrite: str) -> None:
        for parameter in parameters:
            self.rewrites[parameter].append(rewrite)

    def remark(self, parameters: Iterable[nn.Parameter], remark: str) -> None:
        for parameter in parameters:
            self.remarks[parameter].append(remark)


def layer_name(parameter_name: str) -> str:
    return parameter_name.removesuffix(".weight")
