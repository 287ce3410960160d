"""Hold a graph to the PyTorch model that it came from."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir
import onnxruntime
import torch
from torch import Tensor, nn

from qpass.exporters.interface import Interface
from qpass.exporters.onnx import blocked
from qpass.graph.nodes import Declined
from qpass.nn import PackedStore, UnsignedStore

# Two runtimes' floats differ in the last bit, which moves codes, until results differ by the rounding's noise.
_NOISE_MARGIN, _LEAST_TOLERANCE = 3, 0.05
_FLOAT_TOLERANCE = 2e-3


class Checked(NamedTuple):
    error: float | None
    optimized: ir.Model
    notes: list[str]


def check_interface(interface: Interface) -> None:
    """With activations left float there is no noise for a wrong mask or position to hide in."""
    with _float_activations(interface.model):
        if not _distance(interface.trial(interface.run), interface.expected()) <= _FLOAT_TOLERANCE:
            raise Declined("it gives other logits that way")


def check_file(path: Path, interface: Interface, scratch: Path) -> Checked:
    onnx.checker.check_model(path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4
    # The level above only changes layouts, and drops the nodes' names.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(scratch / "optimized.onnx")
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "optimized.data")
    if any(blocked.keeps_input_float(store.operands()) for store in _stores(interface.model)):
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", str(blocked.FLOAT_INPUT))

    def run(inputs: dict[str, Tensor]) -> list[Tensor]:
        feed = {name: tensor.contiguous().numpy() for name, tensor in inputs.items()}
        return [torch.from_numpy(result) for result in session.run(None, feed)]

    try:
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        actual = interface.trial(run)
    except Exception as failure:
        raise ValueError(f"onnxruntime cannot run this model's graph: {failure}") from failure
    expected, optimized = interface.expected(), ir.load(options.optimized_model_filepath)
    if not any(result.is_floating_point() and result.isfinite().any() for result in expected):
        return Checked(None, optimized, [])
    with _float_activations(interface.model):
        noise = _distance(interface.expected(), expected)
    if (error := _distance(actual, expected)) <= max(_LEAST_TOLERANCE, _NOISE_MARGIN * noise):
        return Checked(error, optimized, [])
    verdict = f"In onnxruntime, this model's graph gives results {error:.0%} from the PyTorch model's"
    if math.isinf(error) or not any(isinstance(store, UnsignedStore) for store in _stores(interface.model)):
        raise ValueError(verdict)
    # Only the graph rounds convolutions' results, so on made-up input a right one can differ by any amount.
    advice = "An example that is unlike the calibration data can cause that: pass a real sample as example_inputs=."
    return Checked(error, optimized, [f"{verdict}. {advice}"])


def _distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    """The largest relative error of a float output. Rounding may change any other, such as a choice of indices."""
    errors = [0.0]
    for result, wanted in zip(actual, expected, strict=True):
        if wanted.is_floating_point():
            if result.shape != wanted.shape:
                return math.inf
            result, wanted = (tensor[wanted.isfinite()].double() for tensor in (result, wanted))
            errors.append(((result - wanted).norm() / wanted.norm().clamp(min=1e-30)).nan_to_num(math.inf).item())
    return max(errors)


def _stores(model: nn.Module) -> list[PackedStore]:
    return [module for module in model.modules() if isinstance(module, PackedStore)]


@contextlib.contextmanager
def _float_activations(model: nn.Module) -> Iterator[None]:
    forms = {store: store.form for store in _stores(model)}
    try:
        for store in forms:
            store.form = store.operands()._replace(input_bits=0)[-len(store.form) :]
        yield
    finally:
        for store, form in forms.items():
            store.form = form
