"""Running statistics of activations. None grows with the number of rows seen."""

import torch
from torch import Tensor

_SAMPLE_ROWS = 512


class RowSample:
    """A fixed number of rows that stand for all of them (priority sampling: Duffield, Lund and Thorup, 2007).

    Large rows are kept for certain, since a handful of them can decide a scale.
    """

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self._kept: tuple[Tensor, ...] = ()

    def update(self, rows: Tensor) -> None:
        size = rows.abs().amax(-1).double().square().clamp(min=1e-300)
        luck = 1 - torch.rand(len(rows), generator=self._generator, dtype=torch.float32, device="cpu")
        fresh = rows, size, size / luck.to(size)
        merged = [torch.cat(pair) for pair in zip(self._kept, fresh, strict=True)] if self._kept else fresh
        # One more than the sample, whose priority is the threshold that the others passed.
        best = merged[2].topk(min(len(merged[2]), _SAMPLE_ROWS + 1)).indices
        self._kept = tuple(column[best] for column in merged)

    def result(self) -> tuple[Tensor, Tensor]:
        """The rows, and how many of those seen each one stands for."""
        rows, size, priority = self._kept
        if len(rows) <= _SAMPLE_ROWS:
            return rows, torch.ones_like(size).float()
        return rows[:-1], (priority[-1] / size[:-1]).clamp(min=1).float()


class ChannelStatistics:
    """Each channel's range and moments. In the moments every row counts alike, however large it is."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.rows = 0
        self.sample = RowSample()
        self.low = torch.full((width,), torch.inf, dtype=torch.float32, device=device)
        self.high = -self.low
        self._sums = torch.zeros(4, width, dtype=torch.float64, device=device)

    def update(self, rows: Tensor) -> None:
        self.rows += len(rows)
        self.sample.update(rows)
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))
        length = rows.norm(dim=-1)
        weight = torch.where(length > 1e-15, 1 / length, 0)
        unit = rows * weight[:, None]
        self._sums[0] += weight.double().square().sum()
        self._sums[1] += weight @ unit
        self._sums[2] += unit.square().sum(0)
        self._sums[3] += rows.abs().sum(0)

    def _moment(self, order: int) -> Tensor:
        return self._sums[order] / self._sums[0].clamp(min=1e-300)

    @property
    def mean(self) -> Tensor:
        return self._moment(1).float()

    @property
    def mean_magnitude(self) -> Tensor:
        return (self._sums[3] / self.rows).float()

    def spread(self, centre: Tensor) -> Tensor:
        """The root mean square distance from `centre`."""
        return (self._moment(2) - 2 * centre * self._moment(1) + centre.double() ** 2).clamp(min=0).sqrt().float()

    def peak(self, centre: Tensor) -> Tensor:
        """The largest distance from `centre`."""
        return (self.high - centre).maximum(centre - self.low)


def typical_length(rows: Tensor, counts: Tensor) -> Tensor:
    """The median length of the rows that a sample stands for."""
    lengths, order = rows.norm(dim=-1).sort()
    return lengths[torch.searchsorted(counts[order].cumsum(0), counts.sum() / 2)]
