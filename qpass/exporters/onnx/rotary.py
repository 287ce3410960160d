"""Learn what lies between a projection and its attention by running it, so that RoPE needs no pattern."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from qpass.backend.fuse_sites import LINEAR
from qpass.graph.nodes import Declined

_LONGEST_TABLE = 2**18
_POSITIONS_AT_ONCE = 4096


class Rotary(NamedTuple):
    cos: Tensor  # [positions, pairs]. A head's channels after those pairs are not turned.
    sin: Tensor
    interleaved: bool  # A pair is two neighbours, and not one from each half.

    def turn(self, heads: Tensor, positions: Tensor) -> Tensor:
        first, second = _halves(self.cos.shape[1], self.interleaved)
        cos, sin, turned = self.cos[positions][:, None], self.sin[positions][:, None], heads.clone()
        turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
        turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
        return turned


def _halves(pairs: int, interleaved: bool) -> tuple[slice, slice]:
    return (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))


class RotaryProbe:
    def __init__(self, program: ExportedProgram, context_length: int | None) -> None:
        tensors = program.state_dict | program.constants
        self._constants = {
            spec.arg.name: tensors.get(spec.target or "") for spec in program.graph_signature.input_specs
        }
        self._interpreter, self._length = fx.Interpreter(program.graph_module), context_length or 0
        self._known: list[Rotary | None] = [None]

    def explain(
        self, query: fx.Node, key: fx.Node, value: fx.Node, positions: fx.Node
    ) -> tuple[fx.Node, Rotary | None] | None:
        """The product that is these three side by side, and what turns the first two. None if there is more."""
        product = value
        while product.target is not LINEAR and product.all_input_nodes:
            product = product.all_input_nodes[0]
        shapes = [node.meta["val"].shape for node in (query, key, value)]
        widths, size = [shape[1] * shape[3] for shape in shapes], shapes[0][3]
        if product.target is not LINEAR or product.args[3] - product.args[2] != sum(widths):  # type: ignore[operator]
            return None

        def run(rows: Tensor, at: Tensor, *nodes: fx.Node) -> list[Tensor]:
            rows = rows.flatten(0, 1) if len(product.meta["val"].shape) == 2 else rows
            return self._evaluate(nodes, {product: rows, positions: at}, positions)

        # Large values and far positions, since some models clip the one or scale by the other.
        generator = torch.Generator().manual_seed(0)
        rows = 1000 * torch.randn(2, 16, sum(widths), generator=generator)
        at = torch.linspace(0, max(self._length - 1, 31), 32).long().view(2, 16)
        plain = [part.unflatten(2, (-1, size)).transpose(1, 2) for part in rows.split(widths, 2)]
        try:
            actual = run(rows, at, query, key, value)
        except Declined:
            return None

        def fits(rotary: Rotary | None, at: Tensor = at) -> bool:
            turned = [rotary.turn(heads, at) if rotary else heads for heads in plain[:2]]
            return all(torch.allclose(*pair, atol=0.01) for pair in zip(actual, (*turned, plain[2]), strict=True))

        def measured(pairs: int, interleaved: bool, where: Tensor) -> Rotary:
            first, second = _halves(pairs, interleaved)
            unit = torch.zeros(sum(widths) // size, size)
            unit[:, first] = 1
            parts = where.split(_POSITIONS_AT_ONCE)
            table = torch.cat(
                [run(unit.flatten().expand(1, len(at), -1), at[None], key)[0][0, 0].clone() for at in parts]
            )
            return Rotary(table[:, first], table[:, second], interleaved)

        for rotary in self._known:
            if fits(rotary):
                return product, rotary
        pairs = int((actual[1] != plain[1]).flatten(0, 2).any(0).sum()) // 2
        # onnxruntime's limits.
        if 32 <= self._length <= _LONGEST_TABLE and size % 16 == 0 and pairs and pairs % 8 == 0:
            for interleaved in (False, True):
                if fits(measured(pairs, interleaved, at.flatten()), torch.arange(32).view(2, 16)):
                    self._known.append(measured(pairs, interleaved, torch.arange(self._length)))
                    return product, self._known[-1]
        return None

    def _evaluate(self, nodes: tuple[fx.Node, ...], values: dict[fx.Node, Any], positions: fx.Node) -> list[Tensor]:
        """Raises `Declined` if they need an input of the model's, beyond the values given."""
        symbols = (size.node.expr for size in positions.meta["val"].shape)
        sizes = dict(zip(symbols, values[positions].shape, strict=True))

        def compute(node: fx.Node) -> Any:
            known = node.meta.get("val")
            if isinstance(known, torch.SymInt) and (size := known.node.expr.subs(sizes)).is_Integer:
                return int(size)
            if node.op == "placeholder" and self._constants[node.name] is not None:
                return self._constants[node.name]
            if node.op == "placeholder" or getattr(node.target, "namespace", None) == "qpass":
                raise Declined
            self._interpreter.env = {source: value_of(source) for source in node.all_input_nodes}
            return self._interpreter.run_node(node)

        def value_of(node: fx.Node) -> Any:
            if node not in values:
                values[node] = compute(node)
            return values[node]

        return list(map(value_of, nodes))
