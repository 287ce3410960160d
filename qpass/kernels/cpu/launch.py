"""From tensors to one native call, on torch's own threads."""

import array
import ctypes
import functools
import math
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from qpass.kernels.cpu import isa
from qpass.kernels.cpu.native import routine
from qpass.kernels.cpu.product import Job, worker
from qpass.kernels.cpu.unpack import Reader
from qpass.kernels.cpu.vectors import size_of
from qpass.kernels.operands import Operands
from qpass.numerics.groups import NARROW, WIDE

_NATIVE_DTYPES = (torch.float32, torch.bfloat16)
# Waking the other threads costs about as much as this many multiplications.
_WORTH_THREADS = 2**16
# From this many rows on, narrow groups are widened to int8 before the product.
_WORTH_WIDENING = 24

# Looked up through torch, so that it is torch's OpenMP runtime: a second one would fight it for the cores.
_parallel_region = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
if _parallel_region is not None:
    _parallel_region.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _parallel_region.restype = None
# Quicker than filling an array from a tuple.
_pack_job = struct.Struct(f"{len(Job._fields)}q").pack

BEST = {dot.rounds_input: dot.name for dot in reversed(isa.runnable())}


@functools.cache
def _native(
    form: str, bits: int, word_bytes: int, many_rows: bool
) -> tuple[int, Callable[[int], None], tuple[int, ...]]:
    """The worker's address, the worker, and the end of its job."""
    dot, widen, read_format = isa.DOTS[form], 0, (bits, word_bytes)
    if word_bytes == WIDE.itemsize and dot.rounds_input:
        form = BEST[False]  # These levels overflow integer sums, so rounded rows are multiplied as floats.
    elif word_bytes == NARROW.itemsize and many_rows and not dot.small_codes:
        widen, read_format = routine("widen", "portable", bits, word_bytes).address, (8, 0)
    row, strip = (routine(name, form, *read_format).address for name in ("row", "strip"))
    item_bytes = size_of(Reader.of(form, *read_format).dot.element)
    address = worker().address
    return address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), (row, strip, widen, item_bytes, word_bytes)


def linear(
    x: Tensor, bias: Tensor | None, start: int, stop: int, site: Operands, fused: object = None, form: str | None = None
) -> Tensor:
    """The twin is `reference.linear`. `form` names an instruction set other than the best."""
    dtype = x.dtype
    if dtype not in _NATIVE_DTYPES:
        return linear(x.float(), bias, start, stop, site, fused, form).to(dtype)
    if bias is not None:
        bias = (bias if bias.dtype in _NATIVE_DTYPES else bias.float()).contiguous()
    codes, scale, offset, shift, multiplier, input_scale, clip, words, block, input_bits, symmetric, bits, group = site
    x = x.contiguous()
    *leading, width = x.shape
    out = x.new_empty(*leading, stop - start)
    rows = math.prod(leading)
    if not (work := rows * width * (stop - start)):
        return out

    threads = torch.get_num_threads() if _parallel_region and work >= _WORTH_THREADS else 1
    bits, word_bytes = (8, 0) if words is None else (bits, words.itemsize)
    address, run, routines = _native(form or BEST[input_bits > 0], bits, word_bytes, rows >= _WORTH_WIDENING)
    # fmt: off
    job = array.array("q", _pack_job(
        0, threads, x.data_ptr(), out.data_ptr(), dtype is torch.bfloat16,
        0 if bias is None else bias.data_ptr(), bias is not None and bias.dtype is torch.bfloat16,
        codes.data_ptr(), scale.data_ptr(), 0 if offset is None else offset.data_ptr(),
        0 if shift is None else shift.data_ptr(), multiplier.data_ptr(),
        0 if input_scale is None else input_scale.data_ptr(), 0 if clip is None else clip.data_ptr(),
        0 if words is None else words.data_ptr(), block, input_bits, symmetric, bits, group,
        rows, width, codes.shape[1], start, stop, *routines,
    ))
    # fmt: on
    if threads > 1 and _parallel_region:
        _parallel_region(address, job.buffer_info()[0], threads, 0)
    else:
        run(job.buffer_info()[0])
    return out
