"""Ways of running a model over data, each giving its logits a few rows at a time."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from qpass.evidence.hashes import saved_buffers
from qpass.evidence.intercept import Product, intercepted
from qpass.evidence.sites import Sites, StoredSite
from qpass.evidence.tally import UNSCORED, Answers, Outputs
from qpass.graph.adapter import Adapter, Call
from qpass.graph.batches import Sample
from qpass.graph.setup import private_copy
from qpass.nn import PackedStore
from qpass.numerics import divergence

ROWS = 128
_MANY_ROWS = 8


@dataclass(frozen=True)
class Run:
    model: nn.Module
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    @classmethod
    def through(cls, model: nn.Module, sites: Sites, handle: Callable[[StoredSite, Product], Tensor]) -> "Run":
        return cls(model, lambda: intercepted(sites.handler(handle)))

    def predictions(self, call: Call, adapter: Adapter) -> tuple[torch.Size, Iterator[Outputs]]:
        """The logits' shape, and `ROWS` rows at a time. Runs may take turns."""
        with self.context():
            shape, parts = adapter.logits(self.model, call, ROWS)
        return shape, self._normalized(iter(parts))

    def _normalized(self, parts: Iterator[Tensor]) -> Iterator[Outputs]:
        while True:
            with self.context():
                part = next(parts, None)
            if part is None:
                return
            yield Outputs(part, divergence.normalized(part))


def in_other_precision(reference: nn.Module) -> Run:
    """The float model's own noise: a copy in bfloat16, or in float32 if it has 16 bits already."""
    dtypes = [parameter.dtype for parameter in reference.parameters() if parameter.is_floating_point()]
    own = min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)
    other, twin = torch.float32 if own.itemsize == 2 else torch.bfloat16, private_copy(reference, shares_weights=True)
    for module in twin.modules():
        # As loading a checkpoint in that dtype would: what it does not hold, such as rotary frequencies, stays.
        saved = {} if isinstance(module, PackedStore) else saved_buffers(module)
        for tensor in (*module.parameters(recurse=False), *saved.values()):
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(other, copy=True)
    # So that a user's metric can treat it as it treats the reference.
    twin.register_forward_pre_hook(lambda _, *inputs: _cast(inputs, other), with_kwargs=True)
    twin.register_forward_hook(lambda _, __, output: _cast(output, own) if own.itemsize > 2 else None)
    return Run(twin, _WideProducts)


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return pytree.tree_map_only(
        Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, values
    )


class _WideProducts(TorchFunctionMode):
    """A bfloat16 product sums in float32. Most CPUs get that result several times sooner from float32's own kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func in (F.linear, torch.addmm, torch.conv2d) and args and not kwargs
        x = args[func is torch.addmm] if is_product else None
        if x is None or x.dtype != torch.bfloat16 or not x.is_cpu or x.numel() < _MANY_ROWS * x.shape[-1]:
            return func(*args, **(kwargs or {}))
        return func(*pytree.tree_map_only(Tensor, Tensor.float, args)).bfloat16()


def answers_to(sample: Sample, shape: torch.Size, model: nn.Module, adapter: Adapter, first: int = 0) -> Answers:
    """What each row of logits of this shape should say. Its sequences are numbered from `first`."""
    rows = torch.arange(math.prod(shape[:-1]))
    length = max(1, math.prod(shape[1:-1]))
    places = first + rows // length, rows % length
    tokens = adapter.next_tokens(model, sample.call, torch.empty(shape, device="meta"))
    if tokens is not None:
        return Answers(
            F.pad(tokens.cpu().long(), (0, length - tokens.shape[1]), value=UNSCORED).flatten(), *places, True
        )
    if sample.labels is None or length > 1:
        return Answers(None, *places, False)
    return Answers(_class_numbers(sample.labels, max(2, shape[-1]), model, adapter), *places, False)


def _class_numbers(labels: Tensor | list[str], classes: int, model: nn.Module, adapter: Adapter) -> Tensor:
    if not isinstance(labels, Tensor):
        known = {name.casefold(): number for name, number in adapter.class_numbers(model).items()}
        if unknown := [label for label in labels if label.casefold() not in known]:
            raise ValueError(f"data= has the label {unknown[0]!r}. Give a class's number, or one of {list(known)[:20]}")
        labels = torch.tensor([known[label.casefold()] for label in labels])
    if labels.max() >= classes:
        raise ValueError(f"data= has the label {labels.max()}, but the model's classes are 0 to {classes - 1}")
    return labels.where(labels >= 0, UNSCORED).cpu()


@contextlib.contextmanager
def in_eval_mode(models: Iterable[nn.Module | None]) -> Iterator[None]:
    given = [model for model in models if model is not None]
    modes = {module: module.training for model in given for module in model.modules()}
    try:
        for model in given:
            model.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
