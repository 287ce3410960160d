"""All that knows another library's models. Each adapter is imported only for a model of its library."""

from torch import nn

from qpass.graph.adapter import Adapter


def adapter_for(model: nn.Module) -> Adapter:
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "transformers" in packages and hasattr(model, "main_input_name"):
        from qpass.integrations.transformers import TransformersAdapter

        return TransformersAdapter()
    if "timm" in packages:
        from qpass.integrations.timm import TimmAdapter

        return TimmAdapter()
    return Adapter()
