"""The static grids of convolutional activations: unsigned codes, a zero point, and a multiplier for each channel."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qpass.numerics.int8 import SMALLEST_SCALE
from qpass.numerics.observers import OBSERVERS, Histogram

LARGEST = 255
# Our kernels take signed codes, which are the unsigned ones less this.
MIDDLE = 128
# With this many images, a channel gets twice the room that it would with very many.
_FEW_IMAGES = 8
_LARGEST_MULTIPLIER = 2**10
# How many values are imagined beyond the peak of the data, and by what share of it they pass it on average.
_UNSEEN_VALUES, _UNSEEN_EXCESS = 16, 0.2

# A layer's grids: of what it reads, of its result after any batch norm and clamp, and of the sum that this joins.
Role = Literal["input", "output", "sum"]


class UnsignedGrid(NamedTuple):
    """`code = clamp(round(x * multiplier / scale) + zero_point, 0, 255)`."""

    multiplier: Tensor  # [channels]
    scale: Tensor  # [1]
    zero_point: Tensor  # [1], uint8

    @property
    def middle(self) -> Tensor:
        """What the code `MIDDLE` stands for, in multiplied values."""
        return (MIDDLE - self.zero_point.float()) * self.scale

    def lies_within(self, low: float, high: float) -> bool:
        """Whether rounding on it clamps to these bounds as well, to within its own rounding error."""
        step, zero = (self.scale / self.multiplier).max().item(), self.zero_point.item()
        return -zero * step >= low - step / 2 and (LARGEST - zero) * step <= high + step / 2


def by_channel(values: Tensor, channels: int) -> Tensor:
    """As [batch, channels, positions], also after flattening."""
    return values.reshape(len(values), channels, -1)


class ChannelPeaks:
    """Each channel's largest magnitude: in all images, and on average in one."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self.largest = torch.zeros(channels, dtype=torch.float32, device=device)
        self._total, self._images = torch.zeros_like(self.largest), 0

    def update(self, values: Tensor) -> None:
        peaks = by_channel(values, len(self.largest)).abs().amax(-1)
        self.largest = self.largest.maximum(peaks.amax(0))
        self._total += peaks.sum(0)
        self._images += len(peaks)

    def reach(self) -> Tensor:
        """How far each channel may go on images that calibration did not show, up to the largest of all.

        A channel that answers to a kind of object is quiet until that object comes. So the more a peak stands above
        its own average, the more room it is given, and a channel that never fired is given all there is.
        """
        is_live = self._total > 0
        unevenness = (self.largest * self._images / self._total).where(is_live, torch.inf)
        room = unevenness.maximum(unevenness.median()) * (1 + _FEW_IMAGES / self._images)
        return (self.largest * room).where(is_live, torch.inf).clamp(max=self.largest.max())


def equalizing_multiplier(reach: Tensor) -> Tensor:
    """Stretches each channel to the reach of the largest."""
    return (reach.max() / reach).nan_to_num(1).clamp(max=_LARGEST_MULTIPLIER)


class RangeObserver:
    """Histograms of the multiplied values on each side of zero."""

    def __init__(self, multiplier: Tensor) -> None:
        self._multiplier = multiplier
        self._below, self._above = Histogram(), Histogram()

    @property
    def is_all_zero(self) -> bool:
        return not (self._below.peak or self._above.peak)

    def update(self, values: Tensor) -> None:
        values = by_channel(values, len(self._multiplier)) * self._multiplier[:, None]
        self._above.update(values.clamp(min=0))
        if values.min() < 0:
            self._below.update(values.clamp_(max=0))

    def grid(self, observer: str, bounds: tuple[float, float]) -> UnsignedGrid:
        """`observer` is one of `OBSERVERS`. The values are known to stay within `bounds`."""
        sides, like = (self._below, self._above), self._multiplier
        if self.is_all_zero:
            reaches = [0.0, 1.0]
        elif observer == "mse":
            reaches = _least_error(*sides)
        else:
            largest = LARGEST // sum(side.peak > 0 for side in sides)
            reaches = [OBSERVERS[observer](side, largest) if side.peak else 0.0 for side in sides]
        limits = (max(abs(bound) * like.min().item(), side.peak) for bound, side in zip(bounds, sides, strict=True))
        below, above = map(min, reaches, limits)
        scale = max((below + above) / LARGEST, SMALLEST_SCALE)
        return UnsignedGrid(like, like.new_tensor([scale]), like.new_tensor([round(below / scale)], dtype=torch.uint8))


def _least_error(below: Histogram, above: Histogram) -> list[float]:
    """How far the range reaches on each side: clipping there, against the rounding of all values.

    Other images will pass the peak of these, so a few values are imagined beyond it. Among the millions of an early
    layer they count for little. A late layer has few values, and its peaks are its answers, so it gets room above them.
    """
    shares = torch.logspace(2, -6, 129, 2, dtype=torch.float64, device="cpu")
    quantiles = (torch.arange(32, dtype=torch.float64, device="cpu") + 0.5) / 32
    unseen = 1 - _UNSEEN_EXCESS * quantiles.log()
    reaches, clipping, count = [], [], 0.0
    for side in (below, above):
        lower, upper, counts = side.filled_bins()
        count += counts.sum().item()
        values = torch.cat([(lower + upper) / 2, side.peak * unseen])
        counts = torch.cat([counts, torch.full_like(unseen, _UNSEEN_VALUES / len(unseen))])
        reaches.append(side.peak * shares)
        clipping.append((values - reaches[-1][:, None]).clamp(min=0).square() @ counts)
    rounding = count * ((reaches[0][:, None] + reaches[1]) / LARGEST) ** 2 / 12
    first, second = divmod(int((rounding + clipping[0][:, None] + clipping[1]).argmin()), len(shares))
    return [reaches[0][first].item(), reaches[1][second].item()]
