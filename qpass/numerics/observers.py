"""Four ways to choose the range of a static scale, from one histogram and the largest code."""

from collections.abc import Callable

import torch
from torch import Tensor

_PERCENTILE = 99.99
_ENTROPY_BINS = 2048
# A bin is a float32's exponent and first seven bits of mantissa.
_BIN_SHIFT = 16
_BINS = 2**15


class Histogram:
    """Magnitudes in bins under 1% wide. The bins are fixed, so neither the order nor the batching of data matters."""

    def __init__(self) -> None:
        self.peak = 0.0
        self._counts = torch.zeros(_BINS, dtype=torch.int64, device="cpu")

    def update(self, values: Tensor) -> None:
        magnitudes = values.float().abs().flatten()
        self.peak = max(self.peak, magnitudes.max().item())
        self._counts += torch.bincount(magnitudes.view(torch.int32) >> _BIN_SHIFT, minlength=_BINS)[:_BINS].cpu()

    def filled_bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """Lower edges, upper edges and counts, in float64. Zeros are left out, as every grid holds them exactly."""
        bins = self._counts[1:].nonzero().flatten() + 1
        lower, upper = ((edge << _BIN_SHIFT).int().view(torch.float32).double() for edge in (bins, bins + 1))
        return lower, upper.clamp(max=self.peak), self._counts[bins].double()


def minmax(histogram: Histogram, largest: int = 127) -> float:
    """The largest magnitude seen."""
    return histogram.peak


def percentile(histogram: Histogram, largest: int = 127) -> float:
    """The magnitude that 99.99% of values stay under."""
    _, upper, counts = histogram.filled_bins()
    return upper[torch.searchsorted(counts.cumsum(0), counts.sum() * _PERCENTILE / 100)].item()


def mse(histogram: Histogram, largest: int = 127) -> float:
    """The range with the least squared error, from rounding inside it and clipping outside."""
    lower, upper, counts = histogram.filled_bins()
    values, limits = (lower + upper) / 2, histogram.peak * torch.logspace(0, -8, 257, 2, dtype=torch.float64)[:, None]
    rounding = ((limits / largest) ** 2 / 12).minimum(values**2)
    errors = torch.where(values > limits, (values - limits) ** 2, rounding) @ counts
    return limits[errors.argmin()].item()


def entropy(histogram: Histogram, largest: int = 127) -> float:
    """The range whose rounded distribution is closest to the clipped one, by KL divergence."""
    density = _on_even_bins(histogram)
    levels = largest + 1

    def divergence(kept: int) -> float:
        clipped = density[:kept].clone()
        clipped[-1] += density[kept:].sum()
        level, used = torch.arange(kept) * levels // kept, (clipped > 0).double()
        rounded = (torch.bincount(level, density[:kept]) / torch.bincount(level, used).clamp(min=1))[level] * used
        clipped, rounded = clipped / clipped.sum(), (rounded / rounded.sum()).nan_to_num().clamp(min=1e-12)
        return torch.xlogy(clipped, clipped / rounded).sum().item()

    return histogram.peak * min(range(_ENTROPY_BINS, levels - 1, -16), key=divergence) / _ENTROPY_BINS


def _on_even_bins(histogram: Histogram) -> Tensor:
    lower, upper, counts = histogram.filled_bins()
    edges = torch.linspace(0, histogram.peak, _ENTROPY_BINS + 1, dtype=torch.float64)[:-1]
    holder = torch.searchsorted(upper, edges).clamp(max=len(upper) - 1)
    share = ((edges - lower[holder]) / (upper - lower)[holder].clamp(min=1e-300)).clamp(0, 1)
    below = counts.cumsum(0)[holder] - counts[holder] * (1 - share)
    return below.diff(append=counts.sum()[None]).clamp(min=0)


OBSERVERS: dict[str, Callable[[Histogram, int], float]] = {f.__name__: f for f in (minmax, percentile, mse, entropy)}
