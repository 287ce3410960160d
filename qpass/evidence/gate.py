"""Thresholds that are fixed beforehand, and the verdict on an evaluation."""

import dataclasses
import math
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from qpass.evidence.evaluation import Evaluation
from qpass.evidence.findings import Finding
from qpass.evidence.probes import probes_from
from qpass.evidence.scores import Interval, Score, Scores
from qpass.evidence.text import json_ready

# By threshold: the figure that it holds, and that figure's name in a reason.
_FIGURES = {
    "kl": ("kl", "KL"),
    "perplexity": ("perplexity_rise", "the rise in perplexity"),
    "top1": ("top1", "top-1 disagreement"),
    "nrmse": ("nrmse", "the outputs' relative error"),
    "accuracy": ("accuracy_drop", "the drop in accuracy"),
    "ece": ("ece_rise", "the rise in calibration error"),
}


@dataclass(frozen=True)
class Check:
    scope: str  # "all", "slice", "positions", "probe" or "metric"
    name: str
    figure: str
    damage: float
    limit: float
    noise: float  # What is allowed on top of the limit.

    @property
    def passed(self) -> bool:
        return self.damage <= self.limit + self.noise  # Never for NaN.

    @property
    def subject(self) -> str:
        return {"all": "all data", "positions": f"positions {self.name}"}.get(self.scope, f"{self.scope} {self.name!r}")

    def __str__(self) -> str:
        allowed = f"{self.limit:.3g} plus {self.noise:.3g} for noise"
        return f"{self.subject}: {self.figure} is {self.damage:.3g}, {'within' if self.passed else 'over'} {allowed}"


@dataclass(frozen=True)
class Verdict:
    """True if the model passed."""

    passed: bool
    reasons: tuple[str, ...]  # Each failed check, then each likely cause.
    causes: tuple[str, ...]  # Their names.
    warnings: tuple[str, ...]  # What calibration lacked, where no threshold was crossed.
    checks: tuple[Check, ...] = field(repr=False)
    thresholds: dict[str, Any] = field(repr=False)
    evaluation: Evaluation = field(repr=False)

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """JSON values, without the evaluation."""
        checks = [vars(check) | {"subject": check.subject, "passed": check.passed} for check in self.checks]
        return json_ready(
            {name: value for name, value in vars(self).items() if name != "evaluation"} | {"checks": checks}
        )

    def __str__(self) -> str:
        held = sum(check.passed for check in self.checks)
        link = ", though" if held == len(self.checks) and not self.passed else ":"
        heading = f"{'Passed' if self.passed else 'Failed'}{link} {held} of {len(self.checks)} checks hold."
        return "\n".join([heading, *(f"- {r}" for r in self.reasons), *(f"Warning, {w}" for w in self.warnings)])


