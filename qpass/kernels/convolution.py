"""Convolutions on codes. The site's `shift` and `multiplier` have an entry for each input channel."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from qpass.kernels.operands import Operands
from qpass.numerics import int8, packing
from qpass.numerics.patches import Window, as_filters, for_each_weight

# Patches are many times the size of their input, so a batch goes through in parts of about this many values.
_VALUES_AT_ONCE = 2**23


def by_patches(x: Tensor, window: Window, site: Operands, product: Callable[[Tensor, Operands], Tensor]) -> Tensor:
    """One group: each patch is a row of the site's ordinary product."""
    assert site.shift is not None
    positions, rank = math.prod(window.kernel), len(window.kernel)
    of_rows = site._replace(shift=site.shift.repeat(positions), multiplier=site.multiplier.repeat(positions))
    patches = window.patches(x)
    result = x.new_empty(len(x), len(site.scale), *patches.shape[1 : rank + 1])
    images = max(1, _VALUES_AT_ONCE // math.prod(patches.shape[1:]))
    for first in range(0, len(x), images):
        rows = patches[first : first + images].flatten(rank + 1)
        result[first : first + images] = product(rows, of_rows).movedim(-1, 1)
    return result


def twin(x: Tensor, bias: Tensor | None, window: Window, site: Operands) -> Tensor:
    """Any number of groups, as a float convolution of whole numbers. It defines the result."""
    assert site.shift is not None and site.offset is not None and site.input_scale is not None
    rank, filters = len(window.kernel), codes(site, window)
    exact = torch.float32 if filters[0].numel() * int8.SMALLEST**2 <= 2**24 else torch.float64
    with torch.autocast(x.device.type, enabled=False):
        steps, scale = site.input_grid.round((window.padded(x).movedim(1, -1).float() - site.shift) * site.multiplier)
        rounded = (steps + 0 * scale).movedim(-1, 1).to(exact)  # The scale is NaN wherever the input is not finite.
        none = [0] * rank
        sums = torch.convolution(
            rounded, filters.to(exact), None, window.stride, none, window.dilation, False, none, window.groups
        )
    offset = site.offset if bias is None else site.offset + bias.float()
    result = sums.float().movedim(1, -1) * (site.input_scale * site.scale) + offset
    return result.movedim(-1, 1).to(x.dtype).contiguous()


def codes(site: Operands, window: Window) -> Tensor:
    """As [outputs, channels of a group, *kernel]."""
    rows = packing.plain_rows(site.codes, 0, len(site.scale))
    return as_filters(rows, window.kernel, len(site.multiplier) // window.groups)


def filters(site: Operands, window: Window) -> Tensor:
    """The float32 weight that the codes stand for."""
    factor = for_each_weight(site.multiplier, len(site.scale), window.groups) * site.scale[:, None]
    return (codes(site, window) * factor.view(*factor.shape, *[1] * len(window.kernel))).contiguous()
