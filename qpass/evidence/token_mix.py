"""How much of a bag of tokens a calibration set leaves uncovered."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

ANOTHER_KIND = 0.2  # A distance above this is another kind of text.
_KEPT = 1024
_SLACK = 4

Mix = dict[str, list[int]]


def token_mix(tokens: np.ndarray) -> Mix:
    ids, counts = np.unique(tokens, return_counts=True)
    kept = np.sort(np.argsort(-counts, kind="stable")[:_KEPT])
    return {"ids": ids[kept].tolist(), "counts": counts[kept].tolist(), "total": [len(tokens)]}


def as_arrays(counts: Mapping[int, int] | Tensor) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(counts, Tensor):
        dense = counts.detach().cpu().double().numpy()
        return np.flatnonzero(dense), dense[dense != 0]
    return np.array(list(counts), dtype=np.int64), np.array(list(counts.values()), dtype=float)


def distance(mix: Mix, ids: np.ndarray, counts: np.ndarray) -> float:
    known = dict(zip(mix["ids"], mix["counts"], strict=True))
    seen = np.array([known.get(each, 0) for each in ids.tolist()]) + 1
    excess = counts - np.sqrt(counts) - _SLACK * seen / mix["total"][0] * counts.sum()
    return float(excess.clip(min=0).sum() / max(counts.sum(), 1))
