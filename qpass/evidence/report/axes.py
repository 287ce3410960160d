"""From figures to text, and to places along an axis."""

import math
from collections.abc import Iterable
from typing import NamedTuple

_MISSING = "\N{EN DASH}"
_STEPS = (1, 2, 5)
_MOST_TICKS = 6
_WIDE_RATIO = 20


def number(value: float | None, digits: int = 3) -> str:
    if value is None or math.isnan(value):
        return _MISSING
    if math.isinf(value):
        return "-∞" if value < 0 else "∞"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def percent(value: float | None) -> str:
    """A share that is not quite none, or not quite all, does not look it."""
    if value is None or not math.isfinite(value):
        return _MISSING
    if value in (0, 1) or abs(value) < 0.01:
        return f"{number(100 * value, 2)}%"
    return f"{math.floor(1e4 * value) / 100}%" if 0.999 < value < 1 else f"{value:.1%}"


def size(count: float) -> str:
    unit, name = next(pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= pair[0] or pair[1] == "kB")
    return f"{number(count / unit)} {name}"


def finite(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


class Axis(NamedTuple):
    """It runs from its first tick to its last."""

    ticks: list[float]
    is_log: bool = False

    @classmethod
    def from_zero(cls, values: Iterable[float | None]) -> "Axis":
        top = max([0, *finite(values)]) or 1
        step = next(step for step in _round_numbers(top / 100, top * 10) if top / step <= _MOST_TICKS - 1)
        return cls([step * count for count in range(math.ceil(top / step) + 1)])

    @classmethod
    def log(cls, values: Iterable[float | None]) -> "Axis":
        positive = [value for value in finite(values) if value > 0] or [1]
        low, high = min(positive), max(max(positive), 1.01 * min(positive))
        ticks = _round_numbers(low, high)
        ticks = ticks[sum(tick <= low for tick in ticks) - 1 : sum(tick < high for tick in ticks) + 1]
        if len(ticks) > _MOST_TICKS + 1:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            stride = math.ceil((last - first) / _MOST_TICKS)
            ticks = [10.0**power for power in range(first, last + stride, stride)]
        return cls(ticks, is_log=True)

    @classmethod
    def fitting(cls, values: Iterable[float | None]) -> "Axis":
        """Logarithmic where the small values would otherwise lie on top of one another."""
        positive = [value for value in finite(values) if value > 0] or [1]
        is_wide = max(positive) > _WIDE_RATIO * min(positive)
        return cls.log([min(positive) / 2, *positive]) if is_wide else cls.from_zero(positive)

    def place(self, value: float) -> float:
        """In hundredths of its length. What lies beyond an end is at that end."""
        low, high = self.ticks[0], self.ticks[-1]
        value = high if math.isnan(value) else min(max(value, low), high)
        share = math.log(value / low) / math.log(high / low) if self.is_log else (value - low) / (high - low)
        return round(100 * share, 2)


def _round_numbers(low: float, high: float) -> list[float]:
    """1, 2 and 5 times the powers of ten, from under `low` to over `high`."""
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 1)
    return [step * 10.0**power for power in powers for step in _STEPS]
