"""How codes lie in memory.

A plain row of int8 codes has a byte for each. Grouped codes are unsigned, and packed into one stream of bits a row,
lowest bit first. Plain rows are the portable layout, which the GPU reads too.

The CPU's are tiled as `[panels, steps, 16 outputs x 4 bytes]`: each step is one cache line, in the order a dot-product
instruction reads it. Groups' words are tiled alike, one to a step.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

PANEL = 16
STEP = 4
# Packed rows and groups are whole runs of this many codes, which fill whole 32-bit words at any bit width.
RUN = 32


def padded(width: int, multiple: int = 16) -> int:
    """The width of a transformed row: a multiple of 16, so that a Hadamard block always fits."""
    return -(-width // multiple) * multiple


def pack(codes: Tensor, bits: int) -> Tensor:
    """Rows of unsigned codes as bytes. Their length is a multiple of 8."""
    eights = codes.to(torch.uint8).unflatten(-1, (-1, 8))
    packed = eights.new_zeros(*eights.shape[:-1], bits)
    for index in range(8):
        byte, bit = divmod(index * bits, 8)
        packed[..., byte] |= eights[..., index] << bit
        if bit + bits > 8:
            packed[..., byte + 1] |= eights[..., index] >> (8 - bit)
    return packed.flatten(-2)


def unpack(packed: Tensor, bits: int) -> Tensor:
    """The inverse of `pack`."""
    eights, codes = packed.unflatten(-1, (-1, bits)), []
    for index in range(8):
        byte, bit = divmod(index * bits, 8)
        code = eights[..., byte] >> bit
        codes.append(code | eights[..., byte + 1] << (8 - bit) if bit + bits > 8 else code)
    return torch.stack(codes, -1).flatten(-2) & (2**bits - 1)


def is_tiled(codes: Tensor) -> bool:
    return len(codes.shape) == 3


def tile(plain: Tensor, step: int = STEP) -> Tensor:
    whole_panels = F.pad(plain, (0, 0, 0, -len(plain) % PANEL))
    return whole_panels.unflatten(0, (-1, PANEL)).unflatten(2, (-1, step)).transpose(1, 2).flatten(2).contiguous()


def plain_rows(codes: Tensor, start: int, stop: int) -> Tensor:
    """Rows `start` to `stop`, from either layout."""
    if not is_tiled(codes):
        return codes[start:stop]
    panels = codes[start // PANEL : -(-stop // PANEL)]
    rows = panels.unflatten(2, (PANEL, -1)).transpose(1, 2).flatten(2).flatten(0, 1)
    return rows[start % PANEL :][: stop - start].contiguous()


def gather_rows(codes: Tensor, rows: Tensor) -> Tensor:
    """The rows that a vector of indices names, from either layout."""
    if not is_tiled(codes):
        return codes[rows]
    return codes.unflatten(2, (PANEL, -1))[rows // PANEL, :, rows % PANEL].flatten(1)
