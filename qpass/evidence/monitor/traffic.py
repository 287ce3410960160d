"""The tokens of a call, and the context that each of its sequences has."""

import inspect
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from qpass.corpus.pieces import are_tokens
from qpass.graph.adapter import Call

_TOKENS_KEPT = 512  # Of one call.


class Text(NamedTuple):
    """Without padding."""

    tokens: np.ndarray  # Evenly spaced, if there were many.
    lengths: np.ndarray  # Of each sequence, with its cache.
    added: np.ndarray  # How much of each length is new in this call.


class Reader:
    def __init__(self, model: nn.Module) -> None:
        self._names = list(inspect.signature(type(model).forward).parameters)[1:]
        self._fillers = _fillers(model)

    def inputs(self, call: Call) -> dict[str, Any]:
        return dict(zip(self._names, call.args, strict=False)) | call.kwargs if call.args else call.kwargs

    def read(self, inputs: dict[str, Any]) -> tuple[Text, np.ndarray] | None:
        """The text, and which of the call's positions are not padding. To be asked before the cache grows."""
        tokens, mask = self._tokens(inputs), _padding_mask(inputs)
        if tokens is not None:
            shape = tokens.shape
        elif inputs.get("inputs_embeds") is not None:
            shape = inputs["inputs_embeds"].shape[:2]
        elif mask is not None and inputs.get("decoder_input_ids") is not None:  # Its encoder has run already.
            return Text(np.empty(0, np.int64), mask.sum(1), np.ones(len(mask), np.int64)), np.empty(0, bool)
        else:
            return None
        rows, width = shape
        if mask is not None and len(mask) == rows and mask.shape[1] >= width:
            lengths, is_real = mask.sum(1), mask[:, mask.shape[1] - width :]
        else:
            lengths = _lengths_without_mask(inputs, rows, width)
            is_real = np.arange(width, 0, -1) <= lengths[:, None]
        if tokens is not None and width == 1:
            # A sequence that has ended is fed padding, unmasked, until the rest of its batch ends.
            has_ended = [token in self._fillers for token in tokens[:, 0].tolist()] & (lengths > 1)
            is_real = is_real & ~has_ended[:, None]
        added, real = is_real.sum(1), np.empty(0, np.int64) if tokens is None else tokens[is_real]
        kept = real if len(real) <= _TOKENS_KEPT else real[np.linspace(0, len(real) - 1, _TOKENS_KEPT).astype(int)]
        return Text(kept, lengths[added > 0], added[added > 0]), is_real.ravel()

    def _tokens(self, inputs: dict[str, Any]) -> np.ndarray | None:
        first = inputs.get("input_ids", inputs.get(self._names[0]) if self._names else None)
        return np.atleast_2d(first.cpu().numpy()) if isinstance(first, Tensor) and are_tokens(first) else None


def is_decoding(inputs: dict[str, Any]) -> bool:
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    return isinstance(tokens, Tensor) and tokens.shape[-1:] == (1,)


def _padding_mask(inputs: dict[str, Any]) -> np.ndarray | None:
    mask = inputs.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    values = (mask.detach().float() if mask.is_floating_point() else mask).cpu().numpy()
    return None if mask.is_floating_point() and (values < 0).any() else values != 0  # That one is added to scores.


def _lengths_without_mask(inputs: dict[str, Any], rows: int, width: int) -> np.ndarray:
    """For a static cache `generate` builds the attention's own mask, and numbers the positions after the padding."""
    positions = inputs.get("position_ids")
    if isinstance(positions, Tensor) and positions.shape == (rows, width) and inputs.get("attention_mask") is not None:
        return positions.cpu().numpy().max(1) + 1
    cached = (int(value.get_seq_length()) for value in inputs.values() if hasattr(value, "get_seq_length"))
    return np.full(rows, next(cached, 0) + width)


def _fillers(model: nn.Module) -> set[int]:
    """`generate` pads with the end token where there is no other."""
    settings = getattr(model, "generation_config", None)
    named = (getattr(settings, name, None) for name in ("pad_token_id", "eos_token_id"))
    return {int(token) for tokens in named if tokens is not None for token in np.ravel(tokens)}
