"""Products by weights of up to 4 bits, which stay packed: a scale and a whole zero point for each block of inputs."""

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from qpass.exporters.onnx.nodes import constant, kept_from_gemm, onnxruntime_node, op, stays_float
from qpass.kernels.operands import Operands
from qpass.numerics import groups, packing

_BITS, _MIDDLE = 4, 8
_LARGEST_BLOCK = 256
_WHY_FLOAT = "its recipe keeps activations float; its weight stays packed"
# MatMulNBits' accuracy levels.
FLOAT_INPUT, INT8_INPUT = 1, 4


def fits(site: Operands) -> bool:
    """onnxruntime's kernel finds its own scales for the input, and is fast only with whole zero points."""
    if site.groups is None or site.bits > _BITS or site.input_scale is not None:
        return False
    step, origin = groups.decode(site.groups, site.bits)
    return not (origin % step).any()


def keeps_input_float(site: Operands) -> bool:
    """Standard operators cannot say so, and by default onnxruntime rounds it."""
    return not site.rounds_input and fits(site)


def product(
    x: ir.Value, rank: int, addend: ir.Value | None, rows: range, site: Operands, width: int, standard_only: bool
) -> ir.Value:
    assert site.groups is not None
    # Any group is a whole number of blocks, which repeat its scale.
    size = min(site.group_size & -site.group_size, _LARGEST_BLOCK)
    blocks = -(-width // size)
    step, origin = (
        part.repeat_interleave(site.group_size // size, 1)[:, :blocks]
        for part in groups.decode(packing.plain_rows(site.groups, rows.start, rows.stop), site.bits)
    )
    codes = packing.unpack(packing.plain_rows(site.codes, rows.start, rows.stop), site.bits)[:, :width]
    scales, zero_points = step * site.scale[rows.start : rows.stop, None], (origin // step).to(torch.uint8)
    codes = F.pad(codes, (0, blocks * size - width)).view(-1, blocks, size)
    # The kernel is faster without zero points, which a grid can do without if it or its mirror image is centred.
    if is_symmetric := site.bits < _BITS or bool(((zero_points == _MIDDLE) | (zero_points == _MIDDLE - 1)).all()):
        sign = torch.where((zero_points == _MIDDLE - 1) & (site.bits == _BITS), -1, 1).to(torch.int8)
        centred = (codes.view(torch.int8) - zero_points.view(torch.int8)[..., None]) * sign[..., None]
        codes, scales = (centred + _MIDDLE).view(torch.uint8), scales * sign
    if standard_only:
        codes = codes.flatten(1)[:, :width]
        kind = ir.DataType.INT4 if is_symmetric else ir.DataType.UINT4
        stored = [_nibbles((codes ^ _MIDDLE if is_symmetric else codes).T, kind), constant(scales.T)]
        stored += [] if is_symmetric else [_nibbles(zero_points.T, kind)]
        result = op.MatMul(x, op.DequantizeLinear(*stored, axis=0, block_size=size))
        if not site.rounds_input:
            stays_float(result, _WHY_FLOAT)
        result = kept_from_gemm(result, rank)
        return result if addend is None else op.Add(result, addend)
    packed = _paired(codes)
    inputs = [
        x,
        constant(packed),
        constant(scales),
        None if is_symmetric else constant(_paired(zero_points)),
        None,
        addend,
    ]
    level = INT8_INPUT if site.rounds_input else FLOAT_INPUT
    (result,) = onnxruntime_node(
        "MatMulNBits", inputs, K=width, N=len(rows), bits=_BITS, block_size=size, accuracy_level=level
    )
    if not site.rounds_input:
        stays_float(result, _WHY_FLOAT)
    return result


def _paired(codes: Tensor) -> Tensor:
    """Two to a byte along the last axis, the first one low."""
    count = codes.shape[-1]
    return packing.pack(F.pad(codes, (0, -count % 8)), _BITS)[..., : -(-count // 2)]


def _nibbles(codes: Tensor, kind: ir.DataType) -> ir.Value:
    return op.Constant(value=ir.PackedTensor(_paired(codes.flatten()).numpy(), kind, shape=ir.Shape(codes.shape)))
