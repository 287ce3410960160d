"""What a manifest remembers of calibration data, without its text, and how other data compares with it."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from qpass.corpus.conversations import Conversation
from qpass.corpus.digest import digest
from qpass.evidence import overlap, token_mix
from qpass.evidence.findings import Finding
from qpass.evidence.rows import Row, rows_of
from qpass.evidence.token_mix import ANOTHER_KIND
from qpass.graph.batches import Sample

__all__ = ["ANOTHER_KIND", "MUCH_LONGER", "Profile", "check_no_overlap", "gaps", "token_mix_distance"]

MUCH_LONGER = 2  # Times calibration's longest sequence.
_QUANTILES = {"min": 0, "p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_MOST_MIXES = 16

Texts = dict[str | None, list[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Profile:
    hash: str  # SHA-256 of the calls.
    samples: int  # Rows, however they were batched.
    tokens: int | None  # This and the other figures of text are None, or empty, for data that has none.
    slices: dict[str, int]  # Tokens of each named slice; or rows.
    longest: int | None
    lengths: dict[str, int]  # Quantiles: min, p50, p90, p99, max.
    chat_share: float | None  # Of the rows. None without a tokenizer that has a chat template.
    token_counts: list[token_mix.Mix] = dataclasses.field(repr=False)  # Of the whole, then of the largest slices.
    fingerprints: dict[str, Any] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, samples: list[Sample], tokenizer: Any = None) -> "Profile":
        rows = rows_of(samples)
        texts = _texts_by_slice(rows)
        everything = [text for own in texts.values() for text in own]
        lengths = [len(text) for text in everything]
        sizes: Counter[str] = Counter()
        for row in rows:
            if row.slice is not None:
                sizes[row.slice] += 1 if row.tokens is None else len(row.tokens)
        largest = [texts[name] for name, _ in sizes.most_common(_MOST_MIXES) if name in texts and len(texts) > 1]
        return cls(
            hash=digest([sample.call for sample in samples]),
            samples=len(rows),
            tokens=sum(lengths) or None,
            slices=dict(sizes),
            longest=max(lengths, default=None),
            lengths={name: round(float(np.quantile(lengths, at))) for name, at in _QUANTILES.items() if lengths},
            chat_share=_chat_share(everything, tokenizer),
            token_counts=[token_mix.mix_of(np.concatenate(own)) for own in (everything, *largest) if own],
            fingerprints=overlap.fingerprints(rows),
        )

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Profile":
        return cls(**{field.name: values[field.name] for field in dataclasses.fields(cls)})


def check_no_overlap(profile: Profile, samples: list[Sample], argument: str) -> None:
    rows = rows_of(samples)
    if shared := overlap.shared_rows(profile.fingerprints, rows):
        first = rows[shared[0]]
        where = "" if first.slice is None else f", in the slice {first.slice!r}"
        raise ValueError(
            f"{argument}= overlaps the calibration data in {len(shared):,} of its {len(rows):,} samples; the first is "
            f"sample {shared[0]}{where}. Scores on what a model was calibrated with are too good: use held-out data"
        )


def token_mix_distance(profile: Profile, counts: Mapping[int, int] | Tensor) -> float:
    """From 0 to 1: how unlike calibration, and every slice of it, these tokens are. See `ANOTHER_KIND`.

    `counts` maps token ids to how often they came, or is a vector of counts indexed by id.
    """
    ids, times = token_mix.as_arrays(counts)
    return min((token_mix.distance(mix, ids, times) for mix in profile.token_counts), default=0.0)


def gaps(profile: Profile, samples: list[Sample], tokenizer: Any = None) -> list[Finding]:
    """What these samples have that calibration lacked."""
    texts = _texts_by_slice(rows_of(samples))
    if not texts or profile.tokens is None:
        return []
    return [*_other_text(profile, texts), *_missing_template(profile, texts, tokenizer), *_too_short(profile, texts)]


def _other_text(profile: Profile, texts: Texts) -> Iterator[Finding]:
    for name, own in texts.items():
        distance = token_mix_distance(profile, Counter(np.concatenate(own).tolist()))
        if distance > ANOTHER_KIND:
            message = (
                f"{_subject(name)} is another kind of text than any in calibration: the distance between their tokens "
                f"is {distance:.2f}, where like text stays under {ANOTHER_KIND}. Add such text to calibration="
            )
            yield Finding("calibration text", message, name)


def _missing_template(profile: Profile, texts: Texts, tokenizer: Any) -> Iterator[Finding]:
    for name, own in texts.items():
        if profile.chat_share == 0 and (share := _chat_share(own, tokenizer)):
            message = (
                f"{_subject(name)} has {share:.0%} of its samples in the chat template, and calibration had none of "
                f"its {profile.samples:,}. Calibrate on conversations, or on Corpus(..., chat=True, system=...)"
            )
            yield Finding("chat template", message, name)


def _too_short(profile: Profile, texts: Texts) -> Iterator[Finding]:
    for name, own in texts.items():
        lengths = np.array([len(text) for text in own])
        # A few long samples among many short ones carry little of the score.
        if profile.longest and lengths[lengths > MUCH_LONGER * profile.longest].sum() >= lengths.sum() / 10:
            message = (
                f"{_subject(name)} has sequences of up to {lengths.max():,} tokens, and calibration's longest had "
                f"{profile.longest:,}. Calibrate on Corpus(..., length={lengths.max()})"
            )
            yield Finding("calibration length", message, name)


def _subject(name: str | None) -> str:
    return "the data" if name is None else f"the slice {name!r}"


def _texts_by_slice(rows: list[Row]) -> Texts:
    texts = defaultdict(list)
    for row in rows:
        if row.tokens is not None:
            texts[row.slice].append(row.tokens)
    return dict(texts)


def _chat_share(texts: list[np.ndarray], tokenizer: Any) -> float | None:
    markers = _chat_markers(tokenizer)
    if not markers or not texts:
        return None
    decoded = (tokenizer.decode(text[text >= 0].tolist()) for text in texts)
    return sum(any(marker in text for marker in markers) for text in decoded) / len(texts)


def _chat_markers(tokenizer: Any) -> list[str]:
    """What the template writes before a user's turn and before the assistant's, as the tokenizer decodes it.

    Single special tokens would not do: plain text has start and end tokens too, and some templates have no others.
    """
    said = ["qqa", "qqb", "qqc"]
    turns = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), said, strict=True)]
    try:
        rest = tokenizer.decode(Conversation(turns).tokens(tokenizer))
    except Exception:  # There is no template, or it refuses these turns in a way of its own. Plain text needs none.
        return []
    between = []
    for text in said:
        before, _, rest = rest.partition(text)
        between.append(before)
    # Only the end of what precedes the first turn is its header: a default system prompt may come before.
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(between[0][::-1], between[2][::-1], strict=False))
    user = "".join(character for character, _ in alike)[::-1]
    return [marker.strip() for marker in (user, between[1]) if marker.strip()]
