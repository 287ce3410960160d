"""Rewrite the stages around convolutions so that a runtime can pass codes from each one to the next.

The walk goes forward, knowing the multiplier and the grid that each value carries. It adds a multiplication or a
rounding only where a reader wants another, so the graph is right whatever its shape, and all integer where it can be.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from qpass import ops
from qpass.exporters.onnx import stage_nodes
from qpass.exporters.onnx.stage_nodes import OPERATORS
from qpass.exporters.trace import Traced
from qpass.graph.nodes import operand
from qpass.graph.stages import UNBOUNDED, Stage, find_stages, overwritten_unseen, readers, shape_of
from qpass.kernels import convolution
from qpass.kernels.operands import Operands
from qpass.nn import UnsignedStore
from qpass.numerics.patches import Window
from qpass.numerics.unsigned import UnsignedGrid

aten = torch.ops.aten
_PRODUCTS = (torch.ops.qpass.convolution.default, torch.ops.qpass.linear.default)


def rewrite(traced: Traced) -> None:
    if any(isinstance(store, UnsignedStore) for store in traced.stores.values()):
        _Rewriter(traced).run()
        traced.program.graph_module.recompile()


def translations(traced: Traced) -> dict[Any, Callable[..., Any]]:
    return stage_nodes.translations(traced.stores)


class _Carried(NamedTuple):
    """`node` holds a value of the model's times `multiplier`, and has just been rounded on `steps`, if any."""

    node: fx.Node
    multiplier: Tensor
    steps: tuple[float, int] | None = None  # The scale and the zero point.


