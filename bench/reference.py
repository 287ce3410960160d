"""A job's inputs, and what the float32 model makes of them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from bench.jobs import DECODE_STEPS, Job
from bench.runners import Eager


class Reference(NamedTuple):
    inputs: Tensor
    # [sample or step, batch, class]; none for a made-up context.
    logits: Tensor | None
    # Of the linear layers, in one pass.
    multiply_adds: int = 0


@torch.no_grad()
def record(model: nn.Module, job: Job, inputs: Tensor) -> Reference:
    if job.has_made_up_context:
        return Reference(inputs, None)
    if job.decodes:
        # One pass with no cache, so that it shares no mistake with the rows' decoding.
        logits = model(inputs[:, :-1], use_cache=False, logits_to_keep=DECODE_STEPS).logits
        return Reference(inputs, logits.transpose(0, 1))
    counts = []
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: counts.append(output.numel() * layer.in_features))
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
    ]
    runner = Eager(model)
    logits = torch.stack([runner.run_pass(job, batch) for batch in inputs])
    for hook in hooks:
        hook.remove()
    return Reference(inputs, logits, sum(counts) // len(inputs))


def divergences(expected: Tensor, logits: Tensor) -> list[float]:
    """KL(float32 || row) in nats, for each sequence of a batch."""
    wanted, got = expected.double().log_softmax(-1), logits.double().log_softmax(-1)
    return (wanted.exp() * (wanted - got)).sum(-1).clamp(min=0).tolist()
