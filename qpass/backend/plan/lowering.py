"""From a graph's nodes to steps on views."""

import operator
from typing import Any

import sympy
import torch
from torch import Tensor, fx

from qpass.backend.aten import writes
from qpass.backend.plan.rules import rule_for
from qpass.backend.plan.steps import Assignment, Job
from qpass.backend.plan.views import Buffer, Declined, View, size_of

aten = torch.ops.aten
_SIZES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default)


def viewed(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one shows, if it is a view or a list of views."""
    source: Any = node.args[0] if node.args else None
    if node.target is operator.getitem:
        return source if viewed(source) else None
    if not (getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default):
        return None
    # Some views reinterpret their elements.
    result, original = node.meta.get("val"), source.meta.get("val")
    return source if not isinstance(result, Tensor) or (_is_plain(result) and result.dtype == original.dtype) else None


def is_free(node: fx.Node) -> bool:
    """Whether it computes no tensor, and so can stand on either side of a plan."""
    is_size = node.target in _SIZES or (
        isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat)
        and not isinstance(node.target, torch._ops.OpOverload)
    )
    return node.op in ("placeholder", "get_attr") or is_size or viewed(node) is not None


def _is_plain(fake: Tensor) -> bool:
    return fake.device.type == "cpu" and fake.layout == torch.strided and not (fake.is_neg() or fake.is_conj())


class Lowering:
    def __init__(self, symbols: set[sympy.Symbol]) -> None:
        """`symbols` are those whose values a call is given."""
        self._symbols = symbols
        self._views: dict[fx.Node, View] = {}

    def steps(self, node: fx.Node) -> list[Assignment | Job]:
        rule = rule_for(node.target)
        arguments, options = fx.node.map_arg((node.args, node.kwargs), self._argument)
        out: Any = arguments[0] if writes(node) else self.view(node)  # type: ignore[index]
        if writes(node) and any(stride == 0 and size != 1 for size, stride in zip(out.shape, out.strides, strict=True)):
            raise Declined("a write to overlapping memory")
        if options.get("pin_memory"):  # type: ignore[union-attr]
            raise Declined("pinned memory")
        steps: list[Any] = list(rule(out, *arguments, **options))
        return [part for step in steps for part in step.in_place()] if writes(node) else steps

    def view(self, node: fx.Node) -> View:
        if node not in self._views:
            fake, root = node.meta.get("val"), node
            if not isinstance(fake, Tensor) or not _is_plain(fake):
                raise Declined("not a plain tensor on the CPU")
            while source := viewed(root):
                root = source
            if root is node:
                view = View.of(fake, Buffer(node, 0))
                span = 1 + sum((size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True))
                view.buffer.bytes = 0 if 0 in view.shape else self._known(span) * fake.element_size()
            else:
                offset = size_of(fake.storage_offset()) - size_of(root.meta["val"].storage_offset())
                view = View.of(fake, self.view(root).buffer, self._known(offset))
            for size in (*view.shape, *view.strides):
                self._known(size)
            self._views[node] = view
        return self._views[node]

    def _argument(self, node: fx.Node) -> Any:
        value = node.meta.get("val")
        return self._known(value) if isinstance(value, torch.SymInt) else self.view(node)

    def _known(self, value: Any) -> Any:
        size = size_of(value)
        if not isinstance(size, int) and not size.free_symbols <= self._symbols:
            raise Declined("a size that depends on data")
        return size
