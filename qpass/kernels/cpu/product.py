"""The whole layer as one native function, which every thread of a parallel region runs."""

import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from qpass.kernels.cpu.isa import DOTS
from qpass.kernels.cpu.memory import array_at, claim, floats_at, read_floats, to_bfloat16
from qpass.kernels.cpu.rows import round_row, transform_row
from qpass.kernels.cpu.tile import HEIGHT, STRIP, multiply_strip
from qpass.numerics.packing import PANEL, STEP

# A block of rounded rows stays in the L2 cache, beside one strip of codes.
_BLOCK_BYTES = 192 * 1024
# Below this many rows each, threads share the outputs instead, so that each reads only its own codes.
_FEWEST_ROWS = 8 * HEIGHT


class Job(NamedTuple):
    """The int64 words that a worker is given. The first is a counter of the parts claimed; tensors are addresses."""

    claimed: int
    threads: int
    x: int
    out: int
    is_bfloat16: int
    bias: int
    bias_is_bfloat16: int
    codes: int
    scale: int
    offset: int
    shift: int
    multiplier: int
    input_scale: int
    block: int
    rows: int
    width: int
    steps: int
    start: int
    stop: int


@intrinsic
def _read_job(typing: Any, words: Any) -> Any:
    job = types.NamedUniTuple(types.int64, len(Job._fields), Job)

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(job).as_pointer()))

    return job(words), generate


@numba.njit(forceinline=True)
def _ceil_div(total: int, size: int) -> int:
    return -(-total // size)


@numba.njit(error_model="numpy")
def _split(job: Job, row_bytes: int, strips: int) -> tuple[int, int]:
    """The rows and the strips in each part of the job."""
    sharing_rows = max(1, min(job.threads, job.rows // _FEWEST_ROWS))
    cached_rows = max(_FEWEST_ROWS, _BLOCK_BYTES // row_bytes)
    blocks = _ceil_div(job.rows, cached_rows * sharing_rows) * sharing_rows
    rows = min(job.rows, _ceil_div(job.rows, blocks * HEIGHT) * HEIGHT)
    # Several parts a thread, so that one that starts late does not hold up the rest.
    chunks = 1 if sharing_rows == job.threads else _ceil_div(4 * job.threads, blocks)
    return rows, _ceil_div(strips, chunks)


@numba.njit(forceinline=True)
def _read_bias(job: Job, left: int, bias: np.ndarray) -> None:
    """All that is added to the outputs from `left` on: the site's offset, and the layer's own bias if it has one."""
    if job.bias:
        read_floats(job.bias, left - job.start, job.bias_is_bfloat16, bias)
    offset = floats_at(job.offset, left, len(bias))
    for i in range(len(bias)):
        bias[i] = offset[i] + bias[i] if job.bias else offset[i]


@numba.njit(forceinline=True, error_model="numpy")
def _write_outputs(
    job: Job, position: int, sums: np.ndarray, excess: Any, row_scale: np.float32, scale: np.ndarray, bias: np.ndarray
) -> None:
    # The subtraction wraps as the instruction's own sum did, which leaves the exact result.
    if job.is_bfloat16:
        halves = array_at(job.out + 2 * position, len(scale), np.uint16)
        for i in range(len(scale)):
            halves[i] = to_bfloat16(np.float32(sums.dtype.type(sums[i] - excess)) * (row_scale * scale[i]) + bias[i])
    else:
        floats = floats_at(job.out, position, len(scale))
        for i in range(len(scale)):
            floats[i] = np.float32(sums.dtype.type(sums[i] - excess)) * (row_scale * scale[i]) + bias[i]


@functools.cache
def worker(name: str) -> Any:
    """The compiled `void work(Job *)` for one instruction set. Numba keeps it on disk."""
    dot = DOTS[name]
    # Numba's cache key covers the closure, so it holds only values that pickle alike in every process.
    rounds_input, weight_bias, activation = dot.rounds_input, dot.weight_bias, dot.activation
    total, item_bytes = np.int32 if rounds_input else np.float32, np.dtype(activation).itemsize

    def work(words: Any) -> None:
        job = _read_job(words)
        length, outputs = job.steps * STEP, job.stop - job.start
        first_panel, last_panel = job.start // PANEL, _ceil_div(job.stop, PANEL)
        strips = _ceil_div(last_panel - first_panel, STRIP // PANEL)
        block_rows, chunk_strips = _split(job, length * item_bytes, strips)
        chunks = _ceil_div(strips, chunk_strips)

        shift, multiplier = floats_at(job.shift, 0, job.width), floats_at(job.multiplier, 0, job.width)
        static_scale = floats_at(job.input_scale, 0, 1)[0] if job.input_scale else np.float32(0)
        values = np.empty(length, np.float32)
        activations = np.empty((block_rows, length), activation)
        row_scales, excess = np.ones(block_rows, np.float32), np.zeros(block_rows, total)
        sums, bias = np.empty((HEIGHT, STRIP), total), np.zeros(STRIP, np.float32)

        prepared, part = -1, claim(words)
        while part < _ceil_div(job.rows, block_rows) * chunks:
            top, first_strip = part // chunks * block_rows, part % chunks * chunk_strips
            rows = min(block_rows, job.rows - top)
            for row in range(rows if top != prepared else 0):
                read_floats(job.x, (top + row) * job.width, job.is_bfloat16, values[: job.width])
                transform_row(values, shift, multiplier, job.block)
                if rounds_input:
                    row_scales[row], code_sum = round_row(values, static_scale, activations[row])
                    excess[row] = code_sum * weight_bias
                else:
                    for i in range(length):
                        activations[row, i] = values[i]
            prepared = top

            for strip in range(first_strip, min(strips, first_strip + chunk_strips)):
                panel = first_panel + strip * (STRIP // PANEL)
                panels = min(STRIP // PANEL, last_panel - panel)
                codes = array_at(job.codes + panel * PANEL * length, panels * PANEL * length, np.int8)
                left, right = max(job.start, panel * PANEL), min(job.stop, panel * PANEL + STRIP)
                scale = floats_at(job.scale, left, right - left)
                _read_bias(job, left, bias[: right - left])
                for row in range(0, rows, HEIGHT):
                    height = min(HEIGHT, rows - row)
                    multiply_strip(name, activations[row], codes, sums, height, panels, job.steps)
                    for i in range(height):
                        position = (top + row + i) * outputs + left - job.start
                        wanted = sums[i, left - panel * PANEL :]
                        _write_outputs(job, position, wanted, excess[row + i], row_scales[row + i], scale, bias)
            part = claim(words)

    # The name picks the cache file. Numba itself would notice a change to this source file alone.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    work.__qualname__ = f"{name}_{hashlib.sha256(sources).hexdigest()[:12]}"
    return numba.cfunc(types.void(types.CPointer(types.int64)), cache=True, error_model="numpy")(work)
