"""A language model writes its own calibration text."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from qpass import progress
from qpass.graph.adapter import device_of

ROWS, _LENGTH = 32, 512
_CHAT_ROWS = 8
_MARK = "QPASSMARK"


def sample_text(model: Any, tokenizer: Any, first_tokens: Tensor, context_length: int | None) -> list[Tensor]:
    """Rows of tokens, drawn from the model's unaltered distribution. It changes the model's generation settings.

    Most continue one of `first_tokens`. With a chat template the rest open a user's turn, and it plays both sides.
    """
    length = min(_LENGTH, context_length or _LENGTH)
    prompts = [first_tokens]
    if tokenizer is not None and tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]:
        prompts = [torch.cat([torch.full_like(first_tokens, tokenizer.bos_token_id), first_tokens], 1)]
    if 0 < len(opening := _opening_of_a_chat(tokenizer)) <= length // 2:
        prompts = [prompts[0][_CHAT_ROWS:], torch.tensor([opening] * _CHAT_ROWS)]
    # With no token that ends a text, every row runs to its full length.
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length, use_cache=True)
    device = device_of(model)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        batches = [prompt.to(device) for prompt in prompts]
        texts = [model.generate(b, attention_mask=torch.ones_like(b)) for b in progress.track("Sampling", batches)]
    return [row for text in texts for row in text.cpu()]


def _opening_of_a_chat(tokenizer: Any) -> list[int]:
    """The tokens that come before the first word of a user's."""
    if not getattr(tokenizer, "chat_template", None):
        return []
    text = tokenizer.apply_chat_template([{"role": "user", "content": _MARK}], tokenize=False)
    return tokenizer(text.partition(_MARK)[0], add_special_tokens=False)["input_ids"]
