"""What is kept of a model's predictions: a few sums for each short stretch of each sequence."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qpass.evidence.scores import Scores, Sums, scores_of, summed_by
from qpass.numerics import divergence

UNSCORED = -100
_STRETCH = 32
# With fewer sequences than this, their stretches are resampled as if they were independent.
_FEWEST_SEQUENCES = 8
_CONFIDENCE_BINS = 15


class Outputs(NamedTuple):
    raw: Tensor
    logs: Tensor  # As `divergence.normalized` gives them.

    def to(self, device: torch.device) -> "Outputs":
        return Outputs(self.raw.to(device), self.logs.to(device))


class Answers(NamedTuple):
    """For each row of logits."""

    targets: Tensor | None  # The next token, or the class; `UNSCORED` where there is none.
    sequence: Tensor  # Numbered through all the data.
    position: Tensor
    is_text: bool

    def __call__(self, rows: slice) -> "Answers":
        return Answers._make(part[rows] if isinstance(part, Tensor) else part for part in self)


class Tally:
    def __init__(self) -> None:
        self._parts: list[Sums] = []
        self._places: list[Tensor] = []  # Each unit's sequence and stretch.
        self._slices: list[str | None] = []

    def add(self, ours: Outputs, theirs: Outputs | None, answers: Answers, slice_name: str | None) -> None:
        rows = {name: column.cpu().double() for name, column in _for_each_row(ours, theirs, answers).items()}
        is_scored = rows["positions"] > 0
        places = torch.stack([answers.sequence, answers.position // _STRETCH], 1)[is_scored]
        if len(places):
            places, units = places.unique(dim=0, return_inverse=True)
            self._parts.append(summed_by(units, {name: column[is_scored] for name, column in rows.items()}))
            self._places.append(places)
            self._slices += [slice_name] * len(places)

    def __bool__(self) -> bool:
        return bool(self._parts)

    def overall(self) -> Scores:
        return self._scores({"": torch.ones(len(self._slices), dtype=torch.bool)})[""]

    def by_slice(self) -> dict[str, Scores]:
        numbers = {name: number for number, name in enumerate(dict.fromkeys(self._slices))}
        own = torch.tensor([numbers[name] for name in self._slices])
        return self._scores({name: own == number for name, number in numbers.items() if name is not None})

    def by_position(self) -> dict[str, Scores]:
        """In bands that double, named as "64-127"."""
        firsts, bands = torch.cat(self._places)[:, 1] * _STRETCH, {}
        start, stop = 0, _STRETCH
        while start <= firsts.max():
            bands[f"{start}-{stop - 1}"] = (start <= firsts) & (firsts < stop)
            start, stop = stop, 2 * stop
        return self._scores(bands) if len(bands) > 1 else {}

    def _scores(self, selections: dict[str, Tensor]) -> dict[str, Scores]:
        places, results = torch.cat(self._places), {}
        columns = {name: column for part in self._parts for name, column in part.items()}
        sums = {name: torch.cat([_column(part, name, like) for part in self._parts]) for name, like in columns.items()}
        for key, chosen in selections.items():
            units = places[chosen, 0]
            if len(units.unique()) < _FEWEST_SEQUENCES:
                units = places[chosen].unique(dim=0, return_inverse=True)[1]
            own = summed_by(units, {name: column[chosen] for name, column in sums.items()})
            if "labelled" in own and not own["labelled"].any():
                own = {name: own[name] for name in ("positions", "kl", "flips", "error", "power") if name in own}
            results[key] = scores_of(own)
        return results


def _column(part: Sums, name: str, like: Tensor) -> Tensor:
    """Some batches may have no labels."""
    return part[name] if name in part else like.new_zeros(len(part["positions"]), *like.shape[1:])


def _for_each_row(ours: Outputs, theirs: Outputs | None, answers: Answers) -> Sums:
    sides = {"": ours.logs} if theirs is None else {"": ours.logs, "reference_": theirs.logs}
    choices = {side: _choice(logs) for side, logs in sides.items()}
    sums = {"positions": torch.ones(len(ours.logs))}
    if theirs is not None:
        sums |= {"kl": divergence.kl(ours.logs, theirs.logs), "flips": choices[""][1] != choices["reference_"][1]}
    if theirs is not None and not answers.is_text:
        is_masked = ours.raw.isinf() & (ours.raw == theirs.raw)
        given, exact = (side.raw.float().masked_fill(is_masked, 0) for side in (ours, theirs))
        sums |= {"error": (given - exact).square().sum(-1), "power": exact.square().sum(-1)}
    if answers.targets is None:
        return sums
    targets = answers.targets.to(ours.logs.device)
    is_known = targets != UNSCORED
    if answers.is_text:
        losses = {f"{side}loss": F.nll_loss(logs, targets, reduction="none") for side, logs in sides.items()}
        return sums | losses | {"positions": is_known}
    sums["labelled"] = is_known
    for side, (confidence, answer) in choices.items():
        is_right = sums[f"{side}right"] = answer == targets
        bins = (confidence.nan_to_num() * _CONFIDENCE_BINS).long().clamp(max=_CONFIDENCE_BINS - 1)
        excess = (confidence - is_right.float()) * is_known
        sums[f"{side}overconfidence"] = F.one_hot(bins, _CONFIDENCE_BINS) * excess[:, None]
    if theirs is not None:
        sums["right_to_wrong"] = sums["reference_right"] & ~sums["right"]
        sums["wrong_to_right"] = sums["right"] & ~sums["reference_right"]
    return sums


def _choice(logs: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's confidence and answer. A lone output answers yes above zero."""
    if logs.shape[-1] == 1:
        return logs[:, 0].abs().sigmoid(), (logs[:, 0] > 0).long()
    best, answer = logs.max(-1)
    return best.exp(), answer
