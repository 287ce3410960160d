"""Records as sequences of tokens, made only as they are asked for."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from qpass.corpus.conversations import Conversation
from qpass.corpus.records import Batch, Record

# Enough for about two windows of most tokenizers.
_CHARACTERS_PER_WINDOW_TOKEN = 8


class Piece(NamedTuple):
    content: list[int] | Batch
    label: int | str | None = None

    def size(self) -> int:
        """Tokens; or rows, of a batch that has none."""
        if not isinstance(self.content, Batch):
            return len(self.content)
        batch = self.content.value
        if hasattr(batch, "keys") and "input_ids" in batch:
            mask = batch.get("attention_mask")
            return torch.as_tensor(batch["input_ids"]).numel() if mask is None else int(torch.as_tensor(mask).sum())
        leaves = pytree.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
        first = next((leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), torch.empty(0))
        return first.numel() if are_tokens(first) else len(first)


def are_tokens(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64) and tensor.ndim in (1, 2)


def passages(records: Iterable[Record], window: int) -> Iterator[Record]:
    """Long texts in parts that end with a line or a word, so that a few can be drawn and the rest never tokenized."""
    longest = _CHARACTERS_PER_WINDOW_TOKEN * window
    for record in records:
        text, start = record.content, 0
        if not isinstance(text, str) or record.label is not None:
            yield record
            continue
        while start < len(text):
            end = start + longest
            if end < len(text):
                breaks = (text.rfind(mark, start + longest // 2, end) + after for mark, after in (("\n", 1), (" ", 0)))
                end = next((place for place in breaks if place > start), end)
            yield record._replace(content=text[start:end])
            start = end


def pieces(records: Iterable[Record], tokenizer: Any, window: int, packs: bool) -> Iterator[Piece]:
    """Each text in windows. With `packs`, the next text fills the last window of the one before."""
    waiting: list[int] = []
    for content, label, _ in records:
        if isinstance(content, Batch):
            yield Piece(content)
        elif label is not None:
            yield Piece(_tokens(content, tokenizer, window), label)
        else:
            tokens = _tokens(content, tokenizer)
            waiting += _separator(waiting, tokens, content, tokenizer) + tokens
            ready = len(waiting) - len(waiting) % window if packs else len(waiting)
            yield from (Piece(waiting[first : first + window]) for first in range(0, ready, window))
            del waiting[:ready]
    if waiting:
        yield Piece(waiting)


def _tokens(content: str | Conversation, tokenizer: Any, longest: int | None = None) -> list[int]:
    if isinstance(content, Conversation):
        return content.tokens(tokenizer)[:longest]
    tokens = list(tokenizer(content, verbose=False)["input_ids"])
    if longest is None or len(tokens) <= longest:
        return tokens
    return list(tokenizer(content, truncation=True, max_length=longest)["input_ids"])  # It keeps a closing token.


def _separator(before: list[int], after: list[int], content: str | Conversation, tokenizer: Any) -> list[int]:
    """A blank line between packed texts, unless a special token or a template already parts them."""
    special = getattr(tokenizer, "all_special_ids", ()) if before and after else None
    if special is None or isinstance(content, Conversation) or before[-1] in special or after[0] in special:
        return []
    return list(tokenizer("\n\n", add_special_tokens=False)["input_ids"])
