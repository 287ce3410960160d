"""How far a model's predictions are from a reference's."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qpass import progress
from qpass.graph.adapter import Adapter, Call, tensors_in

# Log-probabilities are made for this many positions at a time: a batch's logits are large enough.
_POSITIONS = 256


@dataclass(frozen=True)
class Evaluation:
    """Means over `positions` predictions. A figure is None where it has no meaning, or no reference was given."""

    perplexity: float | None
    reference_perplexity: float | None
    kl: float | None  # KL(reference || model), in nats.
    top1: float | None  # The share of predictions where both pick the same token or class.
    positions: int


@torch.no_grad()
def compare(model: nn.Module, reference: nn.Module | None, calls: list[Call], adapter: Adapter) -> Evaluation:
    sums: Counter[str] = Counter()
    models = [model] if reference is None else [model, reference]
    with _in_eval_mode(models):
        for call in progress.track("Evaluating", calls):
            logits = [_logits(each, call) for each in models]
            if logits[0].shape != logits[-1].shape:
                raise ValueError(f"The model gives {tuple(logits[0].shape)}, its reference {tuple(logits[1].shape)}")
            _add_batch(sums, logits, adapter.next_tokens(model, call, logits[0]))
    if not sums["positions"]:
        raise ValueError("data= has no position with a next token to predict")
    if reference is None and "loss" not in sums:
        raise ValueError("This model predicts no next token, so it can only be compared: pass reference=")
    mean = {name: total / sums["positions"] for name, total in sums.items()}
    perplexity, reference_perplexity = (
        (math.exp(mean[name]) if mean[name] < 700 else mean[name] * math.inf) if name in mean else None
        for name in ("loss", "reference_loss")
    )
    return Evaluation(perplexity, reference_perplexity, mean.get("kl"), mean.get("top1"), sums["positions"])


def _logits(model: nn.Module, call: Call) -> Tensor:
    result = call.run(model)
    logits = getattr(result, "logits", None)
    return tensors_in(result)[0] if logits is None else logits


def _add_batch(sums: Counter[str], logits: list[Tensor], targets: Tensor | None) -> None:
    if targets is not None:
        logits = [each[:, : targets.shape[1]] for each in logits]
        targets = targets.flatten().to(logits[0].device)
    rows = [each.reshape(-1, each.shape[-1]).to(logits[0].device) for each in logits]
    sums["positions"] += len(rows[0])
    for first in range(0, len(rows[0]), _POSITIONS):
        part = slice(first, first + _POSITIONS)
        logs = [each[part].float().log_softmax(-1) for each in rows]
        totals = {}
        if targets is not None:
            for name, log in zip(("loss", "reference_loss"), logs, strict=False):
                totals[name] = F.nll_loss(log, targets[part], reduction="sum")
        if len(logs) == 2:
            ours, theirs = logs
            totals["kl"] = torch.where(theirs == -math.inf, 0, theirs.exp() * (theirs - ours)).sum()
            totals["top1"] = (ours.argmax(-1) == theirs.argmax(-1)).sum()
        sums.update({name: total.item() for name, total in totals.items()})  # type: ignore[misc]


@contextlib.contextmanager
def _in_eval_mode(models: list[nn.Module]) -> Iterator[None]:
    modes = {module: module.training for model in models for module in model.modules()}
    try:
        for model in models:
            model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
