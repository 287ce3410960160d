"""A calibration or evaluation set."""

import functools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from qpass.corpus import sources
from qpass.corpus.conversations import Conversation
from qpass.corpus.digest import digest
from qpass.corpus.mixing import Name, mix
from qpass.corpus.pieces import Piece, passages, pieces
from qpass.corpus.records import Batch, Fields, Record

_DEFAULT_WINDOW = 2048


class Corpus:
    """Data for `calibration=` or `data=`. It is read at once, and tokenized when it is used.

    Args:
        source: a path or several; an iterable of texts, conversations, records or batches; or a mapping from the
            names of slices to any of those, or to a `Corpus` that reads them in its own way.
        weights: each slice's share of the tokens.
        tokens: how many to draw in all, at random. By default everything, or as much as `weights` allows.
        length: tokens in a sequence. Shorter texts of one slice are packed together to reach it.
        system: the system prompt of every conversation that has none.
        chat: make each plain text a user's turn.
        text: the column with the text or the conversation, if it has no usual name.
        label: the column with a classifier's labels, if it is not called `label`.
        slice_by: a column that names each record's slice.
        columns: the names of a table's columns, if it has no header.
        seed: of the draw.
    """

    def __init__(
        self,
        source: Any,
        *,
        weights: Mapping[str, float] | None = None,
        tokens: int | None = None,
        length: int | None = None,
        system: str | None = None,
        chat: bool = False,
        text: str | None = None,
        label: str | None = None,
        slice_by: str | None = None,
        columns: Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        _check_sizes(tokens, length)
        self.tokens, self.length, self.system, self.chat, self.seed = tokens, length, system, chat, seed
        self._fields, self._columns = Fields(text, label, slice_by), columns
        self._files: list[str] = []
        self._slices: dict[Name, list[Record]] = {}
        is_sliced = isinstance(source, Mapping) and "input_ids" not in source
        for name, part in source.items() if is_sliced else [(None, source)]:
            self._add(None if name is None else str(name), part)
        if system and not any(isinstance(record.content, Conversation) for record in self._records()):
            raise ValueError("system= is for conversations, and there are none. chat=True makes texts a user's turn")
        self.weights = None if weights is None else _checked_weights(weights, list(self._slices))

    @functools.cached_property
    def hash(self) -> str:
        """SHA-256 of the records, with their slices and labels: not of their files' format, nor of what is drawn."""
        slices = {
            name: [
                (each.content.strip() if isinstance(each.content, str) else each.content, each.label) for each in own
            ]
            for name, own in self._slices.items()
        }
        return digest(slices)

    def describe(self) -> dict[str, Any]:
        """Settings and counts as JSON values, with none of the records."""
        settings = {name: getattr(self, name) for name in ("weights", "tokens", "length", "system", "chat", "seed")}
        records = list(self._records())
        return {
            "hash": self.hash,
            "files": list(self._files),
            **settings,
            **vars(self._fields),
            "columns": self._columns and list(self._columns),
            "records": len(records),
            "conversations": sum(isinstance(record.content, Conversation) for record in records),
            "labelled": sum(record.label is not None for record in records),
            "slices": {name: len(own) for name, own in self._slices.items() if name is not None},
        }

    def __repr__(self) -> str:
        slices = [name for name in self._slices if name is not None]
        return f"Corpus({sum(map(len, self._slices.values()))} records{f', slices {slices}' if slices else ''})"

    def needs_tokenizer(self) -> bool:
        return not all(isinstance(record.content, Batch) for record in self._records())

    def draw(self, tokenizer: Any, context: int | None = None) -> list[tuple[Name, Piece]]:
        """The samples with their slices, for a model that takes at most `context` tokens."""
        if self.length and context and self.length > context:
            raise ValueError(f"length={self.length} is more than the model's context of {context} tokens")
        window = self.length or min(context or _DEFAULT_WINDOW, _DEFAULT_WINDOW)
        if self.weights is None and self.tokens is None:
            packs = self.length is not None
            return [
                (name, each) for name, own in self._slices.items() for each in pieces(own, tokenizer, window, packs)
            ]
        streams = {name: self._shuffled(name, tokenizer, window) for name in sorted(self._slices, key=self._supply)}
        return mix(streams, self.weights, self.tokens)

    def _shuffled(self, name: Name, tokenizer: Any, window: int) -> Iterator[Piece]:
        parts = list(passages(self._slices[name], window))
        random.Random(self.seed).shuffle(parts)
        return pieces(parts, tokenizer, window, packs=self.length is not None)

    def _supply(self, name: Name) -> tuple[float, str]:
        """A guess, without tokenizing, of how far the slice will go."""
        contents = [record.content for record in self._slices[name]]
        size = sum(Piece(each).size() if isinstance(each, Batch) else len(str(each)) / 4 for each in contents)
        return size / ((self.weights or {}).get(name) or 1), str(name)

    def _records(self) -> Iterator[Record]:
        return (record for own in self._slices.values() for record in own)

    def _add(self, name: Name, source: Any) -> None:
        if isinstance(source, Corpus):
            if source.weights or source.tokens or source.length:
                raise ValueError("weights=, tokens= and length= go on the outer Corpus, not on one inside it")
            records = [record._replace(slice=inner) for inner, own in source._slices.items() for record in own]
            files = source._files
        else:
            source = list(source) if isinstance(source, Iterator) else source  # Such as a glob, which is read twice.
            records = sources.read(source, self._fields, self._columns)
            files = [path.name for path in sources.paths_in(source)]
        if not records and (name is not None or files):
            raise ValueError(f"{', '.join(files) or f'The slice {name!r}'} holds no samples")
        self._files += files
        for record in records:
            self._slices.setdefault(slice_name(name, record.slice), []).append(self._as_chat(record))

    def _as_chat(self, record: Record) -> Record:
        content = record.content
        if self.chat and isinstance(content, str):
            content = Conversation([{"role": "user", "content": content}], awaits_reply=True)
        return (
            record._replace(content=content.with_system(self.system)) if isinstance(content, Conversation) else record
        )


def slice_name(outer: Name, inner: Name) -> Name:
    return "/".join(name for name in (outer, inner) if name is not None) or None


def _check_sizes(tokens: int | None, length: int | None) -> None:
    for name, size in (("tokens", tokens), ("length", length)):
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"{name}= takes a positive whole number, not {size!r}")
    if tokens and length and tokens < length:
        raise ValueError(f"tokens={tokens} is too few for one sequence of length={length}")


def _checked_weights(weights: Mapping[str, float], slices: list[Name]) -> dict[Name, float]:
    named = {str(name): weight for name, weight in weights.items()} if isinstance(weights, Mapping) else {}
    if named.keys() != set(slices):
        have = "has no named slices" if slices == [None] else f"has the slices {slices}"
        raise ValueError(f"weights= maps every slice's name to its share. It is {weights}, and the data {have}")
    if not all(isinstance(each, int | float) and 0 <= each < math.inf for each in named.values()) or not any(
        named.values()
    ):
        raise ValueError(f"weights= takes numbers that are not negative and not all zero, not {weights}")
    return {name: float(weight) for name, weight in named.items()}
