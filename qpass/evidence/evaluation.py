"""The result of `qpass.evaluate`."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from qpass.evidence.findings import Finding
from qpass.evidence.layers import LayerReport
from qpass.evidence.scores import Score, Scores
from qpass.evidence.text import json_ready, table, with_interval

_COLUMNS = {
    "kl": "KL",
    "top1": "top-1",
    "nrmse": "NRMSE",
    "perplexity": "perplexity",
    "accuracy": "accuracy",
    "ece": "ECE",
}


@dataclass(frozen=True)
class Evaluation(Scores):
    """The scores of all the data, and of its parts."""

    slices: dict[str, Scores] = field(default_factory=dict, hash=False)
    by_position: dict[str, Scores] = field(default_factory=dict, hash=False)
    probes: dict[str, Score] = field(default_factory=dict, hash=False)
    metrics: dict[str, Score] = field(default_factory=dict, hash=False)
    isolation: dict[str, Scores] = field(default_factory=dict, hash=False)  # "weights", "activations", "together"
    layers: dict[str, LayerReport] = field(default_factory=dict, hash=False, repr=False)
    noise: "Evaluation | None" = None  # The same, of the reference in bfloat16.
    findings: tuple[Finding, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """JSON values, without the layers."""
        return json_ready(dataclasses.replace(self, layers={}))

    def __str__(self) -> str:
        parts: dict[str, Scores | None] = {"all": self, "float model's noise": self.noise}
        parts |= {f"slice {name}": scores for name, scores in self.slices.items()}
        parts |= {f"positions {band}": scores for band, scores in self.by_position.items()}
        parts |= {f"{name} alone": scores for name, scores in self.isolation.items() if name != "together"}
        return "\n\n".join(filter(None, [self._figures(parts), self._tasks(), "\n".join(map(str, self.findings))]))

    def _figures(self, parts: dict[str, Scores | None]) -> str:
        names = [name for name in _COLUMNS if getattr(self, name) is not None]
        rows = [("", *(_COLUMNS[name] for name in names), "predictions")]
        for title, scores in parts.items():
            if scores is not None:
                cells = (with_interval(getattr(scores, name), scores.intervals.get(name)) for name in names)
                rows.append((title, *cells, str(scores.positions)))
        floats = [with_interval(getattr(self, f"reference_{name}", None), None) for name in names]
        return table([*rows, *[("float model", *floats, "")] * any(floats)]) if names else ""

    def _tasks(self) -> str:
        rows = [("", "score", "float model", "change", "trials")]
        for name, score in (*self.probes.items(), *self.metrics.items()):
            value = with_interval(score.value, score.interval if score.change is None else None)
            change = with_interval(score.change, score.interval)
            rows.append((name, value, with_interval(score.reference, None), change, str(score.trials)))
        return table(rows) if len(rows) > 1 else ""
