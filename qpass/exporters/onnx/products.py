"""The qpass operators as ONNX nodes, in forms that onnxruntime fuses. `kernels.reference` is their twin."""

from typing import NamedTuple

import onnx_ir as ir
import torch
from torch import Tensor

from qpass.exporters.onnx import blocked
from qpass.exporters.onnx.nodes import constant, kept_from_gemm, onnxruntime_node, op, scalar, stays_float
from qpass.kernels import reference
from qpass.kernels.operands import Operands
from qpass.numerics import hadamard, int8, packing

_ZERO_POINT = 128


class Style(NamedTuple):
    standard_only: bool
    decodes: bool  # Most runs will have one row.


def linear(x: ir.Value, bias: ir.Value | None, rows: range, site: Operands, is_table: bool, style: Style) -> ir.Value:
    """`is_table`: an embedding reads the same codes, which it can only if they are bytes."""
    assert x.shape is not None
    rank = len(x.shape)
    x, addend = _transformed(x, rank, site), _addend(site, rows, bias)
    if not is_table and blocked.fits(site):
        return blocked.product(x, rank, addend, rows, site, _stored_width(site), style.standard_only)
    codes, scale = _codes(site, rows), site.scale[rows.start : rows.stop]
    if not site.rounds_input:
        # onnxruntime folds this on loading. Its kernel for packed bytes is many times slower than float.
        product = op.MatMul(x, _decoded(constant(codes), codes, constant(scale)))
        stays_float(product, "its recipe keeps activations float, so its weight is decoded once, on loading")
    elif site.input_scale is None:
        # A scale for each row does not fuse, so it goes around a product whose own scale is fixed.
        peak = op.ReduceMax(op.Abs(x), [-1])
        # In onnxruntime a row of zeros gives some codes, which its peak then zeroes. Elsewhere it may give NaN.
        peak = op.Max(peak, scalar(int8.SMALLEST_SCALE)) if style.standard_only else peak
        product = _integer_product(op.Div(x, peak), rank, 1 / int8.LARGEST, peak, codes, scale, style)
    else:
        product = _integer_product(x, rank, site.input_scale.item(), None, codes, scale, style)
    return product if addend is None else op.Add(product, addend)


def weight_rows(indices: ir.Value, rows: range, site: Operands) -> ir.Value:
    """Reads columns of the matrix that `linear` multiplies by, so that a tied embedding is stored once."""
    assert indices.shape is not None
    rank, codes, width = len(indices.shape) + 1, _codes(site, rows), len(site.multiplier)
    picked = op.Transpose(op.Gather(constant(codes), indices, axis=1), perm=[*range(1, rank), 0])
    values = _decoded(picked, codes, op.Gather(constant(site.scale[rows.start : rows.stop, None]), indices))
    if (mixing := _whole_mixing(site)) is not None:
        return _in_blocks(values, mixing.T, rank, site)
    if site.block > 1:
        values = _in_blocks(values, hadamard.matrix(site.block, codes.device), rank, site)
    if _stored_width(site) > width:
        values = op.Slice(values, [0], [width], [-1])
    return _multiplied(values, site.multiplier)


def _integer_product(
    x: ir.Value, rank: int, step: float, row_scale: ir.Value | None, codes: Tensor, scale: Tensor, style: Style
) -> ir.Value:
    grid = scalar(step), scalar(_ZERO_POINT, torch.uint8)
    rounded = op.QuantizeLinear(x, *grid)
    if style.decodes and not style.standard_only:
        # For one token, each node saved counts. And given outputs' scales as a vector, the operator would rescale
        # them in a slow loop on every call; in the shape of its result, it only multiplies by them.
        scales = scalar(1) if row_scale is None else row_scale, constant((scale * step).view(*[1] * (rank - 1), -1))
        inputs = [rounded, constant(codes), *scales, grid[1], scalar(_zero_point(codes), codes.dtype)]
        return onnxruntime_node("MatMulIntegerToFloat", inputs)[0]
    zero_points = torch.full_like(scale, _zero_point(codes), dtype=codes.dtype)
    weight = op.DequantizeLinear(constant(codes), constant(scale), constant(zero_points), axis=1)
    product = op.MatMul(op.DequantizeLinear(rounded, *grid), weight)
    return kept_from_gemm(product, rank) if row_scale is None else op.Mul(product, row_scale)


def _transformed(x: ir.Value, rank: int, site: Operands) -> ir.Value:
    if site.shift is not None and site.shift.any():
        x = op.Sub(x, constant(site.shift))
    if (mixing := _whole_mixing(site)) is not None:
        return _in_blocks(x, mixing, rank, site)
    x = _multiplied(x, site.multiplier)
    if padding := _stored_width(site) - len(site.multiplier):
        x = op.Pad(x, [0, padding], None, [-1])
    return _in_blocks(x, hadamard.matrix(site.block, site.multiplier.device), rank, site) if site.block > 1 else x


def _whole_mixing(site: Operands) -> Tensor | None:
    """The multiplier and the Hadamard matrix in one, if every block has the same."""
    first = site.multiplier[: site.block]
    if (
        site.block == 1
        or len(site.multiplier) % site.block
        or not _is_close(site.multiplier.view(-1, site.block), first)
    ):
        return None
    return first[:, None] * hadamard.matrix(site.block, first.device)


def _is_close(values: Tensor, others: Tensor) -> bool:
    """A folded scale leaves a last bit or two behind."""
    return torch.allclose(values, others, rtol=5e-7, atol=0)


def _multiplied(x: ir.Value, multiplier: Tensor) -> ir.Value:
    return x if _is_close(multiplier, torch.ones(())) else op.Mul(x, constant(multiplier))


def _in_blocks(x: ir.Value, matrix: Tensor, rank: int, site: Operands) -> ir.Value:
    kept, width = [0] * (rank - 1), _stored_width(site)
    mixed = op.MatMul(op.Reshape(x, [*kept, width // site.block, site.block]), constant(matrix))
    stays_float(mixed, f"a rotation of blocks of {site.block}, which no weight could take over")
    return op.Reshape(mixed, [*kept, width])


def _addend(site: Operands, rows: range, bias: ir.Value | None) -> ir.Value | None:
    if site.offset is None or not (offset := site.offset[rows.start : rows.stop]).any():
        return bias
    return constant(offset) if bias is None else op.Add(constant(offset), bias)


def _stored_width(site: Operands) -> int:
    """Only a Hadamard transform puts anything in the padding."""
    return packing.padded(len(site.multiplier)) if site.block > 1 else len(site.multiplier)


def _codes(site: Operands, rows: range) -> Tensor:
    """A byte for each level, as [inputs, outputs]. Signed ones are faster, but only some never saturate."""
    signed = reference.levels(site, lambda stored: packing.plain_rows(stored, rows.start, rows.stop))
    if signed.is_floating_point():
        raise ValueError("An embedding whose groups have 8-bit steps has no ONNX form. Give the head step_bits=4")
    signed = signed[:, : _stored_width(site)]
    return (signed if int8.never_saturates(signed) else signed.view(torch.uint8) ^ _ZERO_POINT).T.contiguous()


def _zero_point(codes: Tensor) -> int:
    return 0 if codes.dtype.is_signed else _ZERO_POINT


def _decoded(some: ir.Value, codes: Tensor, scale: ir.Value) -> ir.Value:
    values = op.Cast(some, to=ir.DataType.FLOAT)
    return op.Mul(op.Sub(values, scalar(_ZERO_POINT)) if _zero_point(codes) else values, scale)
