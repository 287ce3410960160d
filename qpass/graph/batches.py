"""From what a user passes as data to forward calls, with no padding left in them."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qpass.graph.adapter import Adapter, Call

_LONGEST_WINDOW = 2048
_MASK, _DECODER_MASK = "attention_mask", "decoder_attention_mask"


def calls_from(data: Any, argument: str, model: nn.Module, adapter: Adapter, tokenizer: Any = None) -> list[Call]:
    """Padded batches become their rows, so that nothing downstream has to know about masks."""
    if isinstance(data, str):
        raise TypeError(f"{argument}= takes an iterable of batches or texts, not one string")
    batches = [data] if isinstance(data, Tensor | Mapping) else data
    calls = [
        row
        for batch in batches
        for call in _calls_of(batch, argument, model, adapter, tokenizer)
        for row in _unpadded(adapter.prepare(model, call))
        if row.tensors() and row.tensors()[0].numel()
    ]
    if not calls:
        raise ValueError(f"{argument}= holds no samples")
    return calls


def as_call(batch: Any, argument: str, model: nn.Module) -> Call:
    """Arguments go by name where they can, so that a mask is known for one wherever it was passed."""
    if isinstance(batch, Mapping):
        call = Call((), dict(batch))
    elif isinstance(batch, Tensor | tuple | list):
        call = Call((batch,) if isinstance(batch, Tensor) else tuple(batch), {})
    else:
        raise TypeError(f"{argument}= has a {type(batch).__name__}, where a tensor, a tuple or a mapping should be")
    signature = inspect.signature(type(model).forward)
    if isinstance(batch, Mapping) and len(signature.parameters) == 2 and signature.parameters.keys().isdisjoint(batch):
        only = list(signature.parameters.values())[1]
        if only.kind == only.POSITIONAL_OR_KEYWORD:
            return Call((dict(batch),), {})  # The model takes the whole batch as its one argument.
    try:
        signature.bind(model, *call.args, **call.kwargs)
    except TypeError as error:
        raise TypeError(f"A batch of {argument}= does not fit {type(model).__name__}.forward: {error}") from None
    later = list(signature.parameters.values())[2 : len(call.args) + 1]
    if len(later) != len(call.args) - 1 or any(
        parameter.kind != parameter.POSITIONAL_OR_KEYWORD for parameter in later
    ):
        return call
    named = {parameter.name: value for parameter, value in zip(later, call.args[1:], strict=True)}
    return Call(call.args[:1], named)


def _calls_of(batch: Any, argument: str, model: nn.Module, adapter: Adapter, tokenizer: Any) -> Iterator[Call]:
    if isinstance(batch, str) or _is_conversation(batch):
        if tokenizer is None:
            raise ValueError(f"{argument}= holds text, which needs tokenizer=")
        if isinstance(batch, str):
            tokens = tokenizer(batch, verbose=False)["input_ids"] if batch.strip() else []
        else:
            tokens = tokenizer.apply_chat_template(list(batch), tokenize=True, return_dict=True)["input_ids"]
        window = min(adapter.context_length(model) or _LONGEST_WINDOW, _LONGEST_WINDOW)
        for first in range(0, len(tokens), window):
            yield Call((torch.tensor([tokens[first : first + window]]),), {})
    elif isinstance(batch, list | tuple) and batch and all(isinstance(text, str) for text in batch):
        for text in batch:
            yield from _calls_of(text, argument, model, adapter, tokenizer)
    else:
        yield as_call(batch, argument, model)


def _is_conversation(batch: Any) -> bool:
    turns = batch if isinstance(batch, list | tuple) else []
    return bool(turns) and all(isinstance(turn, Mapping) and "role" in turn for turn in turns)


def _unpadded(call: Call) -> Iterator[Call]:
    masks = {name: call.kwargs[name] for name in (_MASK, _DECODER_MASK) if _is_padding(call.kwargs.get(name), call)}
    if all(mask.all() for mask in masks.values()):
        yield call
        return
    count = len(next(iter(masks.values())))

    def row_of(name: str, value: Any, row: int) -> Any:
        if not isinstance(value, Tensor) or value.shape[:1] != (count,):
            return value
        mask = masks.get(_DECODER_MASK if name.startswith("decoder_") else _MASK)
        if mask is None or value.shape[:2] != mask.shape:
            return value[row, None]
        return value[row, mask[row].bool()][None]

    for row in range(count):
        if all(mask[row].any() for mask in masks.values()):
            args = tuple(row_of("", value, row) for value in call.args)
            yield Call(args, {name: row_of(name, value, row) for name, value in call.kwargs.items()})


def _is_padding(mask: Any, call: Call) -> bool:
    """Ones and zeros over the batch and positions of another input; not an additive or a causal mask."""
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        return False
    if mask.dtype == torch.bool or mask.is_floating_point():
        is_causal = len(mask) == mask.shape[1] > 2 and torch.equal(mask, torch.ones_like(mask).tril())
        if is_causal or not mask.any():
            return False
    return any(other is not mask and other.shape[:2] == mask.shape for other in call.tensors())
