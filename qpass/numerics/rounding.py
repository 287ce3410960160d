"""Choosing a weight's codes: the nearest, or so that later ones make up for the errors of earlier ones.

Errors pass from channel to channel by the inputs' Hessian (GPTQ), and from output to output by
the curvature of the model's loss (YAQA). Either works alone; neither means the nearest codes.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qpass.numerics import groups, int8, trials
from qpass.numerics.curvature import inverse_factor
from qpass.numerics.weights import WeightGrid

_BLOCK = 128
_VALUES_AT_ONCE = 2**22
_CLIPS = (1.0, 0.93, 0.86, 0.79, 0.72, 0.65, 0.58, 0.5)
# In a group this small, the best step is next to the one that covers it.
_NEEDS_NO_CLIP = 32
# Outputs are rounded in this many batches. They shrink, since the last have the fewest left to make up for them.
_BATCHES = 16


class Channels(NamedTuple):
    """The order in which a weight's input channels are rounded, and in that order, what their errors do."""

    order: Tensor
    spans: list[tuple[int, int, int]]  # Each group's number, and where it starts and stops.
    importance: Tensor
    feedback: Tensor | None  # Row `i`: the share of an error in channel `i` that each later one loses.

    @classmethod
    def independent(cls, importance: Tensor, size: int) -> "Channels":
        order = torch.arange(len(importance), device=importance.device)
        return cls(order, _spans(list(enumerate(order.split(size)))), importance, None)

    @classmethod
    def coupled(cls, hessian: Tensor, size: int, by_activation: bool) -> "Channels":
        """Activation order sorts the groups, and the channels in each, so that a group is still rounded in one go."""
        variances = hessian.diagonal()
        members = list(enumerate(torch.arange(len(hessian), device=hessian.device).split(size)))
        if by_activation:
            members = [(number, own[variances[own].argsort(descending=True, stable=True)]) for number, own in members]
            members.sort(key=lambda group: -variances[group[1]].mean().item())
        order = torch.cat([own for _, own in members])
        factor = inverse_factor(hessian[order][:, order])
        return cls(order, _spans(members), factor.diagonal() ** -2, factor / factor.diagonal()[:, None])

    def inverse_root(self) -> Tensor:
        """An `F` for which `F.T @ F` is the inverse of the Hessian that coupled them, in the channels' own order."""
        assert self.feedback is not None
        return (self.feedback * self.importance.rsqrt()[:, None])[:, self.order.argsort()]


class Outputs(NamedTuple):
    """Some rows of a weight in the order of their rounding, and the `inverse_factor` of their curvature."""

    order: Tensor
    factor: Tensor | None = None


class Rounded(NamedTuple):
    codes: Tensor
    scale: Tensor
    groups: Tensor | None