class _Rewriter:
    def __init__(self, traced: Traced) -> None:
        program, signature = traced.program, traced.program.graph_signature
        names = {**signature.inputs_to_parameters, **signature.inputs_to_buffers}
        names |= signature.inputs_to_lifted_tensor_constants
        tensors = {**program.state_dict, **program.constants}
        self._constants: dict[str, Any] = {placeholder: tensors[name] for placeholder, name in names.items()}
        self._graph, self._stores = program.graph, traced.stores
        self._stages = find_stages(self._graph, self._store_of, self._is_constant)
        self._overwritten = overwritten_unseen(self._graph)
        self._carried: dict[fx.Node, _Carried] = {}
        self._roundings: dict[tuple[Any, ...], _Carried] = {}

    def run(self) -> None:
        for stage in self._stages:
            with self._graph.inserting_before(stage.node):
                self._carried[stage.result] = self._emit(stage)
        replaced = {node for stage in self._stages for node in stage.nodes}
        for stage in self._stages:
            carried = self._carried[stage.result]
            with self._graph.inserting_before(stage.node):
                is_read = not replaced.issuperset(readers(stage.result))
                plain = self._multiplied(carried, torch.ones_like(carried.multiplier)) if is_read else carried
            for node in stage.nodes:
                node.replace_all_uses_with(plain.node, lambda user: user not in replaced)
        for node in sorted(replaced, reverse=True):
            self._graph.erase_node(node)

    def _is_constant(self, node: fx.Node) -> bool:
        return node.op == "placeholder" and node.name in self._constants

    def _store_of(self, node: fx.Node) -> UnsignedStore | None:
        store = self._stores.get(_codes_of(node).name) if node.target in _PRODUCTS else None
        if not isinstance(store, UnsignedStore):
            return None
        # A classifier's weight may meet other shapes than calibration showed. It is then an ordinary product.
        is_whole = len(shape_of(node)) == 2 and node.args[2:4] == (0, len(store.scale))
        return store if node.target is _PRODUCTS[0] or is_whole else None

    def _emit(self, stage: Stage) -> _Carried:
        if stage.kind == "product":
            return self._product(stage)
        source = self._source(stage.sources[0])
        if stage.kind == "sum":
            grid = stage.layer.grid("sum")
            multiplier = source.multiplier if grid is None else grid.multiplier
            addends = (self._multiplied(self._source(node), multiplier).node for node in stage.sources)
            return self._finished(_Carried(self._call(aten.add.Tensor, *addends), multiplier), grid, stage.bounds)
        if stage.kind == "copy":
            # A clone must stay one, in case either is written to. It leaves no node in ONNX.
            return source._replace(node=self._call(aten.clone.default, source.node))
        if stage.kind == "flatten":
            # A classifier that reads it fixes the width too.
            if is_concrete_int(stage.node.meta["val"].shape[1]) or self._steps_wanted(stage):
                return self._flattened(source, shape_of(stage.node)[1])
            # No vector of multipliers fits a free width.
            plain = self._multiplied(source, torch.ones_like(source.multiplier))
            return _Carried(self._call(aten.flatten.using_ints, plain.node, 1), torch.ones(shape_of(stage.node)[1]))
        if stage.kind == "mean":
            pooled = self._call(OPERATORS.mean.default, source.node)
        else:
            pooled = self._call(stage.node.target, source.node, *stage.node.args[1:], **stage.node.kwargs)
        result = self._rounded(
            _Carried(pooled, source.multiplier), source.steps if stage.keeps_codes else self._steps_wanted(stage)
        )
        return self._flattened(result, len(source.multiplier)) if len(shape_of(stage.node)) == 2 else result

    def _product(self, stage: Stage) -> _Carried:
        store, node, bias = stage.layer, stage.node, operand(stage.node, 1)
        window = Window.of(()) if stage.is_classifier else ops.convolution_arguments(node.args)[2]
        if bias is not None and not self._is_constant(bias):
            raise ValueError("The bias of a quantized convolution must be a parameter or a buffer")
        gain, addend = self._affine(stage, window)
        grid = store.grid("output")
        multiplier = torch.ones_like(store.scale) if grid is None else grid.multiplier
        x = self._input(stage.sources[0], store.grid("input"))
        folded = (gain * multiplier).tolist(), (addend * multiplier).tolist()
        product = self._call(OPERATORS.product.default, x.node, _codes_of(node), *folded, *window)
        return self._finished(_Carried(product, multiplier), grid, stage.bounds)

    def _affine(self, stage: Stage, window: Window) -> tuple[Tensor, Tensor]:
        """The gain and the addend that follow the bare product: its offset, its bias and its batch norm."""

        def value(node: fx.Node | None, usual: float) -> Tensor:
            return torch.tensor(usual).double() if node is None else self._constants[node.name].detach().double()

        site = stage.layer.operands()
        # A zero point takes the place of the shift, so what stays of the offset is the correction of the bias.
        of_shift = convolution.codes(site, window).flatten(1).sum(1) * site.scale * stage.layer.grid("input").middle
        addend = site.offset - of_shift + value(operand(stage.node, 1), 0)
        if stage.norm is None:
            return torch.ones_like(addend), addend
        weight, bias, mean, variance, _, _, epsilon = (operand(stage.norm, index) for index in range(1, 8))
        gain = value(weight, 1) / (value(variance, 1) + epsilon).sqrt()
        return gain, (addend - value(mean, 0)) * gain + value(bias, 0)

    def _input(self, node: fx.Node, grid: UnsignedGrid) -> _Carried:
        """Layers that read one value on one grid share its rounding."""
        key = node, _steps(grid), *grid.multiplier.tolist()
        if key not in self._roundings or node in self._overwritten:
            self._roundings[key] = self._rounded(self._multiplied(self._source(node), grid.multiplier), _steps(grid))
        return self._roundings[key]

    def _source(self, node: fx.Node) -> _Carried:
        if node in self._carried and node not in self._overwritten:
            return self._carried[node]
        return _Carried(node, torch.ones(shape_of(node)[1], dtype=torch.float32))

    def _steps_wanted(self, stage: Stage) -> tuple[float, int] | None:
        """Those of the first layer that reads an average. With none, the average stays float."""
        values = {stage.result}
        for later in self._stages:
            if later.sources[0] in values and later.kind == "product":
                return _steps(later.layer.grid("input"))
            if later.sources[0] in values and later.keeps_codes:
                values.add(later.result)
        return None

    def _finished(self, value: _Carried, grid: UnsignedGrid | None, bounds: tuple[float, float]) -> _Carried:
        """A grid within a clamp's bounds clamps by itself."""
        value = self._rounded(value, None if grid is None else _steps(grid))
        if bounds == UNBOUNDED or (grid is not None and grid.lies_within(*bounds)):
            return value
        plain = self._multiplied(value, torch.ones_like(value.multiplier))
        low, high = (None if bound in UNBOUNDED else float(bound) for bound in bounds)
        return _Carried(self._call(aten.clamp.default, plain.node, low, high), plain.multiplier)

    def _flattened(self, value: _Carried, width: int) -> _Carried:
        multiplier = value.multiplier.repeat_interleave(width // len(value.multiplier))
        rows = self._call(aten.reshape.default, value.node, [-1, width])
        return self._rounded(_Carried(rows, multiplier), value.steps)

    def _multiplied(self, value: _Carried, multiplier: Tensor) -> _Carried:
        if torch.equal(value.multiplier, multiplier):
            return value
        factors = (multiplier / value.multiplier).tolist()
        return _Carried(self._call(OPERATORS.multiplied.default, value.node, factors), multiplier)

    def _rounded(self, value: _Carried, steps: tuple[float, int] | None) -> _Carried:
        if steps is None or steps == value.steps:
            return value
        return _Carried(self._call(OPERATORS.rounded.default, value.node, *steps), value.multiplier, steps)

    def _call(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(target, args, kwargs)
        fakes, named = fx.node.map_arg((args, kwargs), lambda source: source.meta["val"])
        with fakes[0].fake_mode:
            node.meta["val"] = target(*fakes, **named)
        return node


def _codes_of(product: fx.Node) -> fx.Node:
    return operand(product, len(product.args) - len(Operands._fields))


def _steps(grid: UnsignedGrid) -> tuple[float, int]:
    return grid.scale.item(), int(grid.zero_point)
