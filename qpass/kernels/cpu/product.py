"""The whole layer as one native function, which every thread of a parallel region runs."""

import functools
from typing import Any, NamedTuple

import numba
import numpy as np

from qpass.kernels.cpu.arrange import SUM_BYTES
from qpass.kernels.cpu.fused import apply_function
from qpass.kernels.cpu.memory import (
    address_of,
    array_at,
    ceil_div,
    claim,
    fetch,
    floats_at,
    inner,
    read_floats,
    to_bfloat16,
    words_as,
)
from qpass.kernels.cpu.native import call_at, compiled
from qpass.kernels.cpu.rows import round_row, transform_row
from qpass.kernels.cpu.tile import HEIGHT, STRIP
from qpass.kernels.cpu.unpack import LINE
from qpass.numerics.packing import PANEL, RUN, STEP

# A block of rounded rows stays in the L2 cache, beside one strip of codes.
_BLOCK_BYTES = 192 * 1024
# Below this many rows each, threads share the outputs instead, so that each reads only its own codes.
_FEWEST_ROWS = 8 * HEIGHT
# From this many rows on, narrow groups are widened to int8 before the product.
_WORTH_WIDENING = 24
_PART_BYTES, _MOST_TURNS = 2**19, 8


class Job(NamedTuple):
    """The int64 words that a worker is given. The first is a counter of the parts claimed; tensors are addresses,
    or zero where there is none."""

    claimed: int
    threads: int
    x: int
    is_bfloat16: int  # `out` too.
    x_stride: int  # From one row to the next, in elements.
    bias: int
    bias_is_bfloat16: int
    out: int
    rows: int
    width: int
    start: int
    stop: int
    factor: int
    factor_is_bfloat16: int
    factor_stride: int
    addend: int
    addend_is_bfloat16: int
    residual: int
    residual_is_bfloat16: int
    residual_stride: int
    function: int
    epsilon: int  # The bits of a float32.
    codes: int
    scale: int
    offset: int
    shift: int
    multiplier: int
    input_scale: int
    input_clip: int
    words: int
    block: int
    input_bits: int
    input_symmetric: int
    bits: int
    group_size: int
    steps: int
    arrange_row: int
    multiply_strip: int
    widen_panel: int  # Zero where widening does not pay. The next two are for the int8 codes that it gives.
    arrange_widened: int
    multiply_widened: int
    activation_bytes: int
    word_bytes: int


_read_job = words_as(Job)


