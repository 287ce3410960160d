"""Recipes side by side: quality, size, and speed beside the float model's; and their order."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qpass.evidence import provenance
from qpass.evidence.evaluate import Exam
from qpass.evidence.evaluation import Evaluation
from qpass.evidence.manifest import Manifest, current_manifest
from qpass.evidence.runs import in_eval_mode
from qpass.evidence.scores import Interval
from qpass.evidence.summary import stored_bytes, summarize
from qpass.evidence.text import json_ready, table, with_interval
from qpass.graph.adapter import Call, device_of
from qpass.graph.setup import uncompiled

Speed = dict[str, float]  # "prefill" and "decode", in tokens a second; or "samples", in samples a second.

_PROMPT_TOKENS, _NEW_TOKENS = 256, 16
_SHORTEST_TURN = 0.01  # Seconds. A quicker call is repeated.
_UNITS = {"prefill": "prefill tokens/s", "decode": "decode tokens/s", "samples": "samples/s"}


@dataclass(frozen=True)
class Row:
    title: str
    kl: float
    interval: Interval  # Of `kl`.
    bytes: int
    bits: float  # For each weight.
    speed: Speed = field(hash=False)
    speedup: float  # Over the float model in the same turns: the geometric mean of the ratios of `speed`.
    top1: float | None = None
    perplexity: float | None = None
    accuracy: float | None = None
    tier: int | None = None  # From 1, the best quality. With `max_kl`, 1 meets it and 2 does not.
    is_raised: bool = False  # Its precisions were mixed to meet `max_kl`.
    remarks: tuple[str, ...] = ()
    manifest: Manifest | None = field(default=None, repr=False, compare=False)  # `quantize` makes it again from this.

    def meets(self, max_kl: float) -> bool:
        return self.kl <= max_kl


@dataclass(frozen=True, repr=False)
class Comparison:
    rows: tuple[Row, ...]  # The best first.
    reference: Row  # The float model.
    max_kl: float | None = None

    @property
    def best(self) -> Row | None:
        """None if no recipe meets `max_kl`."""
        return self.rows[0] if self.max_kl is None or self.rows[0].meets(self.max_kl) else None

    def to_dict(self) -> dict[str, Any]:
        """JSON values, without the manifests."""
        reference, *rows = (
            {name: value for name, value in vars(row).items() if name != "manifest"}
            for row in (self.reference, *self.rows)
        )
        best = self.best and self.best.title
        return json_ready({"rows": rows, "reference": reference, "max_kl": self.max_kl, "best": best})

    def cells(self) -> list[tuple[str, ...]]:
        """The table, with its heading first and the float model last."""
        scores = [name for name in ("perplexity", "accuracy") if getattr(self.reference, name) is not None]
        quality = "tier" if self.max_kl is None else f"KL within {self.max_kl:g}"
        speeds = [_UNITS[job] for job in self.reference.speed]
        cells = [("recipe", quality, "KL", *scores, "bits", "MB", *speeds, "speedup")]
        for row in (*self.rows, self.reference):
            grade = str(row.tier) if self.max_kl is None else "yes" if row.meets(self.max_kl) else "no"
            cells.append(
                (
                    row.title + ", raised" * row.is_raised,
                    *(("", "0") if row is self.reference else (grade, with_interval(row.kl, row.interval))),
                    *(with_interval(getattr(row, name), None) for name in scores),
                    *(f"{row.bits:.2f}", f"{row.bytes / 1e6:.4g}"),
                    *(f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}" for rate in row.speed.values()),
                    f"{row.speedup:.2f}",
                )
            )
        return cells

    def __repr__(self) -> str:
        remarks = (f"{row.title}: {remark}" for row in self.rows for remark in row.remarks)
        return "\n".join([table(self.cells()), *remarks])


def ranked(rows: Sequence[Row], max_kl: float | None) -> tuple[Row, ...]:
    """By tier, and within a tier by speed. Those that miss `max_kl` come last, the nearest first."""
    by_quality = sorted(rows, key=lambda row: (math.isnan(row.kl), row.kl))
    tiers = _tiers(by_quality) if max_kl is None else [1 if row.meets(max_kl) else 2 for row in by_quality]
    graded = [dataclasses.replace(row, tier=tier) for row, tier in zip(by_quality, tiers, strict=True)]
    return tuple(sorted(graded, key=lambda row: (row.tier, -row.speedup if max_kl is None or row.tier == 1 else 0)))


def _tiers(by_quality: Sequence[Row]) -> list[int]:
    """A row must overlap the best of its tier: a chain of neighbours could join the best to the worst."""
    tiers, tier, reach = [], 0, -math.inf
    for row in by_quality:
        low, high = row.interval if all(map(math.isfinite, row.interval)) else (row.kl, row.kl)
        if not low <= reach:
            tier, reach = tier + 1, high
        tiers.append(tier)
    return tiers


class Bench:
    """Times each model in turns with the float one, so that a change in the machine's load falls on both."""

    def __init__(self, reference: nn.Module, exam: Exam, repeats: int) -> None:
        self._reference, self._repeats = reference, repeats
        self._turn = _turn_for(uncompiled(reference), exam)
        self._float_turns: list[Speed] = []
        self._latest = Evaluation()

    def row(self, title: str, model: nn.Module, result: Evaluation) -> Row:
        with torch.no_grad(), in_eval_mode([model, self._reference]):
            _, *turns = [(self._turn(model), self._turn(self._reference)) for _ in range(1 + self._repeats)]
        ours, theirs = zip(*turns, strict=True)
        self._float_turns += theirs
        self._latest = result
        speed, beside = _median(ours), _median(theirs)
        plain = uncompiled(model)
        summary = summarize(plain)
        assert result.kl is not None
        return Row(
            *(title, result.kl, result.intervals["kl"], summary.bytes, summary.bits, speed),
            speedup=statistics.geometric_mean(speed[job] / beside[job] for job in speed),
            top1=result.top1,
            perplexity=result.perplexity,
            accuracy=result.accuracy,
            remarks=tuple(str(finding) for finding in result.findings if finding.is_fatal),
            manifest=current_manifest(model) if provenance.manifest_of(plain) else None,
        )

    def reference_row(self) -> Row:
        """From its turns beside all the others."""
        weights = list(self._reference.parameters())
        bits = 8 * sum(weight.nbytes for weight in weights) / sum(weight.numel() for weight in weights)
        return Row(
            *("float", 0.0, Interval(0.0, 0.0), stored_bytes(self._reference), bits, _median(self._float_turns)),
            speedup=1.0,
            top1=1.0,
            perplexity=self._latest.reference_perplexity,
            accuracy=self._latest.reference_accuracy,
        )


