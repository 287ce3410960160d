"""How codes lie in memory.

Plain codes are `[outputs, padded inputs]`: the portable layout, which the GPU reads too. Tiled codes, for the CPU, are
`[panels, steps, 16 outputs x 4 inputs]`: each step is one cache line, in the order a dot-product instruction reads it.
"""

import torch.nn.functional as F
from torch import Tensor

PANEL = 16
STEP = 4


def padded(width: int) -> int:
    """The stored width: a multiple of 16, so that a Hadamard block always fits."""
    return -(-width // 16) * 16


def is_tiled(codes: Tensor) -> bool:
    return codes.ndim == 3


def tile(plain: Tensor) -> Tensor:
    whole_panels = F.pad(plain, (0, 0, 0, -len(plain) % PANEL))
    return whole_panels.unflatten(0, (-1, PANEL)).unflatten(2, (-1, STEP)).transpose(1, 2).flatten(2).contiguous()


def plain_rows(codes: Tensor, start: int, stop: int) -> Tensor:
    """Rows `start` to `stop`, from either layout."""
    if not is_tiled(codes):
        return codes[start:stop]
    panels = codes[start // PANEL : -(-stop // PANEL)]
    rows = panels.unflatten(2, (PANEL, STEP)).transpose(1, 2).flatten(2).flatten(0, 1)
    return rows[start % PANEL :][: stop - start].contiguous()


def gather_rows(codes: Tensor, rows: Tensor) -> Tensor:
    """The rows that a vector of indices names, from either layout."""
    if not is_tiled(codes):
        return codes[rows]
    return codes.unflatten(2, (PANEL, STEP))[rows // PANEL, :, rows % PANEL].flatten(1)
