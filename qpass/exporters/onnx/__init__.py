"""The ONNX exporter: `torch.export`, one product a site, then QDQ nodes in place of each qpass operator."""

import os
from pathlib import Path

import torch
from torch import nn

from qpass.backend.fuse_sites import fuse_sites
from qpass.exporters.trace import trace
from qpass.graph.adapter import Adapter, Call
from qpass.nn import PackedStore, QuantizedWeight
from qpass.numerics import groups

try:
    from qpass.exporters.onnx.convert import convert
    from qpass.exporters.onnx.files import save
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ONNX export needs {error.name}: install qpass with its 'onnx' extra", name=error.name
    ) from error


def export(model: nn.Module, path: str | os.PathLike[str], example: Call | None, adapter: Adapter) -> None:
    destination = Path(path)
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder. Give the name of a file, such as model.onnx")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"The folder {destination.parent} does not exist")
    _require_onnx_form(model)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        traced = trace(model, example, adapter)
        fuse_sites(traced.program.graph)
        traced.program.graph_module.recompile()
        try:
            converted = convert(traced)
        except torch.onnx.OnnxExporterError as error:
            raise ValueError(f"This model has no ONNX form: {_first_cause(error)}") from error
    save(converted, destination)


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


def _require_onnx_form(model: nn.Module) -> None:
    stores = [module for module in model.modules() if isinstance(module, PackedStore)]
    if not stores:
        raise ValueError("This model has no quantized layer. Pass it through qpass.quantize, or use torch.onnx.export")
    if any(store.codes.is_floating_point() for store in stores):
        raise ValueError("This model's recipe has weight_bits=None, so it has no integer weights to export")
    for site in (store.operands() for store in stores):
        if site.groups is not None and site.groups.dtype != groups.NARROW:
            raise ValueError("This model's groups have 8-bit steps, which have no ONNX form. Use 'w4a8' or 'w8a8'")
        if site.input_bits not in (0, 8) or site.input_clip is not None:
            raise ValueError("Activations that are clipped or under 8 bits have no ONNX form. Use 'w4a8' or 'w8a8'")
    for prefix, module in model.named_modules():
        for name, weight in vars(module).items():
            if isinstance(weight, QuantizedWeight) and weight.experts:
                layer = f"{prefix}.{name}".lstrip(".")
                raise ValueError(f"{layer} is a stack of experts, which ONNX export cannot express")
