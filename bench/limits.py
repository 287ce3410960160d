"""What this machine can do at best: the bounds on decoding and on prefill."""

import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import qpass
from bench import integer_peak

ROWS, INPUTS, OUTPUTS = 512, 2048, 8192
# Far beyond any cache.
STREAMED_BYTES = 2**30


@torch.no_grad()
def describe() -> str:
    streamed, vector = torch.ones(STREAMED_BYTES // 4 // INPUTS, INPUTS), torch.ones(INPUTS)
    bandwidth = STREAMED_BYTES / min(_best_seconds(streamed.sum), _best_seconds(partial(streamed.mv, vector)))
    layer, x = nn.Sequential(nn.Linear(INPUTS, OUTPUTS, bias=False)), torch.randn(ROWS, INPUTS)
    float32, int8 = (
        ROWS * INPUTS * OUTPUTS / _best_seconds(partial(each, x)) for each in (layer, qpass.quantize(layer))
    )
    peak = integer_peak.multiply_adds_a_second(torch.get_num_threads())
    return (
        f"Memory is read at {bandwidth / 1e9:.1f} GB/s. On {ROWS} x {INPUTS} x {OUTPUTS}, billions of multiply-adds "
        f"a second: float32 {float32 / 1e9:.0f}, qpass int8 {int8 / 1e9:.0f}. "
        f"The {integer_peak.DOT.name} instruction's peak is {peak / 1e9:.0f}."
    )


def _best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=15))