@dataclass(frozen=True)
class Thresholds:
    """The most that may be lost beside the float model; None for no limit. docs/gate.md explains each."""

    kl: float | None = 0.05
    perplexity: float | None = 0.05
    top1: float | None = None  # The least agreement.
    nrmse: float | None = 0.25
    accuracy: float | None = 0.01
    ece: float | None = 0.02
    score: float | None = 0.05  # For a probe or metric that has no limit of its own.
    slices: Mapping[str, Any] = field(default_factory=dict, hash=False)  # A KL, or a mapping of the first six.
    probes: Any = field(default_factory=dict, hash=False)  # Those to run; as a mapping, each with its limit.
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)
    noise: float = 1
    strict: bool | Literal["auto"] = "auto"  # Whether a gap in calibration fails, though it crosses no threshold.

    def __post_init__(self) -> None:
        slices = {name: dict(own) if isinstance(own, Mapping) else {"kl": own} for name, own in self.slices.items()}
        given = self.probes.items() if isinstance(self.probes, Mapping) else [(self.probes, self.score)]
        probes = {probe.name: limit for named, limit in given for probe in probes_from(named)}
        for name, value in (("slices", slices), ("probes", probes), ("metrics", dict(self.metrics))):
            object.__setattr__(self, name, value)
        if self.strict not in (True, False, "auto"):
            raise ValueError(f"A gate's strict is True, False or 'auto', not {self.strict!r}")
        for name, own in slices.items():
            if unknown := own.keys() - _FIGURES.keys():
                raise ValueError(f"The slice {name!r} cannot have {sorted(unknown)}. Its limits are {list(_FIGURES)}")
        usual = {name: getattr(self, name) for name in (*_FIGURES, "score")} | {"noise": self.noise or 0}
        for limits in (usual, *slices.values(), probes, self.metrics):
            for name, limit in limits.items():
                _check_limit(name, limit)
        object.__setattr__(self, "noise", usual["noise"])

    def require(self, kind: str, present: Any) -> None:
        """A limit on something that was not measured would pass unseen."""
        if missing := [name for name in getattr(self, kind) if name not in present]:
            raise ValueError(f"This gate has limits for the {kind} {missing}, but the evaluation has {list(present)}")

    def judge(self, evaluation: Evaluation) -> Verdict:
        """The verdict on an evaluation that was made with a reference."""
        for kind in ("slices", "probes", "metrics"):
            self.require(kind, getattr(evaluation, kind))
        for threshold, (figure, _) in _FIGURES.items():
            limit, usual = getattr(self, threshold), getattr(Thresholds, threshold)
            if limit not in (None, usual) and getattr(evaluation, figure) is None:
                raise ValueError(f"This gate limits the {threshold}, but the evaluation has no such figure")
        if not (checks := tuple(self._checks(evaluation))):
            raise ValueError(
                "No threshold of this gate applies: it needs a reference, and data, a metric or a probe that it can do"
            )
        failed = [check for check in checks if not check.passed]
        blamed = [found for found in evaluation.findings if self._fails_for(found) or _explains(found, failed)]
        warnings = tuple(str(finding) for finding in evaluation.findings if finding not in blamed)
        warnings += tuple(
            f"the float model scores 0 on the probe {name!r}, so it checks nothing"
            for name, score in evaluation.probes.items()
            if score.reference == 0
        )
        blamed += _hidden_by_the_average(checks)
        return Verdict(
            passed=not failed and not blamed,
            reasons=tuple(map(str, (*failed, *blamed))),
            causes=tuple(dict.fromkeys(finding.cause for finding in blamed)),
            warnings=warnings,
            checks=checks,
            thresholds=dataclasses.asdict(self),
            evaluation=evaluation,
        )

    def _fails_for(self, finding: Finding) -> bool:
        return finding.is_fatal or (finding.may_clip if self.strict == "auto" else self.strict)

    def _checks(self, result: Evaluation) -> Iterator[Check]:
        noise, usual = result.noise or Evaluation(), {name: getattr(self, name) for name in _FIGURES}
        yield from self._of_scores("all", "", result, noise, usual)
        for name, scores in result.slices.items():
            for threshold, limit in self.slices.get(name, {}).items():
                if limit is not None and getattr(scores, _FIGURES[threshold][0]) is None:
                    raise ValueError(
                        f"This gate limits the {threshold} of the slice {name!r}, which has no such figure"
                    )
            yield from self._of_scores("slice", name, scores, noise.slices.get(name), usual | self.slices.get(name, {}))
        # A band mixes the slices, so it gets the loosest limit of any.
        limits: list[Any] = [self.kl, *(own.get("kl", self.kl) for own in self.slices.values())]
        for band, scores in result.by_position.items() if None not in limits else ():
            yield from self._of_scores("positions", band, scores, noise.by_position.get(band), {"kl": max(limits)})
        for scope, kind in (("probe", "probes"), ("metric", "metrics")):
            for name, score in getattr(result, kind).items():
                limit = getattr(self, kind).get(name, self.score)
                if scope == "metric" or score.reference != 0:
                    yield from self._of_score(scope, name, score, getattr(noise, kind).get(name), limit)

    def _of_scores(
        self, scope: str, name: str, scores: Scores, noise: Scores | None, limits: Mapping[str, float | None]
    ) -> Iterator[Check]:
        for threshold, limit in limits.items():
            figure, title = _FIGURES[threshold]
            value, own = getattr(scores, figure), getattr(noise, figure, None)
            if limit is None or value is None:
                continue
            if threshold == "top1":
                value, limit, own = 1 - value, 1 - limit, None if own is None else 1 - own
            one_case = 1 / scores.positions if threshold in ("top1", "accuracy", "ece") else 0
            margin = _margin(scores.intervals[figure], max(limit, one_case))
            yield Check(scope, name, title, value, limit, self._allowance(own, margin))

    def _of_score(
        self, scope: str, name: str, score: Score, noise: Score | None, limit: float | None
    ) -> Iterator[Check]:
        if limit is not None and score.change is not None:
            allowance = self._allowance(noise and noise.change, _margin(score.interval, max(limit, 1 / score.trials)))
            yield Check(scope, name, "the drop in score", 0 - score.change, limit, allowance)

    def _allowance(self, own_damage: Any, margin: float) -> float:
        return self.noise * (margin + (abs(own_damage) if own_damage and math.isfinite(own_damage) else 0))


def _check_limit(name: str, limit: Any) -> None:
    most, span = (1, "to 1") if name == "top1" else (sys.float_info.max, "up")
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 <= limit <= most):
        raise ValueError(f"A gate's {name} must be a number from 0 {span}, not {limit!r}")


def _margin(interval: Interval, most: float) -> float:
    """Bounded, or a few ruined cases would widen the interval enough to excuse themselves."""
    return min((interval.high - interval.low) / 2, most) if all(map(math.isfinite, interval)) else 0


def _explains(finding: Finding, failed: list[Check]) -> bool:
    return any(check.scope != "slice" or finding.slice in (None, check.name) for check in failed)


def _hidden_by_the_average(checks: tuple[Check, ...]) -> list[Finding]:
    broken = dict.fromkeys(c.subject for c in checks if not c.passed and c.scope in ("slice", "probe", "metric"))
    overall = [check.passed for check in checks if check.scope == "all"]
    if not (broken and overall and all(overall)):
        return []
    message = (
        f"the average holds, but hides the damage to {', '.join(broken)}. qpass.sensitivity on such data shows where"
    )
    return [Finding("broken task", message)]
