"""The torch functions that run on packed codes when one of their arguments is a quantized weight.

Each handler has its function's signature, and returns None for a call that it cannot serve.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from qpass import ops


class Packed:
    """The base of the quantized weights, by which this module knows one."""

    experts: int
    transposed: bool
    chosen: Tensor | None
    qpass_signature: str  # Its other fields but the store, for `backend.guards`.


def call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = _HANDLERS.get(func)
    if handler is None and getattr(func, "__name__", None) == "grouped_mm_fallback":
        handler = _grouped_mm  # A library's own operator, with the arguments of torch's.
    if handler is not None and (result := handler(*args, **kwargs)) is not None:
        return result
    return in_float(func, args, kwargs)


def in_float(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The function on temporary float weights."""
    name = getattr(func, "__name__", "")
    written = args[0] if args and name.endswith("_") and not name.endswith("__") else kwargs.get("out")
    if isinstance(written, Packed):
        raise TypeError(f"A quantized weight cannot be changed in place, as {name!r} would")
    args, kwargs = pytree.tree_map_only(Packed, lambda weight: weight.dequantize(), (args, kwargs))
    return func(*args, **kwargs)


def _is_matrix(weight: Any, transposed: bool) -> bool:
    return isinstance(weight, Packed) and not weight.experts and weight.transposed == transposed


def in_result_dtype(x: Tensor, weight: Any) -> Tensor:
    if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    if x.dtype != weight.dtype and x.is_floating_point():
        # A layer kept wider than its model, as against overflow, still gives its own dtype.
        return x.to(torch.promote_types(x.dtype, weight.dtype))
    return x


def product(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    x = in_result_dtype(x, weight)
    return ops.linear(x, bias, weight.start, weight.start + weight.outputs, weight.store.operands())


def _by_expert(x: Tensor, weight: Any, experts: Tensor) -> Tensor:
    operands = weight.store.operands()
    return torch.ops.qpass.expert_linear.default(x, experts, weight.outputs, weight.start, weight.stop, *operands)


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    if _is_matrix(weight, False) and not isinstance(input, Packed) and (bias is None or bias.ndim == 1):
        return product(input, weight, bias)
    return None


def _addmm(input: Any, mat1: Any, mat2: Any, **scaling: Any) -> Tensor | None:
    if scaling or not isinstance(mat1, Tensor) or not _is_matrix(mat2, transposed=True):
        return None
    return product(mat1, mat2, input) if input.shape == (mat2.outputs,) else product(mat1, mat2, None) + input


def _matmul(input: Any, other: Any = None, **rest: Any) -> Tensor | None:
    if rest:
        return None
    if isinstance(other, Tensor):
        # (W @ x) is (x.T @ W.T).T.
        flipped = _matmul(other.mT, input.mT) if other.ndim > 1 else None
        return None if flipped is None else flipped.mT.contiguous()
    if not isinstance(input, Tensor) or not other.transposed:
        return None
    if not other.experts:
        return product(input, other, None)
    if input.ndim != 3 or input.shape[0] != other.shape[0]:
        return None
    experts = torch.arange(other.experts, device=input.device)
    experts = experts if other.chosen is None else experts[other.chosen]
    rows = input.shape[1]
    return _by_expert(input.flatten(0, 1), other, experts.repeat_interleave(rows)).view(-1, rows, other.outputs)


def _grouped_mm(input: Any, weight: Any, offs: Tensor | None = None, **rest: Any) -> Tensor | None:
    if not isinstance(weight, Packed) or not weight.experts or not weight.transposed or weight.chosen is not None:
        return None
    if offs is None or input.ndim != 2 or any(value is not None for value in rest.values()):
        return None
    rows = torch.arange(input.shape[0], device=input.device, dtype=offs.dtype)
    return _by_expert(input, weight, torch.searchsorted(offs, rows, right=True))


def _embedding(
    input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *rest: Any, **_: Any
) -> Tensor | None:
    return weight.look_up(input) if max_norm is None and _is_matrix(weight, transposed=False) else None


def _without_override(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body, and so hands our weights to the handlers above."""
    scope = {**function.__globals__, "has_torch_function": lambda arguments: False}
    return types.FunctionType(function.__code__, scope, function.__name__, function.__defaults__)


_HANDLERS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    F.multi_head_attention_forward: _without_override(F.multi_head_attention_forward),
    torch.addmm: _addmm,
    torch._grouped_mm: _grouped_mm,
    **dict.fromkeys((torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__, Tensor.mm), _matmul),
}
