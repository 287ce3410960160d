"""A language model's logits, a few rows at a time: all of a long text's would outweigh the model.

The body runs once, and what it hands to the head is set aside. Each part of that is then slipped into a call on a
single token, so whatever the model does after its head, such as capping the logits, is done by the model.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from qpass.graph.adapter import Call, logits_in

_LOGITS_AT_ONCE = 2**25


def can_stream(model: Any, call: Call) -> bool:
    """And is worth it. A compiled model would compile again for each hook."""
    tokens, head = call.kwargs.get("input_ids"), model.get_output_embeddings()
    if tokens is None or head is None or model._compiled_call_impl:
        return False
    return tokens.numel() * model.config.get_text_config().vocab_size > _LOGITS_AT_ONCE


def streamed_logits(model: Any, call: Call, rows: int) -> tuple[torch.Size, Iterator[Tensor]] | None:
    """None if the model does not call its head once, on every position."""
    head, tokens = model.get_output_embeddings(), call.kwargs["input_ids"]
    seen: list[Tensor] = []

    def set_aside(_: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        seen.append(args[0])
        return (args[0][..., :1, :],)

    with head.register_forward_pre_hook(set_aside):
        classes = logits_in(call.run(model)).shape[-1]
    if [hidden.shape[:-1] for hidden in seen] != [tokens.shape]:
        return None
    one_token = Call((), {"input_ids": tokens[:1, :1]})

    def parts() -> Iterator[Tensor]:
        for many in seen[0].flatten(0, 1).split(rows * max(1, _LOGITS_AT_ONCE // (rows * classes))):
            with head.register_forward_pre_hook(lambda *_, hidden=many: (hidden[None],)):
                logits = logits_in(one_token.run(model))
            yield from logits[0].split(rows)

    return torch.Size((*tokens.shape, classes)), parts()
