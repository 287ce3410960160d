"""Replay a trace with the products of the sites that are rounded so far, on their real kernels."""

import functools
from typing import Any

import torch
from torch import fx

from qpass import ops
from qpass.graph.program import Program, Site
from qpass.graph.replay import Step, ValueOf
from qpass.kernels.operands import Operands

_SITES_KEPT_READY = 4


class RoundedProducts:
    """Products by a slice of a weight, or by an expert, stay float."""

    def __init__(self, program: Program) -> None:
        self._products = {
            product.node: (site, product)
            for site in program.sites
            for products in site.products.values()
            for product in products
            if product.is_whole
            and (product.bias is None or product.bias.meta["shape"] == product.node.meta["shape"][-1:])
        }
        self._ready = functools.lru_cache(_SITES_KEPT_READY)(_ready)

    def around(self, step: Step) -> Step:
        def rounded_step(node: fx.Node, value_of: ValueOf) -> Any:
            site, product = self._products.get(node, (None, None))
            if site is None or product is None or site.rounded is None:
                return step(node, value_of)
            device = site.transform.multiplier.device
            bias = None if product.bias is None else value_of(product.bias).to(device)
            rows = site.rows_of(product.weight)
            return ops.linear(
                value_of(product.input).to(device), bias, rows.start, rows.stop, self._ready(site, device)
            )

        return rounded_step


def _ready(site: Site, device: torch.device) -> Operands:
    assert site.rounded is not None
    operands = site.rounded.to(device)
    if site.recipe.has_fine_input and operands.block > 1 and site.recipe.step_bits == 4:
        operands = operands._replace(input_bits=8)  # Twice as fast as float, and beside such weights, as good.
    return ops.laid_out(operands)
