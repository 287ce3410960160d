"""The two jobs that are timed, prefill and greedy decoding, and how PyTorch and onnxruntime do them."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import StaticCache

PROMPT_TOKENS = 32
DECODE_STEPS = 64


class Runner:
    """Tokens have the shape [1, length]."""

    decodes = True
    compiles = False

    def prefill(self, tokens: Tensor) -> None:
        raise NotImplementedError

    def decode(self, prompt: Tensor, count: int, is_enough: Callable[[], bool]) -> None:
        """Generates up to `count` tokens, and calls `is_enough` after each."""
        raise NotImplementedError

    def decode_rate(self, prompt: Tensor, steps: int, most_seconds: float) -> float:
        """Tokens a second. The clock starts at the first token, so the prompt's pass is not counted."""
        times = []

        def is_enough() -> bool:
            times.append(time.perf_counter())
            return times[-1] - times[0] > most_seconds

        self.decode(prompt, steps + 1, is_enough)
        return (len(times) - 1) / (times[-1] - times[0])

    def prefill_rate(self, tokens: Tensor) -> float:
        start = time.perf_counter()
        self.prefill(tokens)
        return tokens.numel() / (time.perf_counter() - start)


class Eager(Runner):
    def __init__(self, model: nn.Module) -> None:
        self.model, self.forward = model, model.forward
        model.generation_config.eos_token_id = None

    @torch.no_grad()
    def prefill(self, tokens: Tensor) -> None:
        self.forward(input_ids=tokens, use_cache=False, logits_to_keep=1)

    def decode(self, prompt: Tensor, count: int, is_enough: Callable[[], bool], **options: Any) -> None:
        self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            do_sample=False,
            stopping_criteria=[lambda *_, **__: is_enough()],
            **options,
        )


class Compiled(Eager):
    """One graph for each prefill length, and one for a decoding step over a static cache."""

    compiles = True

    def __init__(self, model: nn.Module, backend: str) -> None:
        super().__init__(model)
        eager = model.forward
        self.forward = torch.compile(eager, backend=backend, dynamic=False)
        self.cache = StaticCache(model.config, max_cache_len=PROMPT_TOKENS + DECODE_STEPS)

        # As in transformers' own compiled generation, the prompt runs eagerly. It is not timed.
        @functools.wraps(eager)
        def step(input_ids: Tensor, **inputs: Any) -> Any:
            return (self.forward if input_ids.shape[1] == 1 else eager)(input_ids=input_ids, **inputs)

        model.forward = step

    def decode(self, prompt: Tensor, count: int, is_enough: Callable[[], bool]) -> None:
        self.cache.reset()
        super().decode(prompt, count, is_enough, cache=self.cache)


def frozen(model: nn.Module) -> Compiled:
    """Inductor at its best on a CPU: freezing lets it pack the weights ahead of time."""
    # Dynamo reads this too, so `options=` is not enough. The process has no other model.
    from torch._inductor import config

    config.freezing = True
    return Compiled(model, "inductor")


class Onnx(Runner):
    """The graphs have no KV cache, and give every position's logits: these rows compare with each other only."""

    decodes = False

    def __init__(self, session: nn.Module) -> None:
        self.session = session

    def prefill(self, tokens: Tensor) -> None:
        self.session(tokens)
