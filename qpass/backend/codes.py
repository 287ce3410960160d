"""The codes of float models. All graphs share them, until a parameter changes or dies."""

import contextlib
import copy
import functools
import inspect
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from qpass.api.quantizing import quantize
from qpass.backend.owners import Owner
from qpass.backend.request import Request
from qpass.backend.watch import Watch
from qpass.graph.adapter import Call
from qpass.integrations import adapter_for
from qpass.nn import QuantizedWeight
from qpass.passes.verify import NothingToQuantize

_LIVE: list["Codes"] = []


class Codes:
    """What one request made of one model. Parameters are known by `id`, and neither they nor the model are held."""

    def __init__(self, owner: Owner, request: Request) -> None:
        self.request, self.is_quantized = request, owner.is_quantized
        self.weights = {} if owner.is_quantized else _quantized_weights(owner, request)
        self.on_expiry: list[Callable[[], Any]] = []
        parameters = list(filter(is_plain_parameter, owner.model.parameters()))
        self._watches = {id(parameter): Watch([parameter]) for parameter in parameters}
        self._layouts = {id(parameter): _layout(parameter) for parameter in parameters}
        self._references = [weakref.ref(parameter, self.expire) for parameter in parameters]
        _follow_optimizers()
        _LIVE.append(self)

    def covers(self, parameter: Tensor) -> bool:
        return id(parameter) in self._watches

    def is_stale(self, parameter: Tensor) -> bool:
        """A new layout need not be watched on each call: Dynamo's guards see it, and it compiles again."""
        key = id(parameter)
        return _layout(parameter) != self._layouts[key] or self._watches[key].has_changed([parameter])

    def expire(self, _: Any = None) -> None:
        with contextlib.suppress(ValueError):
            _LIVE.remove(self)
        while self.on_expiry:
            self.on_expiry.pop()()
        self.weights, self._watches, self._references = {}, {}, []


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def is_plain_parameter(value: Any) -> bool:
    return type(value) is nn.Parameter and value.layout == torch.strided and not value.is_meta


def codes_for(parameter: Tensor, request: Request) -> Codes | None:
    return next((codes for codes in _LIVE[::-1] if codes.covers(parameter) and codes.request.is_like(request)), None)


def expire_stale(parameters: Iterable[Tensor]) -> None:
    _expire_where(Codes.is_stale, list(parameters))


def _expire_where(is_stale: Callable[[Codes, Tensor], bool], parameters: list[Tensor]) -> None:
    for codes in _LIVE[:]:
        if any(codes.covers(parameter) and is_stale(codes, parameter) for parameter in parameters):
            codes.expire()


@functools.cache
def _follow_optimizers() -> None:
    """A fused optimizer bumps no version counter, and a step may leave the sampled values as they were."""

    def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling() and _LIVE:  # A compiled step does bump them.
            stepped = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
            _expire_where(lambda codes, _: not codes.is_quantized, stepped)

    register_optimizer_step_post_hook(after_step)


def _quantized_weights(owner: Owner, request: Request) -> dict[int, QuantizedWeight]:
    # The pipeline runs a copy of the model, whose class may have a compiled method.
    with torch.compiler.set_stance("force_eager"), torch._guards.tracing(None):
        try:
            result = _quantized(owner, request)
        except NothingToQuantize as reason:
            warnings.warn(f"{type(owner.model).__name__} is compiled in float. {reason}", stacklevel=1)
            return {}
    found = {id(parameter): operator.attrgetter(name)(result) for name, parameter in owner.model.named_parameters()}
    return {key: weight for key, weight in found.items() if isinstance(weight, QuantizedWeight)}


def _quantized(owner: Owner, request: Request) -> nn.Module:
    data = {"calibration": request.calibration, "tokenizer": request.tokenizer}
    run = functools.partial(quantize, owner.model, request.recipe, skip=request.skip, **data)
    if owner.call is not None and request.calibration is None and not _has_own_example(owner.model):
        # The call in progress may not bear copying or repeating. Any other error comes again without it.
        with contextlib.suppress(Exception):
            return run(example_inputs=_as_batch(owner.call, owner.model))
    return run()


def _has_own_example(model: nn.Module) -> bool:
    try:
        return adapter_for(model).example(model) is not None
    except Exception:
        return False


def _as_batch(call: Call, model: nn.Module) -> Any:
    """A deep copy, since the model may write to a cache among its arguments."""
    args, kwargs = copy.deepcopy(call, {id(tensor): tensor.detach() for tensor in call.tensors()})
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return dict(zip(names[: len(args)], args, strict=True)) | kwargs if kwargs else args
