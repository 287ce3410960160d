"""Block Hadamard matrices, which spread an outlier over its whole block."""

import functools

import scipy.linalg
import torch
from torch import Tensor

LARGEST_BLOCK = 128


def block_for(width: int) -> int:
    """The largest power of two that divides `width`, up to the kernels' limit."""
    return min(width & -width, LARGEST_BLOCK)


@functools.cache
def matrix(block: int, device: torch.device) -> Tensor:
    """Sylvester's matrix of plus and minus ones. It is symmetric, and its square is `block` times the identity."""
    with torch.inference_mode(False):
        return torch.tensor(scipy.linalg.hadamard(block), dtype=torch.float32, device=device)


def multiply_blocks(values: Tensor, block_matrix: Tensor, axis: int = -1) -> Tensor:
    """`values`, along `axis`, times a block-diagonal matrix that repeats `block_matrix`."""
    blocks = values.movedim(axis, -1).unflatten(-1, (-1, len(block_matrix)))
    return (blocks @ block_matrix.to(values)).flatten(-2).movedim(-1, axis)


def transform(values: Tensor, block: int) -> Tensor:
    """The unnormalized Hadamard transform of each run of `block` channels."""
    return values if block == 1 else multiply_blocks(values, matrix(block, values.device))


def regular_rotation(block: int) -> Tensor:
    """An orthogonal Hadamard matrix that keeps the all-ones vector, and so commutes with LayerNorm's centring.

    Such a matrix exists for powers of four; this is the largest that divides `block`.
    """
    rotation = torch.ones(1, 1)
    while len(rotation) * 4 <= block:
        rotation = torch.kron(rotation, 0.5 - torch.eye(4))
    return rotation


def full_rotation(width: int) -> Tensor:
    """A rotation that mixes every channel with every other, and keeps the all-ones vector.

    Where the regular Hadamard matrix is narrower than `width`, a circulant with random phases mixes its blocks.
    """
    within = regular_rotation(width & -width)
    blocks = width // len(within)
    spectrum = torch.fft.fft(torch.randn(blocks, generator=torch.Generator().manual_seed(width), device="cpu"))
    column = torch.fft.ifft(spectrum.sgn() * spectrum[0].real.sign()).real
    return torch.kron(torch.from_numpy(scipy.linalg.circulant(column.numpy())), within)


def random_signs(width: int) -> Tensor:
    """Fixed, patternless signs. Without them, an all-positive block would pile up in its first output."""
    generator = torch.Generator().manual_seed(width)
    return torch.randint(2, (width,), generator=generator, device="cpu").float() * 2 - 1
