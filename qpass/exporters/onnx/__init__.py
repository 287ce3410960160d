"""The ONNX exporter: choose an interface, trace it, translate it, check it in onnxruntime, and only then write it."""

import os
import warnings
from typing import Any

import torch
from torch import nn

from qpass.evidence.summary import has_record, summarize
from qpass.exporters.inputs import call_to_trace
from qpass.exporters.interface import Interface, WholeCall
from qpass.exporters.trace import trace
from qpass.graph.adapter import Adapter, Call
from qpass.graph.decoder import Decoder
from qpass.graph.setup import private_copy

try:
    import onnx_ir as ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    from qpass.exporters.onnx import files
    from qpass.exporters.onnx.cached import Cached, FusedCached
    from qpass.exporters.onnx.check import check_file, check_interface
    from qpass.exporters.onnx.convert import convert
    from qpass.exporters.onnx.genai import write_client_files
    from qpass.exporters.onnx.report import OnnxReport, label_products, read_products
    from qpass.exporters.onnx.support import review_formats
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ONNX export needs {error.name}: install qpass with its 'onnx' extra", name=error.name
    ) from error


def export(
    model: nn.Module,
    destination: str | os.PathLike[str],
    example: Call | None,
    adapter: Adapter,
    tokenizer: Any,
    kv_cache: bool,
    standard_only: bool,
) -> OnnxReport:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer= takes a tokenizer of transformers, not a {type(tokenizer).__name__}")
    path, notes = files.model_path(destination), review_formats(model, standard_only)
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        twin = private_copy(model).to("cpu", torch.float32)
        decoder = adapter.decoder(twin, example) if kv_cache else None
        interface, graph, note = _best_form(twin, example, adapter, decoder, standard_only)
        notes += [note] if note else []
        labels = label_products(graph, summarize(model).layers if has_record(model) else {})
        ClearMetadataAndDocStringPass()(graph)  # It has stack traces, with the user's paths.
        with files.staging(path) as (staged, scratch):
            if isinstance(interface, Cached):
                notes += write_client_files(interface, staged / path.name, tokenizer)
            elif tokenizer is not None:
                notes.append("The tokenizer is not written, as the graph has no cache for a client to generate with.")
            earlier = files.companions_of(path)
            if spared := files.spare_other_files(staged, path, earlier):
                notes.append(f"Not written, as files from elsewhere have their names: {', '.join(spared)}.")
            files.save(graph, staged / path.name)
            del graph
            error, optimized, doubts = check_file(staged / path.name, interface, scratch)
            integer, floats = read_products(optimized, labels)
            if slow := [product.layer for product in floats if product.is_slow]:
                warnings.warn(
                    f"onnxruntime will decode these weights on every run, which is slow: {slow}", stacklevel=3
                )
            return OnnxReport(files.commit(staged, scratch, path, earlier), error, integer, floats, (*notes, *doubts))


def _best_form(
    model: nn.Module,
    example: Call | None,
    adapter: Adapter,
    decoder: Decoder | None,
    standard_only: bool,
) -> tuple[Interface, ir.Model, str | None]:
    """With a note, if the model does not fit a better one."""
    losses: dict[type[Cached], str] = {FusedCached: "Attention is not fused", Cached: "No KV cache"}
    note = None
    for kind, loss in list(losses.items())[standard_only:] if decoder else ():
        try:
            assert decoder is not None
            cached = kind(model, decoder)
            check_interface(cached)
            return cached, convert(trace(cached), standard_only), note
        except Exception as refusal:  # A model's own code may raise anything at a call that it was not written for.
            cause = str(refusal).strip().partition("\n")[0]
            note = f"{loss}: {cause.rstrip('.')}."
    whole = WholeCall(model, call_to_trace(model, example, adapter))
    return whole, convert(trace(whole), standard_only), note
