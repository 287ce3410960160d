"""Attention over a cache, as one operator that becomes onnxruntime's GroupQueryAttention."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, fx

from qpass.backend.fuse_sites import LINEAR
from qpass.exporters.onnx.nodes import constant, onnxruntime_node, op
from qpass.exporters.onnx.rotary import Rotary, RotaryProbe
from qpass.exporters.trace import Traced
from qpass.graph.nodes import Declined, name_of


@torch.library.custom_op("qpass::cached_attention", mutates_args=())
def cached_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor,
    past_value: Tensor,
    last: Tensor,
    bound: Tensor,
    count: Tensor,
    positions: Tensor,
    capacity: int,
    scale: float,
    window: int,
    softcap: float,
    rotary: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """A row's first `count` tokens join its cache, which then ends at `last`. `bound` is `capacity` as a tensor.

    In a rewritten graph, `query` may be the whole projection, with no `key` or `value`. That form is only translated.
    """
    assert key is not None and value is not None
    rows, columns = (torch.arange(query.shape[2]) < count[:, None]).nonzero(as_tuple=True)
    keys, values = (F.pad(past, (0, 0, 0, capacity - past.shape[2])) for past in (past_key, past_value))
    for held, new in ((keys, key), (values, value)):
        held[rows, :, positions[rows, columns]] = new[rows, :, columns]
    sharing = query.shape[1] // key.shape[1]
    scores = query @ keys.repeat_interleave(sharing, 1).mT * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    distance = positions[:, None, :, None] - torch.arange(capacity)
    weights = scores.where((distance >= 0) & (distance < (window if window > 0 else capacity)), -torch.inf).softmax(-1)
    return (weights @ values.repeat_interleave(sharing, 1)).transpose(1, 2).flatten(2), keys, values


_OPERATOR = torch.ops.qpass.cached_attention.default


@cached_attention.register_fake
def _(query: Tensor, key: Tensor | None, value: Any, past: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length), (_, heads, _, size), capacity = rest[4].shape, past.shape, rest[5]
    width = query.shape[-1] - 2 * heads * size if key is None else query.shape[1] * size
    present = [past.new_empty(batch, heads, capacity, size) for _ in range(2)]
    return query.new_empty(batch, length, width), present[0], present[1]


def absorb_projections(traced: Traced, context_length: int | None) -> list[Rotary]:
    """Hand each attention its site's whole product, where the way there only splits heads and turns them.

    Returns the rotary tables, which the operators then name by index.
    """
    graph, probe = traced.program.graph, RotaryProbe(traced.program, context_length)
    tables: list[Rotary] = []
    for node in graph.find_nodes(op="call_function", target=_OPERATOR):
        arguments: Any = node.args
        if _counts_tokens(arguments[:2], arguments[8]):
            raise Declined("it numbers its tokens by itself, and would need the cache's length for that")
        if found := probe.explain(*arguments[:3], *arguments[8:9]):
            product, rotary = found
            tables += [rotary] if rotary and not any(rotary is known for known in tables) else []
            index = next((index for index, known in enumerate(tables) if known is rotary), -1)
            node.args = (product, None, None, *arguments[3:13], index)
    graph.eliminate_dead_code(lambda node: node.is_impure() and "assert" not in str(node.target))
    return tables


def _counts_tokens(nodes: Sequence[fx.Node], positions: fx.Node) -> bool:
    """Whether, since their projections, they meet a range over the new tokens that is not `positions`."""
    waiting, seen = list(nodes), {positions}
    while waiting:
        node = waiting.pop()
        if name_of(node) == "arange" and node.all_input_nodes:
            return True
        if node not in seen and node.target not in (LINEAR, _OPERATOR):
            seen.add(node)
            waiting += node.all_input_nodes
    return False


def translations(tables: list[Rotary]) -> dict[Any, Callable[..., Any]]:
    def attention(*arguments: Any) -> Any:
        query, key, value, past_key, past_value, last, bound, count, positions, _, scale, window, softcap, *rest = (
            arguments
        )
        _, key_heads, _, size = past_key.shape
        if key is None:
            heads = query.shape[-1] // size - 2 * key_heads
            if len(query.shape) == 2:
                query = op.Reshape(query, op.Concat(op.Shape(positions), constant(torch.tensor([-1])), axis=0))
        else:
            heads = query.shape[1]
            query, key, value = map(_tokens_first, (query, key, value))
        rotary = tables[rest[0]] if rest and rest[0] >= 0 else None
        turns = (constant(rotary.cos), constant(rotary.sin)) if rotary else (None, None)
        return onnxruntime_node(
            "GroupQueryAttention",
            [query, key, value, past_key, past_value, last, bound, *turns, *[None] * 7, count],
            outputs=3,
            num_heads=heads,
            kv_num_heads=key_heads,
            scale=float(scale),
            local_window_size=window,
            softcap=float(softcap),
            do_rotary=int(rotary is not None),
            rotary_interleaved=int(rotary is not None and rotary.interleaved),
        )

    return {_OPERATOR: attention}


def _tokens_first(heads: ir.Value) -> ir.Value:
    return op.Reshape(op.Transpose(heads, perm=[0, 2, 1, 3]), [0, 0, -1])
