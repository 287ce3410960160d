"""Random sites in the presets' formats, for the GPU's benchmarks and tests. They lie on torch's default device."""

import torch
from torch import Tensor

from qpass.kernels.operands import Fused, Operands
from qpass.numerics import groups, hadamard, packing

# The group size, or 0 for int8 codes; the bits of activations; and whether the input is centred.
FORMATS = {
    "w8a8": (0, 8, True),
    "w8a16": (0, 0, True),
    "w4a16": (32, 0, False),
    "w4a8": (32, 8, False),
    "w4a4": (64, 4, True),
}


def random_site(name: str, outputs: int, width: int) -> Operands:
    """Its transform is exact on `random_rows`, so that a kernel and its twin round the very same values."""
    group_size, input_bits, is_centred = FORMATS[name]
    if group_size:
        codes, words = _random_groups(outputs, packing.padded(width, packing.RUN), group_size)
    else:
        codes, words = torch.randint(-127, 128, (outputs, packing.padded(width)), dtype=torch.int8), None
    return Operands(
        codes=codes,
        scale=(torch.rand(outputs) + 0.5) / 10_000,
        offset=torch.randn(outputs) if is_centred else None,
        shift=torch.randint(-2, 3, (width,)).float() if is_centred else None,
        multiplier=hadamard.random_signs(width).to(codes.device) * 2.0 ** torch.randint(-2, 1, (width,)),
        input_clip=torch.tensor([0.9]) if input_bits == 4 else None,
        groups=words,
        block=hadamard.block_for(packing.padded(width)),
        input_bits=input_bits,
        input_symmetric=input_bits != 4,
        bits=4 if group_size else 8,
        group_size=group_size,
    )


def _random_groups(outputs: int, stored: int, group_size: int) -> tuple[Tensor, Tensor]:
    """Steps up to 14 and zero points from 6 to 9, under which every code's level fits an int8."""
    shape = (outputs, -(-stored // group_size))
    words = groups.encode(torch.randint(1, 15, shape).float(), 6 + 3 * torch.rand(shape), 4, groups.NARROW)
    return torch.randint(256, (outputs, stored // 2), dtype=torch.uint8), words


def random_rows(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    return (torch.randn(rows, width) * 32).round().div(16).to(dtype)


def random_fused(function: str, rows: int, outputs: int, width: int, dtype: torch.dtype) -> tuple[Tensor, Fused]:
    """An input and what models fuse with it: a norm's vectors, or the other half of one product; and a residual."""
    x, gate = random_rows(rows, 2 * width, dtype).chunk(2, -1)
    residual = random_rows(rows, outputs, dtype)
    if function == "identity":
        return x, Fused(residual=residual)
    if not function.endswith("norm"):
        return x, Fused(gate, None, residual, function)
    gain, addend = torch.randn(2, width).to(dtype)
    return x, Fused(gain, addend if function == "layer_norm" else None, residual, function, 0.01)


def copied(site: Operands, device: torch.device) -> Operands:
    return Operands._make(field.to(device, copy=True) if isinstance(field, Tensor) else field for field in site)
