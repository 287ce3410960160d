"""The grids of weights: 2 to 8 bits, symmetric or not, for each tensor, output channel or group."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qpass.numerics import groups, int8, packing

# The step of a row's largest group. A wide word keeps room above it, for a group that errors fed forward have grown.
_LARGEST_STEP = {groups.NARROW: 16, groups.WIDE: 128}


class WeightGrid(NamedTuple):
    """A weight is its row's scale times a whole level. Without a `word`, the levels are plain int8 codes."""

    bits: int = 8
    symmetric: bool = True
    group_size: int | None = None  # None: the whole row.
    per_tensor: bool = False
    word: torch.dtype | None = None
    limits_pairs: bool = False  # Of plain codes; see `int8.LARGEST_PAIR`.
    signed_steps: bool = False  # A zero point is one of the two middle codes: a symmetric grid, perhaps mirrored.

    def size_for(self, width: int) -> int:
        stored = packing.padded(width, packing.RUN)
        return min(self.group_size or stored, stored)

    def covering(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """The step and the zero point, neither rounded, whose codes just span a range and zero."""
        low, high = low.clamp(max=0), high.clamp(min=0)
        middle = 2 ** (self.bits - 1)
        if self.signed_steps and not self.symmetric:
            step = (high.maximum(-low) / middle).maximum(high.minimum(-low) / (middle - 1))
            return step.clamp(min=int8.SMALLEST_SCALE), middle - (high > -low).to(low)
        if self.symmetric:
            return (high.maximum(-low) / (middle - 1)).clamp(min=int8.SMALLEST_SCALE), torch.full_like(low, middle)
        top = 2**self.bits - 1
        step = ((high - low) / top).clamp(min=int8.SMALLEST_SCALE)
        if self.word != groups.NARROW:
            return step, -low / step
        least, most = groups.narrow_zero_points(self.bits)
        step = step.maximum(high / (top - least)).maximum(-low / most)
        return step, (-low / step).clamp(least, most)

    def steps(self, weight: Tensor) -> Tensor:
        """The float step that would cover each group, `[rows, groups]`."""
        grouped = self._grouped(weight)
        return self.covering(grouped.amin(-1), grouped.amax(-1))[0]

    def row_scales(self, weight: Tensor) -> Tensor:
        """The float scale of each row, as a column."""
        scale = self.steps(weight).amax(-1, keepdim=True)
        if self.limits_pairs and weight.shape[1] > 1:
            scale = scale.maximum(int8.pair_sums(weight).amax(-1, keepdim=True) / int8.LARGEST_PAIR)
        if self.word is not None:
            scale = scale / _LARGEST_STEP[self.word]
        if self.word == groups.NARROW:
            scale = scale.maximum(weight.abs().amax(-1, keepdim=True) / int8.LARGEST)
        return scale.amax().expand_as(scale) if self.per_tensor else scale

    def snap(self, weight: Tensor) -> Tensor:
        """The nearest values on float steps, with no search: a quick stand-in by which to judge a transform."""
        grouped = self._grouped(weight)
        low, high = grouped.amin(-1, keepdim=True), grouped.amax(-1, keepdim=True)
        step, zero = self.covering(low.amin(), high.amax()) if self.per_tensor else self.covering(low, high)
        zero = zero.round()
        snapped = (grouped / step).round().clamp(-zero, 2**self.bits - 1 - zero) * step
        return snapped.flatten(-2)[:, : weight.shape[1]]

    @property
    def zero_point_spacing(self) -> float:
        return 0.5 if self.word == groups.NARROW and not self.signed_steps else 1

    def encode(self, step: Tensor, zero: Tensor) -> Tensor:
        """The words nearest to a step and a zero point."""
        assert self.word is not None
        if self.signed_steps:
            zero = zero.clamp(2 ** (self.bits - 1) - 1, 2 ** (self.bits - 1))
        return groups.encode(step, zero, self.bits, self.word)

    def limits(self, words: Tensor) -> Tensor:
        """For each word: its step, its origin, and its lowest and highest code, stacked in float."""
        return _limits_of_every_word(self.bits, self.word, words.device)[:, words.long()]

    def stored(self, levels: Tensor, words: Tensor) -> Tensor:
        """The plain codes that have these levels."""
        if self.word is None:
            return (int8.limit_pairs(levels) if self.limits_pairs else levels).to(torch.int8)
        width = levels.shape[1]
        parts = groups.decode(words, self.bits)
        step, origin = (part.repeat_interleave(self.size_for(width), -1)[:, :width] for part in parts)
        codes = ((levels + origin) / step).round()
        # The filler meets only zeros, but its level too must fit an int8.
        return packing.pack(F.pad(codes, (0, -width % packing.RUN), value=2 ** (self.bits - 1)), self.bits)

    def _grouped(self, weight: Tensor) -> Tensor:
        size = self.size_for(weight.shape[1])
        return F.pad(weight, (0, -weight.shape[1] % size)).unflatten(-1, (-1, size))


@functools.cache
def _limits_of_every_word(bits: int, word: torch.dtype | None, device: torch.device) -> Tensor:
    """A table, since rounding asks many thousands of times. A negative word indexes it from its end, as it should."""
    if word is None:
        return torch.tensor([[1], [0], [-int8.LARGEST], [int8.LARGEST]], dtype=torch.float32, device=device)
    step, origin = groups.decode(torch.arange(256**word.itemsize, device=device).to(word), bits)
    low, high = torch.zeros_like(step), torch.full_like(step, 2**bits - 1)
    if word == groups.NARROW:
        low, high = low.maximum(-((-int8.SMALLEST - origin) // step)), high.minimum((int8.LARGEST + origin) // step)
    return torch.stack([step, origin, low, high]).float()
