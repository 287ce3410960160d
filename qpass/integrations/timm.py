"""timm's image models."""

from typing import Any

import torch
from torch import nn

from qpass.graph.adapter import Adapter, Call


class TimmAdapter(Adapter):
    def example(self, model: Any) -> Call:
        image = torch.randn(1, *model.pretrained_cfg["input_size"], generator=torch.Generator().manual_seed(0))
        return Call((image.to(next(model.parameters()).dtype),), {})

    def heads(self, model: Any) -> list[nn.Parameter]:
        return [module.weight for module in model.modules() if isinstance(module, nn.Linear)][-1:]  # type: ignore[return-value]
