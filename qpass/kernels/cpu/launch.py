"""From tensors to the words of a native job.

A job's tensors need only `data_ptr`, `dtype` and `shape`, so a plan builds the same words from symbolic ones.
"""

import array
import functools
import math
import struct
from typing import Any

import torch
from torch import Tensor

from qpass.kernels import reference, threads
from qpass.kernels.cpu import isa, lookup, product
from qpass.kernels.cpu.memory import THREADS
from qpass.kernels.cpu.native import routine
from qpass.kernels.cpu.unpack import Reader
from qpass.kernels.cpu.vectors import size_of
from qpass.kernels.operands import FUNCTIONS, Fused, Operands
from qpass.numerics.groups import NARROW, WIDE

NATIVE_DTYPES = (torch.float32, torch.bfloat16)
# Waking the other threads costs about as much as this many multiplications.
WORTH_THREADS = 2**16

BEST = {dot.rounds_input: dot.name for dot in reversed(isa.runnable())}

# Quicker than filling an array from a tuple.
_pack_job = struct.Struct(f"{len(product.Job._fields)}q").pack


def float_bits(number: float) -> int:
    """A float32 as a word."""
    return struct.unpack("i", struct.pack("f", number))[0]


@functools.cache
def _routines(form: str, bits: int, word_bytes: int) -> tuple[int, ...]:
    """The end of a product's job."""
    dot = isa.DOTS[form]
    if word_bytes == WIDE.itemsize and dot.rounds_input:
        form = BEST[False]  # These levels overflow integer sums, so rounded rows are multiplied as floats.
    direct = [routine(name, form, bits, word_bytes).address for name in ("row", "strip")]
    widened = [0, 0, 0]
    if word_bytes == NARROW.itemsize and not dot.small_codes:
        widened = [routine("widen", "portable", bits, word_bytes).address, *_routines(form, 8, 0)[:2]]
    return *direct, *widened, size_of(Reader.of(form, bits, word_bytes).dot.element), word_bytes


def tensor_words(tensor: Any) -> tuple[Any, bool]:
    return (0, False) if tensor is None else (tensor.data_ptr(), tensor.dtype is torch.bfloat16)


def fused_words(fused: Fused, factor_stride: Any, residual_stride: Any) -> tuple[Any, ...]:
    factor, addend, residual = map(tensor_words, fused[:3])
    function = FUNCTIONS.index(fused.function), float_bits(fused.epsilon)
    return *factor, factor_stride, *addend, *residual, residual_stride, *function


_UNFUSED = fused_words(Fused(), 0, 0)


def site_words(site: Operands, form: str | None = None) -> tuple[Any, ...]:
    codes, scale, offset, shift, multiplier, input_scale, clip, words, block, input_bits, symmetric, bits, group = site
    bits, word_bytes = (8, 0) if words is None else (bits, words.dtype.itemsize)
    # fmt: off
    return (
        codes.data_ptr(), scale.data_ptr(), 0 if offset is None else offset.data_ptr(),
        0 if shift is None else shift.data_ptr(), multiplier.data_ptr(),
        0 if input_scale is None else input_scale.data_ptr(), 0 if clip is None else clip.data_ptr(),
        0 if words is None else words.data_ptr(), block, input_bits, symmetric, bits, group, codes.shape[1],
        *_routines(form or BEST[input_bits > 0], bits, word_bytes),
    )
    # fmt: on


def _native(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else (tensor if tensor.dtype in NATIVE_DTYPES else tensor.float()).contiguous()


def linear(
    x: Tensor,
    bias: Tensor | None,
    start: int,
    stop: int,
    site: Operands,
    fused: Fused | None = None,
    form: str | None = None,
) -> Tensor:
    """The twin is `reference.linear`. `form` names an instruction set other than the best."""
    dtype = x.dtype
    if dtype not in NATIVE_DTYPES:
        return linear(x.float(), bias, start, stop, site, fused, form).to(dtype)
    x, bias, around = x.contiguous(), _native(bias), _UNFUSED
    *leading, width = x.shape
    out = x.new_empty(*leading, stop - start)
    rows = math.prod(leading)
    if not (work := rows * width * (stop - start)):
        return out
    if fused is not None:
        fused = Fused._make((*map(_native, fused[:3]), *fused[3:]))
        around = fused_words(fused, width * (fused.factor is not None and fused.factor.ndim > 1), stop - start)

    count = threads.available() if work >= WORTH_THREADS else 1
    # fmt: off
    job = array.array("q", _pack_job(
        0, count, x.data_ptr(), dtype is torch.bfloat16, width, *tensor_words(bias), out.data_ptr(),
        rows, width, start, stop, *around, *site_words(site, form),
    ))
    # fmt: on
    threads.run(product.worker(), job.buffer_info()[0], count)
    return out


def lookup_words(indices: Any, out: Any, count: Any, start: int, stop: int, site: Operands) -> tuple[Any, ...]:
    tensors = (indices, out, site.codes, site.scale, site.multiplier)
    sizes = count, site.multiplier.shape[0], site.codes.shape[1], site.block, start, stop
    return *(tensor.data_ptr() for tensor in tensors), *sizes


def weight_rows(indices: Tensor, start: int, stop: int, site: Operands) -> Tensor:
    """The twin is `reference.weight_rows`. The kernel reads int8 codes, which a head and its tied embedding have."""
    if site.groups is not None or indices.dtype != torch.int64:
        return reference.weight_rows(indices, start, stop, site)
    indices, out = indices.contiguous(), site.scale.new_empty(*indices.shape, len(site.multiplier))
    count = threads.available() if out.numel() >= WORTH_THREADS else 1
    job = array.array("q", (0, count, *lookup_words(indices, out, indices.numel(), start, stop, site)))
    threads.run(lookup.worker(), job.buffer_info()[0], count)
    if not job[THREADS]:
        raise IndexError(f"An index is out of range for a table of {stop - start} rows")
    return out
