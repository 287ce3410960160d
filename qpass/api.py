"""The public calls. They pick an adapter and join what is below."""

import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from qpass import pipeline
from qpass.evidence.evaluate import Evaluation, compare
from qpass.evidence.summary import Summary, attach_record, stored_bytes, summarize
from qpass.exporters.inputs import remember_inputs
from qpass.graph.adapter import Adapter, Call
from qpass.graph.batches import as_call, calls_from
from qpass.graph.setup import private_copy, start_program
from qpass.integrations import adapter_for
from qpass.recipe import Recipe, Target, resolve

if TYPE_CHECKING:
    from qpass.exporters.onnx.report import OnnxReport

Model = TypeVar("Model", bound=nn.Module)


def quantize(
    model: Model,
    recipe: str | Recipe = "w8a8",
    *,
    calibration: Iterable[Any] | None = None,
    tokenizer: Any = None,
    example_inputs: Any = None,
    skip: Iterable[str] = (),
    target: Target = "torch",
    device: torch.device | str | None = None,
    inplace: bool = False,
) -> Model:
    """A model of the same class whose weight products run on packed integer codes.

    Args:
        recipe: a preset's name ("w8a8", "w8a8-static", "w8a16", "w4a16", "w4a8", "w4a4") or a `Recipe`.
        calibration: batches of what the model takes; or strings or chat conversations, with `tokenizer`;
            or "self", for a language model to write its own.
        example_inputs: one small batch to trace, where none can be inferred.
        skip: module names or globs to leave in float.
        target: where the model will run.
        device: where to calibrate. The result lies where the model did.
        inplace: change `model` itself and not a copy. After an error it is as it was.
    """
    model = _uncompiled(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("A TorchScript module cannot be quantized. Start from the Python model")
    adapter = adapter_for(model)
    recipe = resolve(recipe, target, has_data=calibration is not None, knows_paths=adapter.knows_paths(model))
    data = functools.partial(_calibration_data, calibration, adapter, tokenizer)
    example = _example(example_inputs, model, adapter)
    patterns = [skip] if isinstance(skip, str) else list(skip)
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        place = None if device is None else torch.device(device)
        program = start_program(model, adapter, recipe, example, data, patterns, place)
        result: Any = model if inplace else private_copy(model, shares_weights=True)
        float_bytes = stored_bytes(model)
        pipeline.run(program, result)
    attach_record(program, result, float_bytes)
    remember_inputs(result, program.example)
    adapter.finish(result)
    return result


def summary(model: nn.Module) -> Summary:
    """Each layer's format, rewrites and kernel, or why it has none. A string, with the same facts as attributes."""
    return summarize(_uncompiled(model))


def evaluate(
    model: nn.Module, reference: nn.Module | None = None, *, data: Iterable[Any], tokenizer: Any = None
) -> Evaluation:
    """Perplexity; with a `reference`, also KL divergence and top-1 agreement. Padding is not scored."""
    plain = _uncompiled(model)
    adapter = adapter_for(plain)
    return compare(model, reference, calls_from(data, "data", plain, adapter, tokenizer), adapter)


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

    model = _uncompiled(model)
    adapter = adapter_for(model)
    return export(model, path, _example(example_inputs, model, adapter), adapter, tokenizer, kv_cache, standard_only)


def _calibration_data(calibration: Any, adapter: Adapter, tokenizer: Any, model: nn.Module) -> list[Call]:
    if isinstance(calibration, str) and calibration == "self":
        return adapter.own_samples(model, tokenizer)
    return [] if calibration is None else calls_from(calibration, "calibration", model, adapter, tokenizer)


def _example(example_inputs: Any, model: nn.Module, adapter: Adapter) -> Call | None:
    return None if example_inputs is None else adapter.prepare(model, as_call(example_inputs, "example_inputs", model))


def _uncompiled(model: Model) -> Model:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, not a {type(model).__name__}")
    return getattr(model, "_orig_mod", model)
