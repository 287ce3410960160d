"""Sums over predictions, and the figures and confidence intervals that follow from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

Sums = dict[str, Tensor]  # Each has a first axis of units, or of resamples.

_CONFIDENCE = 0.95
_RESAMPLES = 2000
_MOST_UNITS = 512
_COUNTS = ("positions", "flips", "right_to_wrong", "wrong_to_right")


class Interval(NamedTuple):
    """Of 95% confidence."""

    low: float
    high: float


@dataclass(frozen=True)
class Scores:
    """Means over `positions` predictions. A figure is None where it has no meaning, or no reference was given."""

    perplexity: float | None = None
    reference_perplexity: float | None = None
    kl: float | None = None  # KL(reference || model), in nats.
    top1: float | None = None  # The share of predictions where both pick the same token or class.
    positions: int = 0
    perplexity_rise: float | None = None  # Relative.
    flips: int | None = None  # The predictions where they differ.
    nrmse: float | None = None  # The outputs' error over their size, unless they predict tokens.
    accuracy: float | None = None
    reference_accuracy: float | None = None
    accuracy_drop: float | None = None
    right_to_wrong: int | None = None
    wrong_to_right: int | None = None
    ece: float | None = None  # The expected calibration error: how far confidence is from accuracy.
    reference_ece: float | None = None
    ece_rise: float | None = None
    intervals: dict[str, Interval] = field(default_factory=dict, hash=False)  # By the figure's name.


@dataclass(frozen=True)
class Score:
    """A probe's or a metric's mean, where higher is better. Two models are compared trial by trial."""

    value: float
    reference: float | None
    change: float | None
    interval: Interval  # Of the change; without a reference, of the value.
    trials: int

    @classmethod
    def of(cls, trials: Tensor, reference: Tensor | None) -> "Score":
        compared = trials if reference is None else trials - reference
        sums = {"total": compared, "count": torch.ones_like(trials)}
        interval = _intervals(sums, lambda sums: {"mean": sums["total"] / sums["count"]})["mean"]
        if reference is None:
            return cls(trials.mean().item(), None, None, interval, len(trials))
        return cls(trials.mean().item(), reference.mean().item(), compared.mean().item(), interval, len(trials))


def scores_of(units: Sums) -> Scores:
    """From the sums of units that are independent of one another."""
    totals = {name: column.sum(0) for name, column in units.items()}
    figures = {name: value.item() for name, value in _figures(totals).items()}
    counts = {name: round(totals[name].item()) for name in _COUNTS if name in totals}
    return Scores(**figures, **counts, intervals=_intervals(units, _figures))  # type: ignore[arg-type]


def summed_by(groups: Tensor, sums: Sums) -> Sums:
    """One unit for each distinct number in `groups`, in their order."""
    kinds, index = groups.unique(return_inverse=True)
    return {name: c.new_zeros(len(kinds), *c.shape[1:]).index_add_(0, index, c) for name, c in sums.items()}


def _figures(sums: Sums) -> Sums:
    count = sums["positions"]
    figures: Sums = {}
    if "kl" in sums:
        figures |= {"kl": sums["kl"].clamp(min=0) / count, "top1": 1 - sums["flips"] / count}
    if "error" in sums:
        figures["nrmse"] = (sums["error"] / sums["power"].clamp(min=1e-300)).sqrt()
    for side in ("", "reference_"):
        if f"{side}loss" in sums:
            figures[f"{side}perplexity"] = (sums[f"{side}loss"] / count).exp()
        if f"{side}right" in sums:
            figures[f"{side}accuracy"] = sums[f"{side}right"] / sums["labelled"]
            figures[f"{side}ece"] = sums[f"{side}overconfidence"].abs().sum(-1) / sums["labelled"]
    if "reference_loss" in sums:
        figures["perplexity_rise"] = ((sums["loss"] - sums["reference_loss"]) / count).expm1()
    if "reference_right" in sums:
        figures["accuracy_drop"] = figures["reference_accuracy"] - figures["accuracy"]
        figures["ece_rise"] = figures["ece"] - figures["reference_ece"]
    return figures


def _intervals(units: Sums, figures: Callable[[Sums], Sums]) -> dict[str, Interval]:
    """The bootstrap's percentiles, widened for few units as Student's t is (Hesterberg, 2015)."""
    units = summed_by(torch.arange(len(next(iter(units.values())))) % _MOST_UNITS, units)
    count = len(next(iter(units.values())))
    if count < 2:
        return dict.fromkeys(figures(units), Interval(-math.inf, math.inf))
    draws = torch.randint(count, (_RESAMPLES, count), generator=torch.Generator().manual_seed(0))
    times = torch.zeros(draws.shape, dtype=torch.float64).scatter_add_(1, draws, torch.ones(draws.shape).double())
    tail = special.ndtr(math.sqrt(count / (count - 1)) * special.stdtrit(count - 1, (1 - _CONFIDENCE) / 2))
    ends = times.new_tensor([tail, 1 - tail])
    resampled = figures({name: times @ column for name, column in units.items()})
    return {name: Interval(*values.nanquantile(ends).tolist()) for name, values in resampled.items()}
