"""Fingerprints of data, and which rows of other data share content with it.

Boilerplate is told from shared content in two ways. It repeats within one set. And two rows that share it go on
differently, where two cuts of one text agree until either of them ends.
"""

import base64
import hashlib
import itertools
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from qpass.evidence.rows import Row

_SHINGLE = 16  # Tokens under one hash.
_MOST_SHINGLES, _MOST_ROWS = 3072, 4096
_TRIVIAL_ROW = 12  # Identical rows with fewer tokens of their own can be chance.
_TRIVIAL_BITS = 64
_SHORTEST_PASSAGE = 32
_EDGE = 3  # Tokens at a cut that may differ: a start token, half a word.
_HASHES = 2**32


class Shingles(NamedTuple):
    """One entry for each position of each distinct row."""

    hash: np.ndarray
    row: np.ndarray
    before: np.ndarray  # Tokens of the row before the shingle,
    after: np.ndarray  # and after it.
    is_common: np.ndarray

    def where(self, chosen: np.ndarray) -> "Shingles":
        return Shingles(*(each[chosen] for each in self))


class Passage(NamedTuple):
    row: int
    hashes: list[int]
    reaches_ends: bool


def fingerprints(rows: list[Row]) -> dict[str, Any]:
    """Plain JSON values of bounded size. Past the bound, the lowest hashes are kept, which is a random sample."""
    keys = [_key(row) for row in rows]
    shingles = _shingles(rows, keys)
    repeated, own = _repeated(rows, keys), _own_tokens(_distinct_texts(rows, keys))
    telling: set[int] = set()
    short: set[int] = set()
    for key, index in _first_rows(keys).items():
        if key not in repeated:
            is_telling = _is_rare(rows[index].values) if rows[index].values else own[index] >= _TRIVIAL_ROW
            (telling if is_telling else short).add(key)
    hashes, first = np.unique(shingles.hash, return_index=True)
    kept = shingles.where(first[:_MOST_SHINGLES])
    return {
        "rows": _packed(sorted(telling)[:_MOST_ROWS], "<u8"),
        "short_rows": _packed(sorted(short)[:_MOST_ROWS], "<u8"),
        "below": int(hashes[_MOST_SHINGLES]) if len(hashes) > _MOST_SHINGLES else _HASHES,
        "shingles": _packed(kept.hash, "<u4"),
        "before": _packed(np.where(kept.is_common, -1, kept.before), "<i4"),
        "after": _packed(np.where(kept.is_common, -1, kept.after), "<i4"),
    }


def shared_rows(known: dict[str, Any], rows: list[Row]) -> list[int]:
    """The indices of the rows that share content with the fingerprinted data."""
    keys = [_key(row) for row in rows]
    present = {key for key in keys if key is not None}
    telling, short = (set(_unpacked(known[name], "<u8").tolist()) for name in ("rows", "short_rows"))
    shared, slight = present & telling, present & short
    if shared or len(slight) >= max(2, min(len(present), len(telling | short)) / 2):
        shared |= slight
    found = shared | ({keys[index] for index in _rows_with_passages(known, _shingles(rows, keys))} - slight)
    return [index for index, key in enumerate(keys) if key in found]


def _rows_with_passages(known: dict[str, Any], shingles: Shingles) -> set[int]:
    ours = shingles.where((shingles.hash < known["below"]) & ~shingles.is_common)
    passages = list(_passages(known, ours))
    # Texts that were packed in another order, or lightly edited, agree in many stretches that reach no end.
    matched = len({each for passage in passages for each in passage.hashes})
    fewer = min(len(np.unique(ours.hash)), int((_unpacked(known["before"], "<i4") >= 0).sum()))
    is_mostly_shared = len(passages) >= 4 and matched >= fewer / 2
    return {passage.row for passage in passages if passage.reaches_ends or is_mostly_shared}


def _passages(known: dict[str, Any], ours: Shingles) -> Iterator[Passage]:
    hashes = _unpacked(known["shingles"], "<u4")
    if not len(hashes):
        return
    before, after = (_unpacked(known[name], "<i4") for name in ("before", "after"))
    place = np.searchsorted(hashes, ours.hash).clip(max=len(hashes) - 1)
    is_known = hashes[place] == ours.hash
    # Matches that put the start and end of their own row at the same places in ours are one passage.
    alignments = defaultdict(list)
    for index in np.flatnonzero(is_known & (before[place] >= 0)):
        position, theirs = int(ours.before[index]), place[index]
        alignments[int(ours.row[index]), position - int(before[theirs]), position + int(after[theirs])].append(index)
    for (row, first, last), matches in alignments.items():
        if len(matches) < 2:
            continue
        span = slice(*np.searchsorted(ours.row, [row, row + 1]))
        positions = ours.before[span]
        first, last = max(first, 0), min(last, positions[0] + ours.after[span][0])
        agrees = is_known[span][(positions >= first + _EDGE) & (positions <= last - _EDGE)].all()
        matched = ours.before[matches[-1]] - ours.before[matches[0]] + _SHINGLE
        if matched >= _SHORTEST_PASSAGE:
            yield Passage(row, ours.hash[matches].tolist(), bool(agrees))


