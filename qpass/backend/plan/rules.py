"""The steps that stand for each operator.

A rule takes the view of the result, and the operator's arguments with views for tensors.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from qpass import ops
from qpass.backend.plan import elementwise
from qpass.backend.plan.elementwise import apply, cast
from qpass.backend.plan.steps import Assignment, Index, Indexed, Job, read
from qpass.backend.plan.views import Declined, Size, View
from qpass.kernels.cpu import attention, launch, lookup, product
from qpass.kernels.operands import Fused, Operands
from qpass.numerics import packing

aten, qpass = torch.ops.aten, torch.ops.qpass
Steps = Iterator[Assignment | Job]


def assign(target: View, value: Any, name: str) -> Assignment:
    return Assignment(target, cast(value, target.dtype), target.shape, name)


def _concatenate(out: View, parts: Sequence[View], dim: int = 0) -> Steps:
    axis, start = dim % len(out.shape), 0
    for part in parts:
        if 0 not in part.shape:  # Such a part may have any rank.
            yield assign(out.narrow(axis, start, part.shape[axis]), part, "cat")
            start += part.shape[axis]


def _sum_rows(values: Any, shape: tuple[Size, ...]) -> Assignment:
    return Assignment(View.scratch((*shape[:-1], 1), torch.float32), cast(values, torch.float32), shape, "sum", True)


def _mean(out: View, x: View, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Steps:
    if not x.shape or not dim or [axis % len(x.shape) for axis in dim] != [len(x.shape) - 1] or dtype:
        raise Declined("a mean that is not along the last axis")
    yield (total := _sum_rows(x, x.shape))
    out = out if keepdim else replace(out, shape=(*out.shape, 1), strides=(*out.strides, 1))
    yield assign(out, apply("fdiv", total.target, x.shape[-1]), "mean")


def _layer_norm(out: View, x: View, shape: Sequence[Size], gain: View | None, bias: View | None, eps: float) -> Steps:
    if len(shape) != 1:
        raise Declined("a norm over several axes")
    mean, scale = (View.scratch((*x.shape[:-1], 1), torch.float32) for _ in range(2))
    yield (total := _sum_rows(x, x.shape))
    yield assign(mean, apply("fdiv", total.target, shape[0]), "layer_norm")
    centred = apply("fsub", x, mean)
    yield (squares := _sum_rows(apply("fmul", centred, centred), x.shape))
    yield assign(scale, elementwise.rsqrt(apply("fadd", apply("fdiv", squares.target, shape[0]), eps)), "layer_norm")
    normed = apply("fmul", centred, scale)
    normed = normed if gain is None else apply("fmul", normed, gain)
    yield assign(out, normed if bias is None else apply("fadd", normed, bias), "layer_norm")


def _with_axes_after(view: View, count: int) -> View:
    return replace(view, shape=(*view.shape, *[1] * count), strides=(*view.strides, *[0] * count))


def _gather(out: View, table: View, indices: Sequence[View | None], wraps: bool = True) -> Steps:
    """`table[i, j, ...]`, with tensors of integers for its first axes."""
    count = len(indices)
    rest = replace(table, shape=table.shape[count:], strides=table.strides[count:])
    by = []
    for index, size, stride in zip(indices, table.shape, table.strides, strict=False):
        if index is None or index.dtype not in (torch.int32, torch.int64):
            raise Declined("indexing by a mask, or after a slice")
        by.append(Index(_with_axes_after(index, len(rest.shape)), size, stride, wraps))
    yield assign(out, read(Indexed(rest, tuple(by))), "index")


def _index_copy(out: View, _: View, dim: int, index: View, source: View) -> Steps:
    if not source.shape or len(source.shape) != len(out.shape):
        raise Declined("a copy to or from a scalar")
    axis = dim % len(out.shape)
    by = Index(_with_axes_after(index, len(out.shape) - axis - 1), out.shape[axis], out.strides[axis])
    yield Assignment(Indexed(out.narrow(axis, 0, 1), (by,)), cast(source, out.dtype), source.shape, "index_copy")


def _outer_product(out: View, left: View, right: View) -> Steps:
    if left.shape[-1] != 1 or not out.dtype.is_floating_point:
        raise Declined("a product of matrices that are not quantized")
    yield assign(out, apply("fmul", left, right), "bmm")


def _as_rows(view: Any, copies: list[Assignment]) -> Any:
    """As the kernels read a matrix. A copy that this takes is added to `copies`."""
    if view is not None and view.dtype not in launch.NATIVE_DTYPES:
        raise Declined(f"the kernel does not read {view.dtype}")
    if view is None or view.row_stride() is not None:
        return view
    copies.append(assign(View.scratch(view.shape, view.dtype), view, "contiguous"))
    return copies[-1].target


def _require_tiled(site: Any, start: int, stop: int) -> None:
    if not packing.is_tiled(site.codes) or not 0 <= start <= stop <= site.scale.shape[0]:
        raise Declined("codes that no kernel reads")


def _product(out: View, *arguments: Any) -> Steps:
    x, bias, start, stop, site, fused = ops.product_arguments(arguments)
    _require_tiled(site, start, stop)
    if bias is not None and bias.shape != (stop - start,):
        raise Declined("a bias of the wrong shape")
    copies: list[Assignment] = []
    x, bias, factor, addend, residual = (_as_rows(view, copies) for view in (x, bias, *fused[:3]))
    yield from copies
    strides = (view and view.row_stride() or 0 for view in (factor, residual))  # noqa: RUF021
    around = launch.fused_words(Fused(factor, addend, residual, *fused[3:]), *strides)
    rows, width = math.prod(x.shape[:-1]), x.shape[-1]
    operands = *launch.tensor_words(x), x.row_stride(), *launch.tensor_words(bias), out.data_ptr()
    words = *operands, rows, width, start, stop, *around, *launch.site_words(site)
    yield Job(product.worker().address, words, rows * width * (stop - start), "product")


def _weight_rows(out: View, indices: View, start: int, stop: int, *operands: Any) -> Steps:
    site = Operands(*operands)
    _require_tiled(site, start, stop)
    if site.groups is not None:
        raise Declined("a lookup in grouped codes")
    yield assign(flat := View.scratch(indices.shape, torch.int64), indices, "contiguous")
    words = launch.lookup_words(flat, out, math.prod(flat.shape), start, stop, site)
    yield Job(lookup.worker().address, words, math.prod(out.shape), "weight_rows")


def _attention(out: View, *tensors: View, attn_mask: View | None, is_causal: bool, scale: Any, **_: Any) -> Steps:
    query, key, value = tensors
    present = [*tensors, out] if attn_mask is None else [*tensors, out, attn_mask]
    if any(view.shape[-1] != 1 and view.strides[-1] != 1 for view in present):
        raise Declined("attention whose last axis is not contiguous")
    if attn_mask is not None and (
        attn_mask.shape[-1] != key.shape[2] or attn_mask.dtype not in (torch.bool, out.dtype)
    ):
        raise Declined("a mask that is broadcast over the keys, or of another dtype")
    if out.dtype not in launch.NATIVE_DTYPES or not isinstance(scale or query.shape[3], int | float):
        raise Declined("attention in this dtype, or with a scale that is not constant")
    views = query, key, value, attn_mask, out
    sizes = *query.shape[:2], key.shape[1], query.shape[2], key.shape[2], query.shape[3], value.shape[3]
    strides = [stride for view in views for stride in (view.strides_over(out.shape)[:3] if view else (0, 0, 0))]
    scale = launch.float_bits(query.shape[3] ** -0.5 if scale is None else scale)
    kinds = out.dtype == torch.bfloat16, attn_mask is not None and attn_mask.dtype == torch.bool
    words = *(view.data_ptr() if view else 0 for view in views), *sizes, *strides, is_causal, scale, *kinds
    yield Job(attention.worker().address, words, math.prod(query.shape) * key.shape[2], "attention")


_RULES: dict[Any, Callable[..., Steps]] = {
    aten.cat.default: _concatenate,
    aten.mean.dim: _mean,
    F.layer_norm: _layer_norm,
    aten.index.Tensor: _gather,
    aten.embedding.default: lambda out, table, indices, *_: _gather(out, table, [indices], wraps=False),
    aten.bmm.default: _outer_product,  # As rotary embeddings find their angles.
    aten.index_copy_.default: _index_copy,
    qpass.linear.default: _product,
    qpass.fused_linear.default: _product,
    qpass.weight_rows.default: _weight_rows,
    F.scaled_dot_product_attention: _attention,
}


def rule_for(target: Any) -> Callable[..., Steps]:
    if target in _RULES:
        return _RULES[target]
    name = target._opname.rstrip("_") if getattr(target, "namespace", "") == "aten" else ""
    if name not in elementwise.RULES or any(argument.is_out for argument in target._schema.arguments):
        raise Declined("no native step")

    def rule(out: View, /, *arguments: Any, **options: Any) -> Steps:
        yield assign(out, elementwise.RULES[name](out.dtype, *arguments, **options), name)

    return rule
