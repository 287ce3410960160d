"""How much of each site's input lies beyond its grid, in one call."""

import copy
import functools
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qpass.evidence.intercept import Product, ProductMode
from qpass.evidence.sites import Sites, StoredSite
from qpass.graph.adapter import Call
from qpass.nn import PackedStore

_TRIAL_CALLS = 50
# In a model the mode's code is not in the cache, and products take the dispatcher. Measured on SmolLM2-135M.
_COLD_OVER_WARM = 2.5


def sites_that_clip(model: nn.Module) -> list[StoredSite]:
    """Any other site's grid stretches to the ends of each row."""
    held = ((site, site.store.operands()) for site in Sites(model))
    return [site for site, own in held if own.rounds_input and not (own.input_scale is None and own.input_clip is None)]


class Counter(ProductMode):
    """Watches the products of its own thread, where `intercepted` would stop every thread's compiled code."""

    def __init__(self, sites: list[StoredSite], is_real: np.ndarray | None, most_rows: int | None) -> None:
        super().__init__(self._watch)
        self._numbers = {id(site.store.codes): number for number, site in enumerate(sites)}
        self._is_real, self._most_rows, self._random = is_real, most_rows, np.random.default_rng()
        self._rates: list[tuple[int, Tensor]] = []
        self._latest: tuple[int, Tensor] | None = None
        self._functions, self._seconds = 0, 0.0
        self.error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._functions += 1
        return super().__torch_function__(func, types, args, kwargs)

    def seconds(self) -> float:
        """What it has added to the call."""
        return self._seconds + self._functions * _toll()

    def sums(self) -> np.ndarray:
        """For each site: its rows, and the sums of their clipping rates and of those rates' squares."""
        sums = np.zeros((len(self._numbers), 3))
        for number, rates in self._rates:
            own = rates.cpu().numpy().astype(float)
            sums[number] += len(own), own.sum(), own @ own
        return sums

    def _watch(self, product: Product) -> Tensor:
        result, start = product.run(), time.perf_counter()
        number = self._numbers.get(id(product.site.codes))
        is_seen = self._latest is not None and self._latest[0] == number and self._latest[1] is product.input
        if number is not None and product.rounds_input and not is_seen:
            self._latest = number, product.input
            try:
                self._rates.append((number, self._rates_of(product)))
            except Exception as error:  # The model's call must not fail for the monitor's sake.
                self.error = error
        self._seconds += time.perf_counter() - start
        return result

    def _rates_of(self, product: Product) -> Tensor:
        rows, site = product.rows(), product.site
        has_mask = self._is_real is not None and len(self._is_real) == len(rows)
        chosen = np.flatnonzero(self._is_real) if has_mask else np.arange(len(rows))  # type: ignore[arg-type]
        if self._most_rows is not None and len(chosen) > self._most_rows:
            chosen = self._random.choice(chosen, self._most_rows, replace=False)
        if len(chosen) < len(rows):
            rows = rows[torch.from_numpy(chosen).to(rows.device)]
        with torch.autocast(rows.device.type, enabled=False):
            return site.input_grid.clipped(site.transform.of_input(rows)).sum(1) / rows.shape[1]


@functools.cache
def _toll() -> float:
    """The seconds that a torch function takes to pass through the mode, which no clock inside it can see."""
    value, times = torch.zeros(1, device="cpu"), []
    with Counter([], None, None):
        for _ in range(_TRIAL_CALLS):
            start = time.perf_counter()
            value.add(value)
            times.append(time.perf_counter() - start)
    return _COLD_OVER_WARM * float(np.median(times))


def can_be_watched(model: nn.Module) -> bool:
    """Whether a mode leaves its results as they are. Torch's own attention takes another path under one."""
    return not any(
        module._compiled_call_impl or _is_compiled(vars(module).get("forward")) or type(module) is nn.MultiheadAttention
        for module in model.modules()
    )


def rehearsal(model: nn.Module, call: Call) -> Callable[[], Any]:
    """The call once more, eagerly, on arguments that are copied now, so that it changes no cache and no graph."""
    memo = {id(tensor): tensor.detach().clone() for tensor in call.tensors()}
    (args, kwargs), twin = copy.deepcopy(call, memo), _eager_twin(model)
    return torch.no_grad()(lambda: twin(*args, **kwargs))


def _eager_twin(module: Any) -> Any:
    """The same tensors in modules that have no compiled code and no hooks."""
    if module is None or isinstance(module, PackedStore):
        return module
    module = module._modules.get("_orig_mod", module)
    twin = object.__new__(type(module))
    vars(twin).update(
        vars(module),
        _compiled_call_impl=None,
        _forward_hooks=OrderedDict(),
        _forward_pre_hooks=OrderedDict(),
        _buffers=dict(module._buffers),
        _modules={name: _eager_twin(child) for name, child in module._modules.items()},
        training=False,
    )
    if _is_compiled(vars(twin).get("forward")):
        del vars(twin)["forward"]
    return twin


def _is_compiled(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
