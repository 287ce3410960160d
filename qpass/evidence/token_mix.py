"""How much of a bag of tokens a calibration set leaves uncovered.

The measure is one-sided, since calibration that holds more than the bag is no fault: the share of the bag that lies
beyond `_SLACK` times each token's rate in calibration, set against the share that like text leaves there.
"""

from collections.abc import Mapping
from typing import TypedDict

import numpy as np
from torch import Tensor

ANOTHER_KIND = 0.5  # A distance above this is another kind of text.

_KEPT = 1024
_SLACK = 4  # So a kind of text that is over a quarter of calibration is covered, though no slice names it.
# What like text leaves uncovered, fitted on prose and code. Its topics lie in the tail after the commonest tokens,
# which is half of all words but hardly any characters; and a small bag holds few topics, which do not average out.
_COMMONEST = 64
_ALWAYS, _OF_TAIL, _OF_SMALL_BAG = 0.02, 0.3, 1.5


class Mix(TypedDict):
    ids: list[int]  # The commonest first.
    counts: list[int]
    total: int


def mix_of(tokens: np.ndarray) -> Mix:
    ids, counts = np.unique(tokens, return_counts=True)
    kept = np.argsort(-counts, kind="stable")[:_KEPT]
    return Mix(ids=ids[kept].tolist(), counts=counts[kept].tolist(), total=len(tokens))


def as_arrays(counts: Mapping[int, int] | Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The ids that came, and how often."""
    if isinstance(counts, Tensor):
        if counts.ndim != 1:
            raise ValueError(f"Counts are a vector indexed by token id, not a tensor of shape {tuple(counts.shape)}")
        dense = counts.detach().cpu().double().numpy()
        return np.flatnonzero(dense), dense[dense != 0]
    return np.array(list(counts), dtype=np.int64), np.array(list(counts.values()), dtype=float)


def distance(mix: Mix, ids: np.ndarray, counts: np.ndarray) -> float:
    size = max(counts.sum(), 1)
    known = dict(zip(mix["ids"], mix["counts"], strict=True))
    # Each side gets the benefit of its noise: one more sighting there, a standard deviation fewer here.
    rates = (np.array([known.get(each, 0) for each in ids.tolist()]) + 1) / mix["total"]
    uncovered = ((counts - np.sqrt(counts)) / size - _SLACK * rates).clip(min=0).sum()
    tail = 1 - sum(mix["counts"][:_COMMONEST]) / mix["total"]
    usual = _ALWAYS + _OF_TAIL * tail + _OF_SMALL_BAG / np.sqrt(size)
    return float(uncovered / (uncovered + usual))