def round_weight(
    weights: Sequence[Tensor],
    grid: WeightGrid,
    channels: Channels,
    outputs: Sequence[Outputs] = (),
    search: bool = True,
) -> Rounded:
    """Stacks `weights`. `outputs`, if any, cover its rows. With `search`, a group's grid is the best of several."""
    is_coupled = any(block.factor is not None for block in outputs)
    if is_coupled or grid.per_tensor:
        return _round_together(weights, grid, channels, outputs if is_coupled else (), search)
    rows = -(-_VALUES_AT_ONCE // weights[0].shape[1])
    pieces = torch.cat(list(weights)).split(rows) if len(weights) > 1 else weights[0].split(rows)
    codes, scales, words = zip(*(_round_together([piece], grid, channels, (), search) for piece in pieces), strict=True)
    return Rounded(torch.cat(codes), torch.cat(scales), None if grid.word is None else torch.cat(words))


def _round_together(
    weights: Sequence[Tensor], grid: WeightGrid, channels: Channels, outputs: Sequence[Outputs], search: bool
) -> Rounded:
    scales = [grid.row_scales(weight) for weight in weights]
    parts = [(weight / scale)[:, channels.order] for weight, scale in zip(weights, scales, strict=True)]
    shared = torch.cat([_shared_word(part, grid, channels, search) for part in parts]) if grid.per_tensor else None
    values, scale = torch.cat(parts), torch.cat(scales).flatten()
    del parts
    words = values.new_zeros(len(values), len(channels.spans), dtype=grid.word or groups.NARROW)
    if shared is not None:
        words[:, 0] = shared

    count = _BATCHES if outputs else 1
    outputs = outputs or [Outputs(torch.arange(len(values), device=values.device))]
    for start, stop in itertools.pairwise(1 - (1 - batch / count) ** 2 for batch in range(count + 1)):
        ranges = [slice(round(start * len(block.order)), round(stop * len(block.order))) for block in outputs]
        batches = [block.order[own] for block, own in zip(outputs, ranges, strict=True)]
        if not len(rows := torch.cat(batches)):
            continue
        wanted = values[rows]
        levels, words[rows] = _round_rows(wanted, words[rows], grid, channels, search)
        values[rows] = levels
        errors = ((wanted - levels) * scale[rows, None]).split([len(batch) for batch in batches])
        for block, own, error in zip(outputs, ranges, errors, strict=True):
            if block.factor is not None and len(error):
                later = block.order[own.stop :]
                shares = torch.linalg.solve_triangular(
                    block.factor[own, own], block.factor[own, own.stop :], upper=True
                )
                values.index_add_(0, later, (shares / scale[later]).T @ error, alpha=-1)
    return Rounded(grid.stored(values[:, channels.order.argsort()], words), scale, None if grid.word is None else words)


def _spans(members: list[tuple[int, Tensor]]) -> list[tuple[int, int, int]]:
    edges = itertools.pairwise(itertools.accumulate((len(own) for _, own in members), initial=0))
    return [(number, *edge) for (number, _), edge in zip(members, edges, strict=True)]


def _round_rows(
    wanted: Tensor, words: Tensor, grid: WeightGrid, channels: Channels, search: bool
) -> tuple[Tensor, Tensor]:
    """Levels and words for rows that do not affect one another. A group's grid is chosen when its turn comes."""
    if grid.word is None and channels.feedback is None:
        return wanted.round().clamp_(-int8.LARGEST, int8.LARGEST), words
    values, feedback = wanted.T.clone(memory_format=torch.contiguous_format), channels.feedback
    for number, start, stop in channels.spans:
        if grid.word is not None and not grid.per_tensor:
            within = feedback[start:stop, start:stop] if feedback is not None and stop - start <= _BLOCK else None
            words[:, number] = _best_words(values[start:stop], grid, channels.importance[start:stop], within, search)
        limits = grid.limits(words[:, number])
        for first in range(start, stop, _BLOCK):
            last = min(first + _BLOCK, stop)
            within = None if feedback is None else feedback[first:last, first:last]
            values[first:last], errors = trials.round_block(values[first:last], limits, within)
            if feedback is not None:
                values[last:].addmm_(feedback[first:last, last:].T, errors, alpha=-1)
    return values.T, words


def _shared_word(values: Tensor, grid: WeightGrid, channels: Channels, search: bool) -> Tensor:
    if grid.word is None:
        return values.new_zeros(len(values))
    importance = channels.importance.repeat(len(values))
    return _best_words(values.reshape(-1, 1), grid, importance, None, search).expand(len(values))


def _best_words(values: Tensor, grid: WeightGrid, importance: Tensor, feedback: Tensor | None, search: bool) -> Tensor:
    """A word for each column of `values`: the best clip, then the best of its neighbours with errors fed forward."""
    step, zero = grid.covering(values.amin(0), values.amax(0))
    if not search:
        return grid.encode(step, zero)
    if len(values) > _NEEDS_NO_CLIP or grid.bits < 4:
        steps = step * values.new_tensor(_CLIPS)[:, None]
        words = grid.encode(steps, zero)
        step = steps.gather(0, trials.losses(values, grid.limits(words), importance, None).min(0, True).indices)[0]
    around = values.new_tensor([[0], [-1], [1]])
    steps = step + around * (0.05 * step).clamp(min=1)
    zeros = zero + (0 if grid.symmetric else around[:, None] * grid.zero_point_spacing)
    words = grid.encode(steps, zeros).flatten(0, -2)
    return words.gather(0, trials.losses(values, grid.limits(words), importance, feedback).min(0, True).indices)[0]