def _key(row: Row) -> int | None:
    """None for a row that says nothing, such as a blank image."""
    if row.values:
        parts = [each.to_dense().flatten() for each in row.values]
        arrays = [(torch.view_as_real(each) if each.is_complex() else each.float()).numpy() for each in parts]
    else:
        assert row.tokens is not None
        arrays = [_trimmed(row.tokens)]
    if all((each == each[:1]).all() for each in arrays):
        return None
    return int.from_bytes(hashlib.sha256(b"".join(each.tobytes() for each in arrays)).digest()[:8])


def _is_rare(values: list[torch.Tensor]) -> bool:
    """A few flags or counts are often the same by chance."""
    if sum(each.numel() for each in values) >= _TRIVIAL_BITS or any(each.is_complex() for each in values):
        return True
    numbers = torch.cat([each.to_dense().flatten().float() for each in values])
    return bool(numbers.frac().any()) or len(numbers) * math.log2(len(numbers.unique())) >= _TRIVIAL_BITS


def _trimmed(tokens: np.ndarray) -> np.ndarray:
    """Without a run of one token at either end, which is padding that came with no mask."""
    changes = np.flatnonzero(tokens[1:] != tokens[:-1]) + 1
    if not len(changes):
        return tokens
    return tokens[changes[0] if changes[0] > 1 else 0 : changes[-1] if changes[-1] < len(tokens) - 1 else None]


def _first_rows(keys: list[int | None]) -> dict[int, int]:
    return {key: index for index, key in reversed(list(enumerate(keys))) if key is not None}


def _repeated(rows: list[Row], keys: list[int | None]) -> set[int]:
    """Full windows of text that come more often than other rows, as those of a long system prompt do."""
    texts = [
        (key, len(row.tokens))
        for row, key in zip(rows, keys, strict=True)
        if key is not None and row.tokens is not None and not row.values
    ]
    counts = Counter(texts)
    fewest, longest = min(counts.values(), default=0), max((length for _, length in texts), default=0)
    return {key for (key, length), count in counts.items() if count > fewest and length == longest}


def _distinct_texts(rows: list[Row], keys: list[int | None]) -> dict[int, np.ndarray]:
    return {
        index: _trimmed(tokens)
        for index in sorted(_first_rows(keys).values())
        if (tokens := rows[index].tokens) is not None and not rows[index].values
    }


def _shingles(rows: list[Row], keys: list[int | None]) -> Shingles:
    texts = _distinct_texts(rows, keys)
    lengths = np.array([len(each) for each in texts.values()], dtype=np.int64)
    stream = np.concatenate([*texts.values(), np.zeros(_SHINGLE, np.int64)]).astype(np.uint64)
    count = len(stream) - _SHINGLE
    state = np.zeros(count, np.uint64)
    for offset in range(_SHINGLE):
        state = (state + stream[offset : offset + count] + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(29)
    row = np.repeat(np.array(list(texts), dtype=np.int64), lengths)
    before = np.arange(count) - np.repeat(lengths.cumsum() - lengths, lengths)
    after = np.repeat(lengths, lengths) - before - _SHINGLE
    state, row, before, after = (each[after >= 0] for each in (state, row, before, after))
    repeated = _repeated(rows, keys)
    # Twice at different offsets is no sign of boilerplate: windows that slide by half their length give that.
    is_common = (_counts(state) > 2) | (_counts(state + before.astype(np.uint64)) > 1)
    is_common |= np.array([key in repeated for key in keys], dtype=bool)[row]
    return Shingles((state >> np.uint64(32)).astype(np.int64), row, before, after, is_common)


def _counts(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse]


def _own_tokens(texts: dict[int, np.ndarray]) -> dict[int, int]:
    """How many tokens of each text lie between an opening and an ending that others have too, such as a template's."""
    openings = _shared_openings(texts)
    endings = _shared_openings({index: text[::-1] for index, text in texts.items()})
    return {index: len(text) - openings[index] - endings[index] for index, text in texts.items()}


def _shared_openings(texts: dict[int, np.ndarray]) -> dict[int, int]:
    longest = dict.fromkeys(texts, 0)
    for pair in itertools.pairwise(sorted(texts, key=lambda index: texts[index].tobytes())):
        length = min(len(texts[index]) for index in pair)
        same = int(np.logical_and.accumulate(texts[pair[0]][:length] == texts[pair[1]][:length]).sum())
        longest |= {index: max(longest[index], same) for index in pair}
    return longest


def _packed(values: Any, dtype: str) -> str:
    return base64.b64encode(zlib.compress(np.asarray(values, dtype=dtype).tobytes())).decode()


def _unpacked(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype=dtype)
