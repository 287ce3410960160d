"""A model's answers, by `generate`, whatever its own settings for sampling."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qpass import progress
from qpass.evidence.probes.probe import Probe
from qpass.evidence.probes.prompts import Trial
from qpass.evidence.runs import in_eval_mode
from qpass.graph.adapter import device_of

_TOKENS_AT_ONCE = 4096
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
# Words in the names of the settings that say how a model runs, and not which tokens it picks.
_KEPT_SETTINGS = ("token_id", "cache", "compile", "prefill", "transformers_version")


def complete(probe: Probe, trials: list[Trial], model: Any, tokenizer: Any) -> list[str]:
    """What the model writes after each prompt."""
    _check_vocabulary(trials, model)
    padding = tokenizer.pad_token_id if tokenizer.pad_token_id is not None else tokenizer.eos_token_id or 0
    is_encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    settings = _unset(model) | _GREEDY | {"pad_token_id": padding, "max_new_tokens": trials[0].answer_length}
    answers = []
    with torch.no_grad(), in_eval_mode([model]):
        for numbers in progress.track(f"Probing {probe.name}", _batches(trials)):
            batch = [trials[number] for number in numbers]
            # An encoder numbers its positions from the first column, padding or not.
            tokens, mask = _padded(batch, padding, "right" if is_encoder_decoder else "left", device_of(model))
            written = model.generate(
                input_ids=tokens,
                attention_mask=mask,
                logits_processor=[_sampler(probe, numbers)] if probe.temperature else [],
                **settings,
            )
            start = 1 if is_encoder_decoder else tokens.shape[1]
            answers += tokenizer.batch_decode(written[:, start:].tolist(), skip_special_tokens=True)
    return answers


def _check_vocabulary(trials: list[Trial], model: nn.Module) -> None:
    largest = max(max(trial.prompt) for trial in trials)
    sizes = [module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)]
    if sizes and largest >= max(sizes):
        raise ValueError(f"The tokenizer gave token {largest}, which the model does not have. Is it another model's?")


def _batches(trials: list[Trial]) -> list[range]:
    rows = max(1, _TOKENS_AT_ONCE // max(trial.length for trial in trials))
    return [range(len(trials))[start : start + rows] for start in range(0, len(trials), rows)]


def _padded(batch: list[Trial], padding: int, side: str, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = [torch.tensor(trial.prompt, device=device) for trial in batch]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    return tokens.where(tokens >= 0, padding), (tokens >= 0).long()


def _unset(model: Any) -> dict[str, Any]:
    """Arguments that cancel the model's own penalties, filters and beams."""
    own = model.generation_config.to_diff_dict() if hasattr(model, "generation_config") else {}
    return {name: None for name in own if name[0] != "_" and not any(word in name for word in _KEPT_SETTINGS)}


def _sampler(probe: Probe, numbers: range) -> Callable[[Tensor, Tensor], Tensor]:
    """The largest of logits plus Gumbel noise is a draw from their softmax. Models that nearly agree draw alike."""
    steps = itertools.count()

    def add_noise(tokens: Tensor, logits: Tensor) -> Tensor:
        step = next(steps)
        noise = [np.random.default_rng([probe.seed, number, step]).gumbel(size=logits.shape[1]) for number in numbers]
        return logits.float() + probe.temperature * torch.from_numpy(np.stack(noise)).float().to(logits.device)

    return add_noise
