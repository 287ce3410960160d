"""Move each row's real tokens to its start, and back. These are operators so that each takes few nodes."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from qpass.exporters.onnx.nodes import op, scalar


@torch.library.custom_op("qpass::pad_on_the_right", mutates_args=())
def pad_on_the_right(tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The moved tokens, and where each went. Then the last positions, the mask's length, and the real counts."""
    is_real = mask[:, -tokens.shape[1] :]
    order = is_real.argsort(dim=1, descending=True, stable=True)
    last, bound = (mask.sum(1) - 1).clamp(min=0), torch.tensor([mask.shape[1]])
    return tokens.gather(1, order), order.argsort(dim=1), last.int(), bound.int(), is_real.sum(1).int()


@pad_on_the_right.register_fake
def _(tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    lengths = (tokens.new_empty(size, dtype=torch.int32) for size in (tokens.shape[0], 1, tokens.shape[0]))
    return torch.empty_like(tokens), torch.empty_like(tokens), *lengths


@torch.library.custom_op("qpass::put_back", mutates_args=())
def put_back(rows: Tensor, places: Tensor) -> Tensor:
    return rows.take_along_dim(places[..., None], 1)


put_back.register_fake(lambda rows, places: rows.new_empty(rows.shape))


def translations() -> dict[Any, Callable[..., Any]]:
    def padded(tokens: Any, mask: Any) -> Any:
        length, mask = op.Shape(tokens, start=1), op.Cast(mask, to=ir.DataType.INT32)
        is_real = op.Slice(mask, op.Neg(length), [torch.iinfo(torch.int64).max], [1])
        order = op.TopK(is_real, length)[1]  # ONNX keeps ties in their order.
        total, count = (op.ReduceSum(part, [1], keepdims=0) for part in (mask, is_real))
        last = op.Max(op.Sub(total, scalar(1, torch.int32)), scalar(0, torch.int32))
        bound = op.Cast(op.Shape(mask, start=1), to=ir.DataType.INT32)
        return op.GatherElements(tokens, order, axis=1), op.TopK(order, length, largest=0)[1], last, bound, count

    def back(rows: Any, places: Any) -> Any:
        return op.GatherND(rows, op.Unsqueeze(places, [2]), batch_dims=1)

    return {torch.ops.qpass.pad_on_the_right.default: padded, torch.ops.qpass.put_back.default: back}
