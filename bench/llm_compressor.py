"""llm-compressor's recipes. It pins its own transformers, so it runs in an environment of its own."""

from typing import Literal
from unittest import mock

from torch import Tensor, nn
from torch.utils.data import DataLoader

from bench.models import HEAD, require_linear_layers

Method = Literal["no data", "SmoothQuant + GPTQ", "static", "w4a16 nearest", "w4a16 GPTQ", "w4a16 AWQ"]
# From its own W8A8 example.
SMOOTHING = 0.8
HADAMARD_WIDTH = 64
# Its groups must divide every width, so its usual 128 does not fit this model.
GROUP_SIZE = 64


def quantize(model: nn.Module, windows: list[Tensor], method: Method, hadamard: bool) -> nn.Module:
    from llmcompressor import oneshot

    require_linear_layers(model)
    samples = [{"input_ids": window, "attention_mask": window.new_ones(window.shape)} for window in windows]
    data = {} if method in ("no data", "w4a16 nearest") else {"dataset": DataLoader(samples, batch_size=None)}
    # Its AWQ pins memory, which fails without a GPU and changes no value.
    with mock.patch.object(Tensor, "pin_memory", lambda tensor: tensor):
        return oneshot(model=model, recipe=_recipe(method, hadamard), **data)


def _recipe(method: Method, hadamard: bool) -> list:
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.transform import AWQModifier, QuIPModifier, SmoothQuantModifier

    scheme = preset_name_to_scheme("W8A8", ["Linear"])
    if method == "static":
        scheme.input_activations = QuantizationArgs(num_bits=8, strategy="tensor", symmetric=False, dynamic=False)
    if method.startswith("w4a16"):
        scheme = preset_name_to_scheme("W4A16_ASYM", ["Linear"])
        scheme.weights.group_size = GROUP_SIZE
    layers = {"config_groups": {"linear": scheme}, "ignore": [HEAD]}
    rotation = QuIPModifier(rotations=["v"], transform_type="hadamard", transform_block_size=HADAMARD_WIDTH)
    rotations = [rotation] if hadamard else []
    if method in ("no data", "w4a16 nearest"):
        return [*rotations, QuantizationModifier(**layers)]
    if method == "w4a16 GPTQ":
        return [*rotations, GPTQModifier(**layers)]
    if method == "w4a16 AWQ":
        return [AWQModifier(), *rotations, QuantizationModifier(**layers)]
    return [SmoothQuantModifier(smoothing_strength=SMOOTHING), *rotations, GPTQModifier(**layers)]
