"""The torch twins. They define each kernel's result, and run where no kernel of ours does."""

import torch
from torch import Tensor

from qpass.kernels.operands import Operands
from qpass.numerics import int8, packing

# float32 holds every integer up to 2^24, so it sums this many products of codes exactly, on any device.
_EXACT_RUN = 1024


def round_rows(x: Tensor, site: Operands) -> tuple[Tensor, Tensor]:
    """Transform and round each row: its codes, and its scale as a column. A row that is not finite has a NaN scale."""
    values = site.transform.of_input(x)
    peak = values.abs().amax(-1, keepdim=True)
    scale = (int8.scale_for(peak) if site.input_scale is None else site.input_scale) + 0 * peak
    return int8.round_to_grid(values, scale).nan_to_num().to(torch.int8), scale


def integer_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` for int8 codes, exactly, in int32."""
    runs = zip(left.split(_EXACT_RUN, -1), right.split(_EXACT_RUN, -1), strict=True)
    return torch.stack([(a.float() @ b.float().T).int() for a, b in runs]).sum(0, dtype=torch.int32)


def linear(x: Tensor, bias: Tensor | None, start: int, stop: int, site: Operands) -> Tensor:
    """`x` times the site's outputs `start` to `stop`, in the dtype of `x`. `bias` covers those outputs alone."""
    codes, scale = packing.plain_rows(site.codes, start, stop), site.scale[start:stop]
    with torch.autocast(x.device.type, enabled=False):
        if not site.rounds_input:
            product = site.transform.of_input(x) @ codes.float().T * scale
        else:
            rows, row_scale = round_rows(x, site)
            sums = integer_product(rows, codes) if codes.dtype == torch.int8 else rows.float() @ codes.T
            product = sums.float() * (row_scale * scale)
    offset = site.offset[start:stop]
    return (product + (offset if bias is None else offset + bias.float())).to(x.dtype)


def weight_rows(indices: Tensor, start: int, stop: int, site: Operands) -> Tensor:
    """Rows of the float32 weight that outputs `start` to `stop` stand for, in the model's own basis."""
    flat = indices.reshape(-1)
    scale = site.scale[start:stop].index_select(0, flat)  # First, since it refuses an index out of range.
    with torch.autocast(indices.device.type, enabled=False):
        rows = site.transform.original_weight(packing.gather_rows(site.codes, flat + start) * scale[:, None])
    return rows.unflatten(0, indices.shape) if indices.ndim else rows[0]
