"""Small generated tasks that a model must answer in its own words. An average loss can hide that one has broken."""

from typing import Any

from qpass.evidence.probes.generation import complete
from qpass.evidence.probes.probe import Probe, probes_from
from qpass.evidence.probes.prompts import trials_of

__all__ = ["Probe", "probes_from", "run_probe"]


def run_probe(probe: Probe, model: Any, tokenizer: Any, context_length: int | None) -> list[float]:
    """A score from 0 to 1 for each trial. With one tokenizer, every model gets the same trials and the same noise."""
    if not hasattr(model, "generate") or not getattr(model, "can_generate", lambda: True)():
        raise ValueError(f"The probe {probe.name!r} needs a model that generates text, not a {type(model).__name__}")
    if tokenizer is None:
        raise ValueError(f"The probe {probe.name!r} is written as text: pass tokenizer=")
    trials = trials_of(probe, tokenizer, context_length)
    answers = complete(probe, trials, model, tokenizer)
    return [trial.task.score(answer) for trial, answer in zip(trials, answers, strict=True)]
