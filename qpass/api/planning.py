"""`plan`: memory before any weight is loaded."""

from typing import Any

import torch

from qpass.evidence.plan import Plan, make_plan
from qpass.recipe import Recipe


def plan(
    config: Any = None,
    recipe: str | Recipe | None = None,
    *,
    bits: float | None = None,
    dtype: torch.dtype | None = None,
    batch: int = 1,
    tokens: int | None = None,
    kv_bits: float | None = None,
    parameters: float | None = None,
    layers: int | None = None,
    kv_heads: int | None = None,
    head_size: int | None = None,
    trust_remote_code: bool = False,
) -> Plan:
    """The memory of weights and KV cache, from a config or from plain numbers. docs/plan.md explains each."""
    outline = None
    if config is not None:
        from qpass.integrations.shapes import TransformersOutline  # Its library is an extra.

        outline = TransformersOutline(config, trust_remote_code)
    sizes = {"parameters": parameters, "layers": layers, "kv_heads": kv_heads, "head_size": head_size}
    return make_plan(outline, recipe, bits=bits, dtype=dtype, batch=batch, tokens=tokens, kv_bits=kv_bits, **sizes)
