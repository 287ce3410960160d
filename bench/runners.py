"""How PyTorch does a job."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, StaticCache

from bench.jobs import DECODE_STEPS, PROMPT_TOKENS, Job

Stopper = Callable[[], bool]
# From a step's logits to the next token of each sequence.
Chooser = Callable[[Tensor], Tensor]


class Runner:
    # What one step of decoding reads.
    weight_bytes = 0

    def prepare(self, job: Job, inputs: Tensor) -> None:
        """Whatever is done once for a job, such as compiling. `inputs` is one batch."""

    def run_pass(self, job: Job, batch: Tensor) -> Tensor:
        """A prefill's last logits, or a classifier's: [batch, class]."""
        raise NotImplementedError

    def decode(self, job: Job, prompt: Tensor, count: int, is_enough: Stopper, choose: Chooser | None = None) -> None:
        """Generates up to `count` tokens, greedily by default, and calls `is_enough` after each.

        The first comes from a pass over the prompt or its end. The rest come from steps of one token.
        """
        raise NotImplementedError


class Eager(Runner):
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.forward = self.eager_forward = model.forward
        self.weight_bytes = _weight_bytes(model)
        self._prompt_caches: dict[tuple[int, ...], DynamicCache] = {}

    @torch.no_grad()
    def run_pass(self, job: Job, batch: Tensor) -> Tensor:
        if job.kind == "forward":
            return self.forward(batch).logits
        return self.forward(input_ids=batch, use_cache=False, logits_to_keep=1).logits[:, -1]

    @torch.no_grad()
    def decode(self, job: Job, prompt: Tensor, count: int, is_enough: Stopper, choose: Chooser | None = None) -> None:
        def force(_: Tensor, logits: Tensor) -> Tensor:
            return torch.zeros_like(logits).scatter_(1, choose(logits)[:, None], 1)

        self.model.generation_config.eos_token_id = None
        self.model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=count,
            do_sample=False,
            stopping_criteria=[lambda *_, **__: is_enough()],
            logits_processor=[force] if choose else [],
            **self._cache_option(job, prompt),
        )

    def _empty_cache(self, job: Job) -> Cache:
        return DynamicCache(config=self.model.config)

    def _cache_option(self, job: Job, prompt: Tensor) -> dict[str, Cache]:
        """A cache with all but the last two tokens. The model reads a prompt once, as that takes some rows long."""
        start = tuple(prompt[0, : PROMPT_TOKENS - 2].tolist())
        if start not in self._prompt_caches:
            output = self.eager_forward(input_ids=torch.tensor([start]), use_cache=True, logits_to_keep=1)
            self._prompt_caches[start] = output.cache
        cache, places = self._empty_cache(job), torch.arange(job.length - 2) % len(start)
        for index, layer in enumerate(self._prompt_caches[start].layers):
            keys, values = (held[:, :, places].repeat(job.batch, 1, 1, 1) for held in (layer.keys, layer.values))
            cache.update(keys, values, index)
        return {"cache": cache}


class Compiled(Eager):
    """One graph for each job. Decoding has a static cache."""

    def __init__(self, model: nn.Module, backend: str | Callable[..., Any]) -> None:
        super().__init__(model)
        self.forward = torch.compile(self.eager_forward, backend=backend, dynamic=False)
        self._caches: dict[Job, StaticCache] = {}

        # As in transformers' own compiled generation, the prompt runs eagerly. It is not timed.
        @functools.wraps(self.eager_forward)
        def step(input_ids: Tensor, **inputs: Any) -> Any:
            return (self.forward if input_ids.shape[1] == 1 else self.eager_forward)(input_ids=input_ids, **inputs)

        model.forward = step

    def prepare(self, job: Job, inputs: Tensor) -> None:
        if job.decodes:
            self.decode(job, inputs, 3, lambda: False)
        else:
            self.run_pass(job, inputs)

    def _empty_cache(self, job: Job) -> Cache:
        if job not in self._caches:
            self._caches[job] = StaticCache(self.model.config, max_cache_len=job.length + DECODE_STEPS)
        self._caches[job].reset()
        return self._caches[job]


class _NotRun(Exception):
    pass


class Frozen(Compiled):
    """Inductor at its best on a CPU: freezing lets it pack the weights ahead of time."""

    def __init__(self, model: nn.Module) -> None:
        from torch._inductor import config

        # Dynamo reads this too, so `options=` is not enough. The process has no other model.
        config.freezing = True
        self._only_compiles = False
        super().__init__(model, self._stoppable_inductor)

    def prepare(self, job: Job, inputs: Tensor) -> None:
        """Compiles a prefill without running it, which could take minutes."""
        self._only_compiles = job.kind == "prefill"
        try:
            with contextlib.suppress(_NotRun):
                super().prepare(job, inputs)
        finally:
            self._only_compiles = False

    def _stoppable_inductor(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)

        def run(*arguments: Any) -> Any:
            if self._only_compiles:
                raise _NotRun
            return compiled(*arguments)

        return run


class AsInReadme(Eager):
    """All of `forward` is compiled with default settings, and `generate()` makes its own growing cache."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.forward = model.forward = torch.compile(model.forward, backend="qpass")

    def prepare(self, job: Job, inputs: Tensor) -> None:
        if job.decodes:
            # Any length of the cache may ask for another graph.
            self.decode(job, inputs, DECODE_STEPS + 1, lambda: False)
        else:
            self.run_pass(job, inputs)

    def _cache_option(self, job: Job, prompt: Tensor) -> dict[str, Cache]:
        return super()._cache_option(job, prompt) if job.has_made_up_context else {}


def _weight_bytes(model: nn.Module) -> int:
    """Of the linear layers, with their scales. An embedding that is only looked up does not count."""
    layers = (module for module in model.modules() if isinstance(module, nn.Linear))
    return sum({held.data_ptr(): held.nbytes for layer in layers for held in _plain_tensors(layer.weight)}.values())


def _plain_tensors(weight: Any) -> Iterator[Tensor]:
    if not isinstance(weight, Tensor):
        yield from weight.store.buffers()
    elif hasattr(weight, "__tensor_flatten__"):
        yield from (getattr(weight, name) for name in weight.__tensor_flatten__()[0])
    else:
        yield weight
