"""torchao's W8A8: a scale for each token and each output, and no data."""

from collections.abc import Collection

from torch import nn

from bench.models import require_linear_layers


def quantize(model: nn.Module, skip: Collection[str] = ()) -> nn.Module:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    def is_wanted(module: nn.Module, name: str) -> bool:
        return isinstance(module, nn.Linear) and name not in skip

    require_linear_layers(model)
    quantize_(model, Int8DynamicActivationInt8WeightConfig(), filter_fn=is_wanted)
    return model