@inner
def _split(job: Job, row_bytes: int, panels: int, panel_codes: int) -> tuple[int, int]:
    """Into how many blocks of rows, and how many chunks of outputs. A part is one block's chunk."""
    sharing_rows = max(1, min(job.threads, job.rows // _FEWEST_ROWS))
    cached_rows = max(_FEWEST_ROWS, _BLOCK_BYTES // row_bytes)
    blocks = ceil_div(job.rows, cached_rows * sharing_rows) * sharing_rows
    if sharing_rows == job.threads:
        return blocks, 1
    # Several parts a thread, so that a slow one does not hold up the rest; but each begins with a wait for memory.
    turns = min(ceil_div(job.rows * panels * panel_codes, job.threads * _PART_BYTES), _MOST_TURNS)
    return blocks, ceil_div(turns * job.threads, blocks)


@inner
def _share(total: int, unit: int, index: int, shares: int) -> tuple[int, int]:
    """The start and the end of one of equal shares, in whole units."""
    units = ceil_div(total, unit)
    return units * index // shares * unit, min(total, units * (index + 1) // shares * unit)


@numba.njit(forceinline=True, error_model="numpy")
def _prepare_row(job: Job, row: int, values: np.ndarray, spare: np.ndarray) -> np.float32:
    """Fill `values` with a row, transformed and perhaps rounded, and return its scale."""
    read_floats(job.x, row * job.x_stride, job.is_bfloat16, values[: job.width])
    apply_function(values[: job.width], job.function, np.int32(job.epsilon).view(np.float32))
    if job.factor:
        read_floats(job.factor, row * job.factor_stride, job.factor_is_bfloat16, spare[: job.width])
        for i in range(job.width):
            values[i] *= spare[i]
    if job.addend:
        read_floats(job.addend, 0, job.addend_is_bfloat16, spare[: job.width])
        for i in range(job.width):
            values[i] += spare[i]
    shift = floats_at(job.shift, 0, job.width if job.shift else 0)
    transform_row(values, shift, floats_at(job.multiplier, 0, job.width), job.block)
    if not job.input_bits:
        return np.float32(1)
    clip = floats_at(job.input_clip, 0, 1)[0] if job.input_clip else np.float32(1)
    static_scale = floats_at(job.input_scale, 0, 1)[0] if job.input_scale else np.float32(0)
    return round_row(values, job.input_bits, job.input_symmetric, clip, static_scale)


@numba.njit(forceinline=True)
def _read_bias(job: Job, left: int, bias: np.ndarray) -> None:
    """All that is added to the outputs from `left` on: the site's offset and the layer's bias. It starts as zeros."""
    if job.bias:
        read_floats(job.bias, left - job.start, job.bias_is_bfloat16, bias)
    offset = floats_at(job.offset, left, len(bias) if job.offset else 0)
    for i in range(len(offset)):
        bias[i] = offset[i] + bias[i] if job.bias else offset[i]


@numba.njit(forceinline=True, error_model="numpy")
def _write_outputs(job: Job, row: int, column: int, values: np.ndarray, spare: np.ndarray) -> None:
    """Add the residual to `values`, and store them."""
    if job.residual:
        read_floats(job.residual, row * job.residual_stride + column, job.residual_is_bfloat16, spare[: len(values)])
        for i in range(len(values)):
            values[i] += spare[i]
    position = row * (job.stop - job.start) + column
    if job.is_bfloat16:
        halves = array_at(job.out + 2 * position, len(values), np.uint16)
        for i in range(len(values)):
            halves[i] = to_bfloat16(values[i])
    else:
        floats = floats_at(job.out, position, len(values))
        for i in range(len(values)):
            floats[i] = values[i]


def _work(words: Any) -> None:
    job = _read_job(words)
    if not job.rows or job.start == job.stop:
        return
    length, widens = job.steps * STEP * 8 // job.bits, job.widen_panel != 0 and job.rows >= _WORTH_WIDENING
    arrange_row = job.arrange_widened if widens else job.arrange_row
    multiply_strip = job.multiply_widened if widens else job.multiply_strip
    groups = ceil_div(length, job.group_size) if job.words else 0
    panel_codes, panel_words = job.steps * LINE, PANEL * groups * job.word_bytes
    row_bytes = length * job.activation_bytes + ceil_div(length, 2 * RUN) * 2 * SUM_BYTES
    first_panel, last_panel = job.start // PANEL, ceil_div(job.stop, PANEL)
    blocks, chunks = _split(job, row_bytes, last_panel - first_panel, panel_codes)
    block_rows = ceil_div(job.rows, blocks * HEIGHT) * HEIGHT

    values, row_scales = np.empty(length, np.float32), np.empty(block_rows, np.float32)
    activations = np.empty((block_rows, row_bytes), np.uint8)
    scratch = np.empty(STRIP * length + LINE if widens else 0, np.int8)
    spare = np.empty(max(length, STRIP), np.float32)
    totals, bias = np.empty((HEIGHT, STRIP), np.float32), np.zeros(STRIP, np.float32)

    prepared, part = -1, claim(words)
    for vector in (job.multiplier, job.shift, job.factor):
        fetch(vector, 4 * LINE if vector else 0)
    while part < blocks * chunks:
        top, bottom = _share(job.rows, HEIGHT, part // chunks, blocks)
        begin, end = _share(last_panel - first_panel, 2, part % chunks, chunks)
        rows = bottom - top
        for row in range(rows if top != prepared else 0):
            row_scales[row] = _prepare_row(job, top + row, values, spare)
            first = row - row % HEIGHT
            tile, height = address_of(activations) + first * row_bytes, min(HEIGHT, rows - first)
            call_at(arrange_row, (address_of(values), tile, row - first, height, length))
        prepared = top

        for panel in range(first_panel + begin, first_panel + end, STRIP // PANEL):
            panels = min(STRIP // PANEL, first_panel + end - panel)
            codes, group_words = job.codes + panel * panel_codes, job.words + panel * panel_words
            if widens:
                levels = ceil_div(address_of(scratch), LINE) * LINE
                for i in range(panels):
                    source = codes + i * panel_codes, group_words + i * panel_words
                    call_at(job.widen_panel, (*source, levels + i * PANEL * length, length, job.group_size))
                codes = levels
            left, right = max(job.start, panel * PANEL), min(job.stop, (panel + panels) * PANEL)
            scale = floats_at(job.scale, left, right - left)
            _read_bias(job, left, bias[: right - left])
            fetch(job.scale + 4 * left, 4 * STRIP)
            if job.offset:
                fetch(job.offset + 4 * right, 4 * STRIP)
            for row in range(0, rows, HEIGHT):
                tile, height = address_of(activations) + row * row_bytes, min(HEIGHT, rows - row)
                arguments = tile, codes, group_words, address_of(totals), height, panels, length, groups, job.group_size
                call_at(multiply_strip, arguments)
                for i in range(height):
                    results, row_scale = totals[i, left - panel * PANEL : right - panel * PANEL], row_scales[row + i]
                    for j in range(len(results)):
                        results[j] = results[j] * (row_scale * scale[j]) + bias[j]
                    _write_outputs(job, top + row + i, left - job.start, results, spare)
        part = claim(words)


@functools.cache
def worker() -> Any:
    """The compiled `void work(Job *)`. It serves every instruction and format, whose routines the job names."""
    return compiled(_work, "work")
