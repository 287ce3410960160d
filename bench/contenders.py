"""The rows of the speed table. Every quantized one has its head quantized too."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from bench import artefacts, models, torchao_w8a8
from bench.jobs import Job
from bench.llama_cpp_runner import LlamaCpp
from bench.runners import AsInReadme, Compiled, Eager, Frozen, Runner
from bench.shapes import Subject

PROCESS_BYTES = 0.5e9
JOB_BYTES = 0.1e9


@dataclass(frozen=True)
class Contender:
    start: Callable[[Subject], Runner]
    # Roughly, to plan which rows fit in memory together.
    bytes_a_weight: float
    artefact: str | None = None
    kinds: tuple[str, ...] = ("prefill", "decode", "forward")
    # Freezing may give each graph a packed copy of the weights.
    is_frozen: bool = False

    def bytes_needed(self, subject: Subject, jobs: list[Job]) -> float:
        copies = 1 + len(jobs) * self.is_frozen
        return PROCESS_BYTES + JOB_BYTES * len(jobs) + subject.shape.weights * self.bytes_a_weight * copies


def _qpass(preset: str, runner: Callable[[nn.Module], Runner], **settings: tuple[str, ...]) -> Contender:
    size = 1.1 if preset.startswith("w8") else 0.8
    return Contender(lambda subject: runner(artefacts.load_quantized(subject, preset)), size, preset, **settings)


def _llama_cpp(format_name: str, flash_attention: bool) -> Contender:
    def start(subject: Subject) -> Runner:
        return LlamaCpp(artefacts.path(subject, format_name), flash_attention)

    return Contender(start, 1.1 if format_name == "Q8_0" else 0.8, format_name, kinds=("prefill", "decode"))


def _pytorch(name: str, convert: Callable[[nn.Module], nn.Module], bytes_a_weight: float) -> dict[str, Contender]:
    def start(runner: Callable[[nn.Module], Runner], subject: Subject) -> Runner:
        return runner(convert(subject.load()))

    return {
        f"{name} eager": Contender(partial(start, Eager), bytes_a_weight),
        f"{name} compiled": Contender(partial(start, Frozen), bytes_a_weight, is_frozen=True),
    }


def _torchao(model: nn.Module) -> nn.Module:
    """What it leaves unquantized runs in bfloat16 where the CPU has instructions for that."""
    is_native = torch.cpu._is_avx512_bf16_supported()
    return torchao_w8a8.quantize(models.in_bfloat16(model) if is_native else model)


CONTENDERS = {
    **{
        f"qpass {preset} eager": _qpass(preset, Eager)
        for preset in ("w8a8", "w8a8-static", "w8a16", "w4a16", "w4a8", "w4a4")
    },
    **{
        f"qpass {preset} compiled": _qpass(preset, partial(Compiled, backend="qpass"))
        for preset in ("w8a8", "w8a16", "w4a16", "w4a8")
    },
    "qpass w8a8 compiled, growing cache": _qpass("w8a8", AsInReadme, kinds=("decode",)),
    **{
        f"llama.cpp {format_name}{suffix}": _llama_cpp(format_name, flash_attention=bool(suffix))
        for format_name in artefacts.GGUF_FORMATS
        for suffix in ("", " flash")
    },
    **_pytorch("torchao w8a8", _torchao, 2),
    **_pytorch("bfloat16", models.in_bfloat16, 2),
    **_pytorch("float32", lambda model: model, 4),
}
