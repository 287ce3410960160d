"""torch's fused attention layers, spelled out, so that their products can run on codes.

In inference, a float `nn.MultiheadAttention` or `nn.TransformerEncoderLayer` is one opaque operator.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PADDING_MASK, _MASK_FOR_EACH_HEAD = 1, 2


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Tensor,
    out_weight: Any,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    if mask is not None and mask_type == _MASK_FOR_EACH_HEAD:
        mask = mask.flatten(0, 1)
    masks: Any = {"key_padding_mask" if mask_type == _PADDING_MASK else "attn_mask": mask}
    rows = query.transpose(0, 1)  # torch takes this path only for self-attention.
    result, weights = F.multi_head_attention_forward(
        *(rows, rows, rows, width, heads, in_weight, in_bias, None, None, False, 0.0, out_weight, out_bias),
        training=False,
        need_weights=need_weights,
        average_attn_weights=average_attn_weights,
        **masks,
    )
    return result.transpose(0, 1).contiguous(), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, epsilon) = rest[:4], rest[4:7]
    first_norm, second_norm, widen, narrow = rest[7:9], rest[9:11], rest[11:13], rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *widen)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), *narrow)

    for branch, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + branch(F.layer_norm(x, (width,), weight, bias, epsilon))
        else:
            x = F.layer_norm(x + branch(x), (width,), weight, bias, epsilon)
    return x


SPELLED_OUT: dict[Any, Callable[..., Any]] = {
    torch._native_multi_head_attention: _attention,
    torch._transformer_encoder_layer_fwd: _encoder_layer,
}