def _median(turns: Sequence[Speed]) -> Speed:
    return {job: statistics.median(turn[job] for turn in turns) for job in turns[0]}


def _turn_for(model: Any, exam: Exam) -> Callable[[nn.Module], Speed]:
    """On the largest sample of the data."""
    call = max((sample.call for sample in exam.samples), key=lambda call: call.tensors()[0].numel())
    tokens, room = call.kwargs.get("input_ids"), (exam.adapter.context_length(model) or math.inf) - _NEW_TOKENS
    is_text = tokens is not None and not any(tensor.is_floating_point() for tensor in call.tensors())
    if tokens is not None and is_text and room > 0 and hasattr(model, "can_generate") and model.can_generate():
        return functools.partial(_generating, tokens[:1, : int(min(_PROMPT_TOKENS, room))])
    return functools.partial(_predicting, call)


def _generating(prompt: Tensor, model: Any) -> Speed:
    """One `generate`, with the time at which each token's logits are ready."""
    prompt = prompt.to(device_of(model))

    def stamp(_: Tensor, logits: Tensor) -> Tensor:
        times.append(_clock(prompt.device))
        return logits

    greedy = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "use_cache": True, "pad_token_id": 0}
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    times = [_clock(prompt.device)]
    model.generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=[stamp], **greedy, **lengths)
    return {"prefill": prompt.numel() / (times[1] - times[0]), "decode": (len(times) - 2) / (times[-1] - times[1])}


def _predicting(call: Call, model: nn.Module) -> Speed:
    device, first, seconds, samples = device_of(model), call.tensors()[0], 0.0, 0
    while seconds < _SHORTEST_TURN:
        args, kwargs = call.copy_to(device)
        start = _clock(device)
        model(*args, **kwargs)
        seconds, samples = seconds + _clock(device) - start, samples + (len(first) if first.ndim > 1 else 1)
    return {"samples": samples / seconds}


def _clock(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
