"""A monitor's figures at one moment, and what in them has drifted from calibration."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy import special

from qpass.evidence.findings import Finding
from qpass.evidence.monitor.traffic import Text
from qpass.evidence.profile import ANOTHER_KIND, MUCH_LONGER, Profile, token_mix_distance
from qpass.evidence.scores import Interval
from qpass.evidence.text import json_ready, table, with_interval

_QUANTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_LONG_SHARE = 0.1
# Data that a site was not fitted to always clips somewhat more.
_CLIP_FACTOR, _CLIP_FLOOR = 3, 1e-3
_FEWEST_ROWS = 8
_STANDARD_ERRORS = 3
# A status is read again and again, so at 95% a sound service would often raise an alert.
_CONFIDENCE = 0.999


@dataclass(frozen=True)
class Clipping:
    rate: float  # The share of a site's input values that lie beyond its grid.
    calibration: float | None
    rows: int  # How many were looked at.
    has_drifted: bool

    @classmethod
    def of(cls, rows: float, total: float, squares: float, calibration: float | None) -> "Clipping":
        """A row's values clip together, so rows are the units of its error."""
        rate = total / rows
        least = rate - _STANDARD_ERRORS * math.sqrt(max(squares / rows - rate**2, 0) / rows)
        is_over = calibration is not None and least > _CLIP_FACTOR * calibration + _CLIP_FLOOR
        return cls(rate, calibration, int(rows), is_over and rows >= _FEWEST_ROWS)


@dataclass(frozen=True)
class Rate:
    rate: float
    baseline: float | None
    count: int
    interval: Interval  # Clopper and Pearson's, at 99.9%.

    @classmethod
    def of(cls, outcomes: Sequence[bool], baseline: float | None) -> "Rate":
        count, hits, tail = len(outcomes), sum(outcomes), (1 - _CONFIDENCE) / 2
        low = float(special.betaincinv(hits, count - hits + 1, tail)) if hits else 0.0
        high = float(special.betaincinv(hits + 1, count - hits, 1 - tail)) if hits < count else 1.0
        return cls(hits / count, baseline, count, Interval(low, high))

    @property
    def has_drifted(self) -> bool:
        return self.baseline is not None and not self.interval.low <= self.baseline <= self.interval.high


@dataclass(frozen=True)
class Status:
    """`calls`, `sampled_calls` and `overhead` count from the start or the last reset. The rest is of recent traffic."""

    calls: int
    sampled_calls: int  # Those whose clipping was measured.
    overhead: float  # The monitor's time over the model's, by its own clock.
    tokens: int
    lengths: dict[str, int] = field(hash=False)  # Quantiles, over each sequence of each call.
    calibration_lengths: dict[str, int] = field(hash=False)
    token_mix: float | None  # The distance from calibration's, from 0 to 1.
    clipping: dict[str, Clipping] = field(hash=False)  # By site, the highest first.
    rates: dict[str, Rate] = field(hash=False)
    alerts: tuple[Finding, ...]

    def to_dict(self) -> dict[str, Any]:
        return json_ready(self)

    def __str__(self) -> str:
        rows = [("", "production", "calibration", "")]
        for name in ("p50", "p99", "max") if self.lengths else ():
            rows.append((f"context, {name}", str(self.lengths[name]), str(self.calibration_lengths.get(name, "")), ""))
        if self.token_mix is not None:
            rows.append(("token mix", f"{self.token_mix:.2f}", f"under {ANOTHER_KIND}", f"{self.tokens:,} tokens"))
        for name, site in list(self.clipping.items())[:5]:
            figures = with_interval(site.rate, None), with_interval(site.calibration, None)
            rows.append((f"clipped at {name}", *figures, f"{site.rows:,} rows"))
        for name, rate in self.rates.items():
            figures = with_interval(rate.rate, rate.interval), with_interval(rate.baseline, None)
            rows.append((name, *figures, f"{rate.count:,} records"))
        heading = f"{self.calls:,} calls, {self.sampled_calls:,} sampled for clipping; overhead {self.overhead:.1%}"
        alerts = [f"Alert, {alert}" for alert in self.alerts] or ["No alerts."]
        return "\n".join([heading, *[table(rows)] * (len(rows) > 1), *alerts])


def text_figures(texts: Sequence[Text], profile: Profile | None) -> tuple[dict[str, Any], list[Finding]]:
    """The fields of a status that are about text, and their alerts."""
    tokens, lengths, added = map(np.concatenate, zip(Text(*np.empty((3, 0), np.int64)), *texts, strict=True))
    is_comparable = profile is not None and profile.tokens is not None and len(tokens)
    distance = token_mix_distance(profile, Counter(tokens.tolist())) if profile and is_comparable else None
    figures = {
        "tokens": int(added.sum()),
        "lengths": {name: round(float(np.quantile(lengths, at))) for name, at in _QUANTILES.items() if len(lengths)},
        "calibration_lengths": dict(profile.lengths) if profile else {},
        "token_mix": distance,
    }
    return figures, [*_other_text(distance), *_too_long(lengths, added, profile.longest if profile else None)]


def _other_text(distance: float | None) -> Iterator[Finding]:
    if distance is not None and distance > ANOTHER_KIND:
        message = (
            f"the traffic is another kind of text than any in calibration: the distance between their tokens is "
            f"{distance:.2f}, where like text stays under {ANOTHER_KIND}. Add such text to calibration="
        )
        yield Finding("calibration text", message)


def _too_long(lengths: np.ndarray, added: np.ndarray, longest: int | None) -> Iterator[Finding]:
    if (
        longest
        and len(lengths)
        and (share := added[lengths > MUCH_LONGER * longest].sum() / added.sum()) >= _LONG_SHARE
    ):
        message = (
            f"{share:.0%} of the tokens are in contexts over {MUCH_LONGER} times calibration's longest, which had "
            f"{longest:,} tokens. Calibrate on Corpus(..., length={lengths.max()})"
        )
        yield Finding("calibration length", message)


def drifts(clipping: dict[str, Clipping], rates: dict[str, Rate]) -> Iterator[Finding]:
    if drifted := [name for name, site in clipping.items() if site.has_drifted]:
        worst = clipping[drifted[0]]
        message = (
            f"{len(drifted)} of {len(clipping)} sites clip far more than in calibration. The most is at {drifted[0]}: "
            f"{worst.rate:.2%} of its values, against {worst.calibration:.2%}. Calibrate on such input"
        )
        yield Finding("clipping", message)
    for name, rate in rates.items():
        if rate.has_drifted:
            seen = f"{rate.rate:.2%} of the last {rate.count:,} records"
            yield Finding(name, f"its rate is {seen}, and its baseline is {rate.baseline:.2%}")
