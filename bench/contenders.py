"""The rows of the speed table. Every quantized one has its head quantized too."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

import qpass
from bench import models, onnx_models, torchao_w8a8
from bench.llama_cpp_q8 import LlamaCpp
from bench.runners import Compiled, Eager, Onnx, Runner, frozen


def random_tokens(length: int, seed: int = 0) -> Tensor:
    return torch.randint(100, 30_000, (1, length), generator=torch.Generator().manual_seed(seed))


def _any_calibration() -> list[Tensor]:
    """The values of a static model's scales do not change its speed."""
    return [random_tokens(128, seed) for seed in range(4)]


def _quickly_rounded(preset: str) -> qpass.Recipe:
    """The preset's grids, transforms and kernels. How its codes were chosen does not change its speed."""
    return replace(qpass.PRESETS[preset], rounding="nearest", smoothing=None, clip_search=False)


def _qpass(model: nn.Module, preset: str | qpass.Recipe, calibration: list[Tensor] | None = None) -> nn.Module:
    return qpass.quantize(model, preset, calibration=calibration, inplace=True)


def _torchao(model: nn.Module) -> nn.Module:
    """What it leaves unquantized runs in bfloat16 where the CPU has instructions for that."""
    is_native = torch.cpu._is_avx512_bf16_supported()
    return torchao_w8a8.quantize(models.in_bfloat16(model) if is_native else model)


# Each takes a float model of its own, and the most tokens that it will be given.
CONTENDERS: dict[str, Callable[[nn.Module, int], Runner]] = {
    "qpass w8a8 eager": lambda model, _: Eager(_qpass(model, "w8a8")),
    "qpass w8a8-static eager": lambda model, _: Eager(_qpass(model, "w8a8-static", _any_calibration())),
    "qpass w8a16 eager": lambda model, _: Eager(_qpass(model, "w8a16")),
    "qpass w4a16 eager": lambda model, _: Eager(_qpass(model, _quickly_rounded("w4a16"))),
    "qpass w4a8 eager": lambda model, _: Eager(_qpass(model, _quickly_rounded("w4a8"))),
    "qpass w4a4 eager": lambda model, _: Eager(_qpass(model, _quickly_rounded("w4a4"))),
    "qpass w4a8 compiled": lambda model, _: Compiled(_qpass(model, _quickly_rounded("w4a8")), "qpass"),
    "qpass w8a8 compiled": lambda model, _: Compiled(_qpass(model, "w8a8"), "qpass"),
    "llama.cpp Q8_0": lambda model, context: LlamaCpp(model, context, flash_attention=False),
    "llama.cpp Q8_0 flash": lambda model, context: LlamaCpp(model, context, flash_attention=True),
    "torchao w8a8 eager": lambda model, _: Eager(_torchao(model)),
    "torchao w8a8 compiled": lambda model, _: frozen(_torchao(model)),
    "bfloat16 eager": lambda model, _: Eager(models.in_bfloat16(model)),
    "bfloat16 compiled": lambda model, _: frozen(models.in_bfloat16(model)),
    "float32 eager": lambda model, _: Eager(model),
    "float32 compiled": lambda model, _: frozen(model),
    "onnx qpass w8a8": lambda model, _: Onnx(onnx_models.from_qpass(model, "w8a8")),
    "onnx qpass w8a8-static": lambda model, _: Onnx(onnx_models.from_qpass(model, "w8a8-static", _any_calibration())),
    "onnx quantize_dynamic": lambda model, _: Onnx(onnx_models.from_quantize_dynamic(model)),
    "onnx float32": lambda model, _: Onnx(onnx_models.from_float(model)),
}

# Our rows, and the groups whose fastest row each is compared with.
COMPARISONS = {
    "qpass *": {
        "float32 eager": ["float32 eager"],
        "float eager": ["float32 eager", "bfloat16 eager"],
        "PyTorch": ["float32 *", "bfloat16 *", "torchao *"],
        "llama.cpp": ["llama.cpp *"],
    },
    "onnx qpass *": {"onnx float32": ["onnx float32"], "onnx quantize_dynamic": ["onnx quantize_dynamic"]},
}
