"""The limits of the integers that kernels multiply."""

from torch import Tensor

LARGEST = 127
SMALLEST = -128
# An all-zero row still needs a scale that can be divided by.
SMALLEST_SCALE = 1e-30
# The widest product whose sum of codes fits an int32.
MAX_WIDTH = 2**17
# x86 without VNNI adds the products of two neighbouring weights and two unsigned bytes in 16 bits: 255 * 128 fits.
LARGEST_PAIR = 128


def pair_sums(weight: Tensor) -> Tensor:
    """The magnitude of the sum of channels 0 and 1, 2 and 3, and so on. An odd last channel is in no pair."""
    return (weight[..., :-1:2].float() + weight[..., 1::2]).abs()


def never_saturates(codes: Tensor) -> bool:
    return all((pair_sums(rows) <= LARGEST_PAIR).all() for rows in codes.split(4096))


def limit_pairs(levels: Tensor) -> Tensor:
    """Whole float levels, with each pair's excess over `LARGEST_PAIR` taken from both halves, in place."""
    first, second = levels[..., :-1:2], levels[..., 1::2]
    excess = (pair_sums(levels) - LARGEST_PAIR).clamp_(min=0) * first.sign()
    half = (excess / 2).trunc()
    first -= half
    second -= excess - half
    return levels
