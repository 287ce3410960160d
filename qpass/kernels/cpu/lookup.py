"""Float rows of a weight, from its tiled int8 codes: the lookup of a tied embedding."""

import functools
from typing import Any, NamedTuple

import numpy as np

from qpass.kernels.cpu.memory import array_at, claim, fail, floats_at, words_as
from qpass.kernels.cpu.native import compiled
from qpass.kernels.cpu.rows import rotate_row
from qpass.kernels.cpu.unpack import LINE
from qpass.numerics.packing import PANEL, STEP


class Job(NamedTuple):
    claimed: int
    threads: int
    indices: int
    out: int
    codes: int
    scale: int
    multiplier: int
    rows: int
    width: int
    steps: int
    block: int
    start: int
    stop: int


_read_job = words_as(Job)


def _work(words: Any) -> None:
    job = _read_job(words)
    indices, multiplier = array_at(job.indices, job.rows, np.int64), floats_at(job.multiplier, 0, job.width)
    values = np.empty(job.steps * STEP, np.float32)
    row = claim(words)
    while row < job.rows:
        if not 0 <= indices[row] < job.stop - job.start:
            fail(words)
            return
        output = job.start + indices[row]
        first = job.codes + output // PANEL * job.steps * LINE + output % PANEL * STEP
        codes, scale = array_at(first, job.steps * LINE, np.int8), floats_at(job.scale, output, 1)[0]
        for i in range(len(values)):
            values[i] = np.float32(codes[i // STEP * LINE + i % STEP]) * scale
        rotate_row(values, job.width, job.block)
        out = floats_at(job.out, row * job.width, job.width)
        for i in range(job.width):
            out[i] = values[i] * multiplier[i]
        row = claim(words)


@functools.cache
def worker() -> Any:
    return compiled(_work, "lookup")
