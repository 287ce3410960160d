"""Record one forward pass as a `torch.fx` graph of ATen operators.

The vocabulary is `torch.export`'s, but the record is of a real run. So it follows data-dependent control flow, such as
a router's choice of experts, and is cheap enough to make for every shape of calibration batch.
"""

import contextlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from qpass.graph.adapter import Adapter, Call, device_of, tensors_in

# Operators whose output has a shape that depends on values, but that carry no tag to say so.
_UNTAGGED_DYNAMIC_SHAPES = ("nonzero_numpy", "argwhere", "one_hot", "unique_dim", "tensor_split")


@dataclass
class ModuleCall:
    """One call of a submodule: its first positional argument, and the positions of the nodes that it made."""

    name: str
    module: nn.Module
    input: fx.Node | None
    span: range


@dataclass(eq=False)
class Trace:
    """A node's `meta` has its `position`; a tensor's `shape`, `stride`, `dtype` and `device`; for `get_attr`, the
    `tensor` itself; and `watched_by`, if code outside the graph sees it."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    calls: list[ModuleCall] = field(default_factory=list)  # Inner ones before the outer ones that hold them.
    attributes: dict[Tensor, fx.Node] = field(default_factory=dict)
    follows_values: bool = False  # If not, it serves every input of the same shapes.

    def innermost_call(self, nodes: list[fx.Node]) -> ModuleCall:
        return next(call for call in self.calls if all(node.meta["position"] in call.span for node in nodes))


def capture(model: nn.Module, call: Call, adapter: Adapter) -> Trace:
    args, kwargs = call = call.copy_to(device_of(model))
    recorder = _Recorder(call.tensors())
    # Below autograd, composite operators such as `linear` reach the recorder whole.
    with torch.no_grad(), _recording_calls(model, recorder, adapter), torch._C._AutoDispatchBelowAutograd():  # noqa: SIM117
        with _PythonReads(recorder), recorder:
            result = model(*args, **kwargs)
    recorder.add("output", "output", ([recorder.node_of(tensor) for tensor in tensors_in(result)],))
    recorder.mark_survivors(tensors_in(result))
    return recorder.trace


def capture_all(model: nn.Module, calls: Iterator[Call], adapter: Adapter) -> list[tuple[Trace, Call]]:
    """A trace for each call; calls of one form share theirs when no value steers the model."""
    shared: dict[str, Trace] = {}
    traced = []
    for call in calls:
        form = repr(pytree.tree_map_only(Tensor, lambda tensor: (tensor.shape, tensor.dtype), call))
        trace = shared.get(form) or capture(model, call, adapter)
        if not trace.follows_values:
            shared[form] = trace
        traced.append((trace, call))
    return traced


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.trace = Trace()
        self._nodes = WeakIdKeyDictionary()
        self._from_input: set[fx.Node] = set()
        for index, tensor in enumerate(inputs):
            node = self.add("placeholder", f"input_{index}")
            self._from_input.add(node)
            self._describe(node, tensor)

    @property
    def position(self) -> int:
        return len(self.trace.graph.nodes)

    def add(self, op: str, target: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> fx.Node:
        position = self.position
        node = self.trace.graph.create_node(op, target, args, kwargs)
        node.meta["position"] = position
        if not self._from_input.isdisjoint(node.all_input_nodes):
            self._from_input.add(node)
        return node

    def node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            node = self.trace.attributes[tensor] = self.add("get_attr", f"tensor_{self.position}")
            node.meta["tensor"] = tensor
            self._describe(node, tensor)
        return self._nodes[tensor]

    def mark_survivors(self, outputs: list[Tensor]) -> None:
        """A tensor that outlives the call and is no output was put somewhere, to be read later."""
        returned = {*outputs, *(output._base for output in outputs)}
        for tensor, node in self._nodes.items():
            if node.op == "call_function" and tensor not in returned:
                node.meta.setdefault("watched_by", "code that keeps it after the call")

    def note_read(self, tensors: list[Tensor]) -> None:
        """Python has seen these values, and may branch on them."""
        self.trace.follows_values |= any(self._nodes.get(tensor) in self._from_input for tensor in tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            # A literal, which the model may write to: each replay needs its own.
            func, args = torch.ops.aten.clone.default, (result.clone(),)
        elif args and result is args[0] and not func._schema.is_mutable:
            return result  # Such as a cast to the same dtype, or dropout in eval mode.
        operands = fx.node.map_aggregate((args, kwargs), lambda v: self.node_of(v) if isinstance(v, Tensor) else v)
        node = self.add("call_function", func, operands[0], operands[1])  # type: ignore[index]
        self._describe(node, result)
        if node in self._from_input:
            # A write through a view reaches its base unseen, so it could carry input values anywhere.
            hides_flow = func._schema.is_mutable and node.args[0] not in self._from_input
            self.trace.follows_values |= hides_flow or _exposes_values(func, args, result)
        return result

    def _describe(self, node: fx.Node, value: Any) -> None:
        if isinstance(value, Tensor):
            self._nodes[value] = node
            stride = value.stride() if value.layout == torch.strided else None
            node.meta.update(shape=value.shape, dtype=value.dtype, device=value.device, stride=stride)
        elif isinstance(value, list | tuple):
            for index, part in enumerate(value):
                self._describe(self.add("call_function", operator.getitem, (node, index)), part)


def _exposes_values(func: Any, args: tuple[Any, ...], result: Any) -> bool:
    """Whether the result tells Python about values: as a number, or through its shape."""
    name = func.overloadpacket.__name__
    if name == "index":
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    if name in ("where", "repeat_interleave"):
        return len(tensors_in(args)) == (1 if name == "where" else 2)
    return not tensors_in(result) or torch.Tag.dynamic_output_shape in func.tags or name in _UNTAGGED_DYNAMIC_SHAPES


class _PythonReads(TorchFunctionMode):
    """Sees the reads that bypass the dispatcher. Being active also keeps torch's attention off its opaque fast path."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._recorder.note_read(args[:1])
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def _recording_calls(model: nn.Module, recorder: _Recorder, adapter: Adapter) -> Iterator[None]:
    names = {module: name for name, module in model.named_modules()}
    watched = set(filter(adapter.is_watched, names))
    open_calls: list[tuple[fx.Node | None, int]] = []

    def mark(module: nn.Module, values: Any) -> None:
        for tensor in tensors_in(values) if module in watched else ():
            recorder.node_of(tensor).meta["watched_by"] = f"a hook on {names[module] or 'the model'}"

    def enter(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mark(module, (args, kwargs))
        first = recorder.node_of(args[0]) if args and isinstance(args[0], Tensor) else None
        open_calls.append((first, recorder.position))

    def leave(module: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        mark(module, result)
        first, start = open_calls.pop()
        recorder.trace.calls.append(ModuleCall(names[module], module, first, range(start, recorder.position)))

    with contextlib.ExitStack() as hooks:
        for module in names:
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leave, prepend=True))
        yield
    recorder.trace.calls.append(ModuleCall("", model, None, range(recorder.position)))
