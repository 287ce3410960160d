"""Grouped codes. Each run of channels has a whole step and origin, under one float scale a row (QServe's two levels).

    weight = (code * step - origin) * scale

What is in brackets is the code's level. A group's word holds its step, less one, above its zero point:

- A narrow word is one byte: a step up to 16, and a zero point in half steps around the middle code. It serves codes of
  up to 4 bits, and every level in use fits an int8, so a kernel can widen the codes and then sum in integers alone.
- A wide word is two: a step up to 256, and any code as the zero point.
"""

import torch
from torch import Tensor

from qpass.numerics import packing

NARROW, WIDE = torch.uint8, torch.int16


def first_half_step(bits: int) -> int:
    """The zero point, in half steps, that a narrow word's 0 stands for. Its 8 is the middle of the codes."""
    return 2**bits - 9


def narrow_zero_points(bits: int) -> tuple[float, float]:
    """The least and the greatest that a narrow word holds."""
    return first_half_step(bits) / 2, (first_half_step(bits) + 15) / 2


def decode(words: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Each group's step and origin, in int32."""
    whole = words.int()
    if words.dtype == NARROW:
        step = (whole >> 4) + 1
        return step, step * ((whole & 15) + first_half_step(bits)) >> 1
    step = (whole >> 8 & 255) + 1
    return step, step * (whole & 255)


def encode(step: Tensor, zero: Tensor, bits: int, word: torch.dtype) -> Tensor:
    """The words nearest to a step and a zero point, which counts codes. Neither wraps."""
    if word == NARROW:
        high, low = step.round().clamp(1, 16), ((2 * zero).round() - first_half_step(bits)).clamp(0, 15)
        return ((high - 1) * 16 + low).to(NARROW)
    return ((step.round().clamp(1, 256) - 1) * 256 + zero.round().clamp(0, 2**bits - 1)).int().to(WIDE)


def levels(packed: Tensor, words: Tensor, bits: int, size: int) -> Tensor:
    """The level of every packed code, in int32. Groups have `size` channels, but for a shorter last one."""
    codes = packing.unpack(packed, bits)
    step, origin = (part.repeat_interleave(size, -1)[..., : codes.shape[-1]] for part in decode(words, bits))
    return codes * step - origin
