"""A place around a module's calls that copies do not inherit and that Dynamo does not compile.

Hooks have neither property. This is the slot of `Module.compile`, which a module leaves out of its pickles and copies.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._C._dynamo.eval_frame import set_eval_frame

from qpass.graph.adapter import Call

# Is given the call, the function that makes it, and whether that runs under `torch.compile`. Gives its result.
Observer = Callable[[Call, Callable[[], Any], bool], Any]

_SLOT = "_compiled_call_impl"


class _Observing(threading.local):
    observers: tuple[Observer, ...] = ()


_in_thread = _Observing()


class Tap:
    def __init__(self, module: nn.Module, observer: Observer) -> None:
        from torch._dynamo.eval_frame import skip_code  # Slow to import.

        skip_code(Tap.__call__.__code__)
        self._module, self._observer, self._compiled = module, observer, vars(module).get(_SLOT)
        self._compiles = self._compiled is not None or hasattr(module, "_orig_mod")
        vars(module)[_SLOT] = self

    @staticmethod
    def is_on(module: nn.Module) -> bool:
        return isinstance(vars(module).get(_SLOT), Tap)

    @property
    def is_in_place(self) -> bool:
        return vars(self._module).get(_SLOT) is self

    def remove(self) -> None:
        if self.is_in_place and self._compiled is None:
            del vars(self._module)[_SLOT]
        elif self.is_in_place:
            vars(self._module)[_SLOT] = self._compiled

    def __bool__(self) -> bool:
        """Whoever reads the slot asks whether the module is compiled."""
        return self._compiled is not None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inner = self._module._call_impl if self._compiled is None else self._compiled
        if torch.compiler.is_dynamo_compiling():
            return inner(*args, **kwargs)
        compiler = set_eval_frame(None)  # This thread's, inside a compiled function. It is only for the model.
        try:
            return self._observed(inner, Call(args, kwargs), compiler)
        finally:
            set_eval_frame(compiler)

    def _observed(self, inner: Callable[..., Any], call: Call, compiler: Any) -> Any:
        def run() -> Any:
            set_eval_frame(compiler)
            try:
                return inner(*call.args, **call.kwargs)
            finally:
                set_eval_frame(None)

        outer = _in_thread.observers
        # A compiled wrapper and the module inside it both have a tap, and a trace is not traffic.
        if self._observer in outer or torch.compiler.is_exporting() or torch.jit.is_tracing():
            return run()
        _in_thread.observers = (*outer, self._observer)
        try:
            return self._observer(call, run, self._compiles or compiler is not None)
        finally:
            _in_thread.observers = outer
