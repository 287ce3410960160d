"""Language models exported to ONNX, without a KV cache, and run in onnxruntime."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import qpass


class Session(nn.Module):
    """From tokens to every position's logits. `write` puts the graph at the path that it is given."""

    def __init__(self, write: Callable[[Path], object]) -> None:
        import onnxruntime

        super().__init__()
        # Kept for as long as the session, which maps the weights' file.
        self.folder = tempfile.TemporaryDirectory()
        path = Path(self.folder.name, "model.onnx")
        write(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self.session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def forward(self, input_ids: Tensor) -> Tensor:
        inputs = {"input_ids": input_ids.numpy(), "attention_mask": torch.ones_like(input_ids).numpy()}
        return torch.from_numpy(self.session.run(["logits"], inputs)[0])


def from_float(model: nn.Module) -> Session:
    return Session(lambda path: _export_float(model, path))


def from_qpass(model: nn.Module, preset: str, calibration: list[Tensor] | None = None) -> Session:
    quantized = qpass.quantize(model, preset, calibration=calibration, target="onnx", inplace=True)
    return Session(lambda path: qpass.export_onnx(quantized, path))


def from_quantize_dynamic(model: nn.Module) -> Session:
    from onnxruntime import quantization

    def write(path: Path) -> None:
        exported, folded = path.with_stem("float"), path.with_stem("folded")
        _export_float(model, exported)
        # This folds the transposes of large weights, whose products the quantizer would leave in float.
        quantization.quant_pre_process(exported, folded, skip_symbolic_shape=True, save_as_external_data=True)
        quantization.quantize_dynamic(folded, path, use_external_data_format=True)

    return Session(write)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def _export_float(model: nn.Module, path: Path) -> None:
    tokens = torch.ones(2, 7, dtype=torch.long)
    axes = {0: "batch", 1: "tokens"}
    torch.onnx.export(
        _Logits(model).eval(),
        (tokens, tokens.clone()),
        path,
        output_names=["logits"],
        dynamic_shapes=(axes, axes),
        verbose=False,
    )
