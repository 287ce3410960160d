"""The calls that write a model for another runtime."""

import os
from typing import TYPE_CHECKING, Any

from torch import nn

from qpass.api.arguments import example_from
from qpass.graph.setup import uncompiled
from qpass.integrations import adapter_for

if TYPE_CHECKING:
    from qpass.exporters.onnx.report import OnnxReport


def export_onnx(
    model: nn.Module,
    path: str | os.PathLike[str],
    example_inputs: Any = None,
    *,
    tokenizer: Any = None,
    kv_cache: bool = True,
    standard_only: bool = False,
) -> "OnnxReport":
    """Write a quantized model as an ONNX graph, checked in onnxruntime. After an error, every file is as it was.

    Args:
        path: the file to write, or a folder for `model.onnx`. Weights above 2 GB go beside it, in `<file>.data`.
        example_inputs: one small batch to trace, where none can be inferred.
        tokenizer: to write beside a language model. By default, the one that came with it.
        kv_cache: give a language model its cache as inputs and outputs, and the files that clients generate from.
        standard_only: use none of onnxruntime's own operators.
    """
    from qpass.exporters.onnx import export  # Its libraries are an extra.

    model = uncompiled(model)
    adapter = adapter_for(model)
    return export(
        model, path, example_from(example_inputs, model, adapter), adapter, tokenizer, kv_cache, standard_only
    )
