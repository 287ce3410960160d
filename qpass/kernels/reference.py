"""The torch twins. They define each kernel's result, and run where no kernel of ours does."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qpass.kernels.operands import Fused, Operands
from qpass.numerics import groups, packing

# float32 holds every integer up to 2^24, so it sums this many products of codes exactly, on any device.
_EXACT_RUN = 1024

_FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda x, _: x,
    "rms_norm": lambda x, epsilon: F.rms_norm(x, x.shape[-1:], eps=epsilon),
    "layer_norm": lambda x, epsilon: F.layer_norm(x, x.shape[-1:], eps=epsilon),
    "silu": lambda x, _: F.silu(x),
    "gelu": lambda x, _: F.gelu(x),
    "gelu_tanh": lambda x, _: F.gelu(x, approximate="tanh"),
    "relu": lambda x, _: F.relu(x),
}


def round_rows(x: Tensor, site: Operands) -> tuple[Tensor, Tensor]:
    """Transform and round each row: its codes, and its scale as a column."""
    codes, scale = site.input_grid.round(site.transform.of_input(x))
    return codes.nan_to_num().to(torch.int8), scale


def levels(site: Operands, rows_of: Callable[[Tensor], Tensor]) -> Tensor:
    """What `scale` multiplies, in the rows that `rows_of` picks: int8 but for wide groups, whose levels are float32."""
    if site.groups is None:
        return rows_of(site.codes)
    whole = groups.levels(rows_of(site.codes), rows_of(site.groups), site.bits, site.group_size)
    kind = torch.int8 if site.groups.dtype == groups.NARROW else torch.float32
    return whole[:, : packing.padded(len(site.multiplier))].to(kind)


def integer_product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` for int8 codes, exactly, in int32."""
    runs = zip(left.split(_EXACT_RUN, -1), right.split(_EXACT_RUN, -1), strict=True)
    return torch.stack([(a.float() @ b.float().T).int() for a, b in runs]).sum(0, dtype=torch.int32)


def fused_input(x: Tensor, fused: Fused) -> Tensor:
    """What a fused product multiplies, in float32."""
    values = _FUNCTIONS[fused.function](x.float(), fused.epsilon)
    values = values if fused.factor is None else values * fused.factor.float()
    return values if fused.addend is None else values + fused.addend.float()


def linear(x: Tensor, bias: Tensor | None, start: int, stop: int, site: Operands, fused: Fused | None = None) -> Tensor:
    """`x` times the site's outputs `start` to `stop`, in the dtype of `x`. `bias` covers those outputs alone."""
    if fused is not None:
        product = linear(fused_input(x, fused), bias, start, stop, site)
        return (product if fused.residual is None else product + fused.residual.float()).to(x.dtype)
    weight, scale = levels(site, lambda stored: packing.plain_rows(stored, start, stop)), site.scale[start:stop]
    with torch.autocast(x.device.type, enabled=False):
        if not site.rounds_input:
            product = site.transform.of_input(x) @ weight.float().T * scale
        else:
            rows, row_scale = round_rows(x, site)
            sums = integer_product(rows, weight) if weight.dtype == torch.int8 else rows.float() @ weight.T
            product = sums.float() * (row_scale * scale)
    offset = 0.0 if site.offset is None else site.offset[start:stop]
    return (product + (offset if bias is None else offset + bias.float())).to(x.dtype)


def weight_rows(indices: Tensor, start: int, stop: int, site: Operands) -> Tensor:
    """Rows of the float32 weight that outputs `start` to `stop` stand for, in the model's own basis."""
    flat = indices.reshape(-1)
    scale = site.scale[start:stop].index_select(0, flat)  # First, since it refuses an index out of range.
    with torch.autocast(indices.device.type, enabled=False):
        transformed = levels(site, lambda stored: packing.gather_rows(stored, flat + start)) * scale[:, None]
        rows = site.transform.original_weight(transformed)
    return rows.unflatten(0, indices.shape) if indices.ndim else rows[0]
