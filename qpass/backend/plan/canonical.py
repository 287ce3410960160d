"""Rewrites that leave attention and norms as single nodes, with nothing copied for them."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from qpass.backend.aten import writes
from qpass.backend.plan.views import same, size_of

aten = torch.ops.aten


def canonicalize(graph: fx.Graph) -> None:
    # Between two nodes with the same count, no tensor changes.
    epochs, count = {}, 0
    for node in graph.nodes:
        epochs[node] = count = count + writes(node)
    for node in list(graph.nodes):
        if node.target is aten.native_layer_norm.default:
            _replace_first_result(node, F.layer_norm, node.args, {})
        elif node.target is aten._scaled_dot_product_flash_attention_for_cpu.default:
            _plain_attention(node, epochs)


def _replace_first_result(node: fx.Node, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Where the other results, which serve gradients, are not used."""
    if all(user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users):
        node.target, node.args, node.kwargs, node.meta["val"] = function, arguments, options, node.meta["val"][0]
        for user in list(node.users):
            user.replace_all_uses_with(node)
            node.graph.erase_node(user)


def _plain_attention(node: fx.Node, epochs: dict[fx.Node, int]) -> None:
    """With the boolean mask and the shared heads that the model began with."""
    given: Any = node.normalized_arguments(torch.nn.Module(), normalize_to_only_use_kwargs=True)
    query, key, value, dropout, is_causal, mask, scale = given.kwargs.values()
    if dropout:
        return
    if mask and mask.target is aten.where.self and epochs[mask] == epochs[node]:
        allowed, *choices = mask.args
        numbers = [choice.args[0] for choice in choices if choice.target is aten.scalar_tensor.default]
        mask = allowed if numbers == [0, -torch.inf] else mask
    shared = [_before_repeat(each, epochs, epochs[node]) for each in (key, value)]
    if all(shared) and same(*(_shape(each)[1] for each in shared)):
        key, value = shared
    options = {"attn_mask": mask, "is_causal": is_causal, "scale": scale, "enable_gqa": True}
    _replace_first_result(node, F.scaled_dot_product_attention, (query, key, value), options)


def _before_repeat(repeated: Any, epochs: dict[fx.Node, int], epoch: int) -> Any:
    """The tensor whose heads were each repeated to make this one; or None."""
    chain = [repeated]
    for target in (aten._unsafe_view.default, aten.clone.default, aten.expand.default, aten.unsqueeze.default):
        if chain[-1].target is not target:
            return None
        chain.append(chain[-1].args[0])
    copy, source = chain[1], chain[-1]
    if epochs[copy] != epoch or len(_shape(source)) != 4 or len(_shape(copy)) != 5 or chain[-2].args[1] != 2:
        return None
    (batch, heads, *rest), copies = _shape(source), _shape(copy)[2]
    is_repeat = _shape(copy) == [batch, heads, copies, *rest] and _shape(repeated) == [batch, heads * copies, *rest]
    return source if is_repeat else None


def _shape(node: fx.Node) -> list[Any]:
    return [size_of(size) for size in node.meta["val"].shape]
