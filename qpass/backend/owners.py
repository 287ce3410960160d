"""Find the model that a parameter belongs to. Dynamo's graph has only the tensors, and may be a small part of it."""

import gc
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch._dynamo import OptimizedModule

from qpass.evidence.summary import has_record
from qpass.graph.adapter import Call
from qpass.nn import PackedStore


class Owner(NamedTuple):
    model: nn.Module
    is_quantized: bool = False
    call: Call | None = None  # The one in progress, if known.


def owner_of(parameter: Tensor) -> Owner | None:
    """The module that the user compiled. Under a compiled function, the largest float one that holds the parameter."""
    compiled = next((owner for owner in _compiled_modules() if _holds(owner.model, parameter)), None)
    if compiled is not None and compiled.is_quantized:
        return compiled
    # A module does not know its parents, and a block that was skipped looks like any float block.
    holders = [module for module in _live_modules() if _holds(module, parameter)]
    if quantized := next(filter(has_record, holders), None):
        return Owner(quantized, is_quantized=True)
    if compiled is not None:
        return compiled
    if in_float := [module for module in holders if not _has_codes(module) and not isinstance(module, OptimizedModule)]:
        return Owner(max(in_float, key=lambda module: len(list(module.modules()))))
    return Owner(holders[0], is_quantized=True) if holders else None


def _compiled_modules() -> list[Owner]:
    """From the frames of `torch.compile`'s wrappers on this thread's stack, the outermost first."""
    found = []
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame":
            found.append(_called(*(frame.f_locals[name] for name in ("fn", "args", "kwargs"))))
    return [owner for owner in reversed(found) if owner is not None]


def _called(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Owner | None:
    function = inspect.unwrap(function, stop=lambda inner: inspect.ismethod(inner) or isinstance(inner, nn.Module))
    name = getattr(function, "__name__", "forward")
    model = getattr(function, "__self__", function)
    if not isinstance(model, nn.Module) and args:  # A decorated method gets its module as an argument.
        model, *args = args
    if not isinstance(model, nn.Module):
        return None
    is_forward = name in ("forward", "_call_impl", "_wrapped_call_impl")
    return Owner(getattr(model, "_orig_mod", model), _has_codes(model), Call((*args,), kwargs) if is_forward else None)


def _live_modules() -> list[nn.Module]:
    # By `type`, since `isinstance` would wake proxies and lazy modules. Half-built ones have no `_modules`.
    return [value for value in gc.get_objects() if issubclass(type(value), nn.Module) and "_modules" in vars(value)]


def _holds(model: nn.Module, parameter: Tensor) -> bool:
    return any(held is parameter for held in nn.Module.parameters(model))


def _has_codes(model: nn.Module) -> bool:
    return any(isinstance(module, PackedStore) for module in model.modules())
