"""The qpass operators as standard ONNX nodes, in forms that onnxruntime fuses. `kernels.reference` is their twin."""

from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset21
from torch import Tensor

from qpass.kernels import reference
from qpass.kernels.operands import Operands
from qpass.numerics import hadamard, int8, packing

OPSET = 21
op: Any = opset21  # Its signatures describe eager tensors; under torch's exporter it records nodes.

# Both sides are unsigned, because onnxruntime's u8 x s8 product saturates on x86 without VNNI.
_ZERO_POINT = 128


def linear(x: ir.Value, bias: ir.Value | None, start: int, stop: int, site: Operands) -> ir.Value:
    rows = _transformed(x, site)
    codes, scale = _codes(site, start, stop), site.scale[start:stop]
    addend = _addend(None if site.offset is None else site.offset[start:stop], bias)
    if not site.rounds_input:
        # onnxruntime folds this on loading. Given DequantizeLinear, it would round the activations to 8 bits.
        product = op.MatMul(rows, _decoded(codes, _constant(scale)))
    elif site.input_scale is None:
        # A scale for each row does not fuse, so it goes around a product whose own scale is one.
        peak = op.ReduceMax(op.Abs(rows), [-1])
        row_scale = op.Max(op.Div(peak, _scalar(int8.LARGEST)), _scalar(int8.SMALLEST_SCALE))
        product = op.Mul(_integer_product(op.Div(rows, row_scale), 1, codes, scale), row_scale)
    else:
        product = _integer_product(rows, site.input_scale.item(), codes, scale)
        # Sub, even of zeros: onnxruntime joins MatMul and a following Add into a Gemm, which then runs in float.
        return op.Sub(product, _constant(torch.zeros_like(scale)) if addend is None else op.Neg(addend))
    return product if addend is None else op.Add(product, addend)


def weight_rows(indices: ir.Value, start: int, stop: int, site: Operands) -> ir.Value:
    """Reads columns of the matrix that `linear` multiplies by, so that a tied embedding is stored once."""
    flat = op.Reshape(indices, [-1])
    codes = op.Transpose(op.Gather(_codes(site, start, stop), flat, axis=1), perm=[1, 0])
    rows = _decoded(codes, op.Gather(_constant(site.scale[start:stop, None]), flat))
    width = len(site.multiplier)
    if site.block > 1:
        rows = _hadamard(rows, 2, site)
    if _stored_width(site) > width:
        rows = op.Slice(rows, [0], [width], [1])
    shape = op.Concat(op.Shape(indices), _constant(torch.tensor([width])), axis=0)
    return op.Reshape(_multiplied(rows, site), shape, allowzero=1)


def _integer_product(rows: ir.Value, input_scale: float, codes: ir.Value, scale: Tensor) -> ir.Value:
    grid = _scalar(input_scale), _constant(torch.tensor(_ZERO_POINT, dtype=torch.uint8))
    zero_points = torch.full_like(scale, _ZERO_POINT, dtype=torch.uint8)
    weight = op.DequantizeLinear(codes, _constant(scale), _constant(zero_points), axis=1)
    return op.MatMul(op.DequantizeLinear(op.QuantizeLinear(rows, *grid), *grid), weight)


def _transformed(x: ir.Value, site: Operands) -> ir.Value:
    rows = _multiplied(op.Sub(x, _constant(site.shift)) if site.shift is not None and site.shift.any() else x, site)
    if padding := _stored_width(site) - len(site.multiplier):
        rows = op.Pad(rows, [0, padding], None, [-1])
    assert x.shape is not None
    return _hadamard(rows, len(x.shape), site) if site.block > 1 else rows


def _multiplied(rows: ir.Value, site: Operands) -> ir.Value:
    return rows if (site.multiplier == 1).all() else op.Mul(rows, _constant(site.multiplier))


def _hadamard(rows: ir.Value, rank: int, site: Operands) -> ir.Value:
    kept, width = [0] * (rank - 1), _stored_width(site)
    blocks = op.Reshape(rows, [*kept, width // site.block, site.block])
    return op.Reshape(op.MatMul(blocks, _constant(hadamard.matrix(site.block, site.multiplier.device))), [*kept, width])


def _addend(offset: Tensor | None, bias: ir.Value | None) -> ir.Value | None:
    if offset is None or not offset.any():
        return bias
    return _constant(offset) if bias is None else op.Add(_constant(offset), bias)


def _stored_width(site: Operands) -> int:
    """Only a Hadamard transform puts anything in the padding."""
    return packing.padded(len(site.multiplier)) if site.block > 1 else len(site.multiplier)


def _codes(site: Operands, start: int, stop: int) -> ir.Value:
    """Unsigned, as [inputs, outputs]. Packed codes are widened to their levels, a byte each."""
    signed = reference.levels(site, lambda stored: packing.plain_rows(stored, start, stop))[:, : _stored_width(site)]
    return _constant(signed.T.contiguous().view(torch.uint8) ^ _ZERO_POINT)


def _decoded(codes: ir.Value, scale: ir.Value) -> ir.Value:
    return op.Mul(op.Sub(op.Cast(codes, to=ir.DataType.FLOAT), _scalar(_ZERO_POINT)), scale)


def _scalar(value: float) -> ir.Value:
    return _constant(torch.tensor(value, dtype=torch.float32))


def _constant(tensor: Tensor) -> ir.Value:
    return op.Constant(value=ir.Tensor(tensor.numpy()))
