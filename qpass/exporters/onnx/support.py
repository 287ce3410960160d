"""Refuse formats that have no fast form in onnxruntime, and name those whose form is not their best."""

from torch import nn

from qpass.exporters.onnx import blocked
from qpass.nn import PackedStore, QuantizedWeight
from qpass.numerics import groups

_NEAREST = "Use 'w4a8' or 'w8a8'"


def review_formats(model: nn.Module, standard_only: bool) -> list[str]:
    """Returns notes for the report."""
    sites = [module.operands() for module in model.modules() if isinstance(module, PackedStore)]
    if not sites:
        raise ValueError("This model has no quantized layer. Pass it through qpass.quantize, or use torch.onnx.export")
    if any(site.codes.is_floating_point() for site in sites):
        raise ValueError("This model's recipe has weight_bits=None, so it has no integer weights to export")
    if any(site.input_bits not in (0, 8) or site.input_clip is not None for site in sites):
        raise ValueError(f"Activations that are clipped or under 8 bits have no ONNX form. {_NEAREST}")
    for prefix, module in model.named_modules():
        for name, weight in vars(module).items():
            if isinstance(weight, QuantizedWeight) and weight.experts:
                layer = f"{prefix}.{name}".lstrip(".")
                raise ValueError(f"{layer} is a stack of experts, which ONNX export cannot express")
    notes = []
    if widened := [site.groups for site in sites if site.groups is not None and not blocked.fits(site)]:
        if any(words.dtype != groups.NARROW for words in widened):
            raise ValueError(
                f"Groups with 8-bit steps have an ONNX form only up to 4 bits, and not if static. {_NEAREST}"
            )
        notes.append(
            f"{len(widened)} weights take a byte for each code. To stay packed, they need activations that are "
            "not static, and step_bits=8, which target='onnx' gives the 4-bit presets."
        )
    if standard_only and any(map(blocked.keeps_input_float, sites)):
        notes.append(
            "onnxruntime will round these activations to 8 bits, unless its session sets "
            f"session.qdq_matmulnbits_accuracy_level to {blocked.FLOAT_INPUT}."
        )
    return notes
