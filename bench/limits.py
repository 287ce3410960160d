"""What this machine can do at best: the bounds on decoding and on prefill."""

import timeit
from functools import partial

import torch
from torch import nn

import qpass
from bench import bandwidth, integer_peak
from bench.results import Limits

ROWS, INPUTS, OUTPUTS = 512, 2048, 8192


@torch.no_grad()
def measure() -> Limits:
    threads = torch.get_num_threads()
    layer, x = nn.Sequential(nn.Linear(INPUTS, OUTPUTS, bias=False)), torch.randn(ROWS, INPUTS)
    float32, int8 = (
        ROWS * INPUTS * OUTPUTS / min(timeit.repeat(partial(each, x), number=1, repeat=15))
        for each in (layer, qpass.quantize(layer))
    )
    peak = integer_peak.multiply_adds_a_second(threads)
    return Limits(bandwidth.bytes_a_second(threads), integer_peak.DOT.name, peak, float32, int8)
