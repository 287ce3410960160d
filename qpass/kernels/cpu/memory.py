"""Raw memory for Numba: arrays at an address, jobs, atomic counters, and bfloat16."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qpass.kernels.cpu import functions
from qpass.kernels.cpu.vectors import I64, prefetch

# Every job begins with these words: a count of the parts claimed, and the threads. A job that meets an index out of
# range clears the second.
CLAIMED, THREADS = range(2)

# For functions that only Numba calls: wrappers would take as long to compile as they do.
inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@inner
def ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


@intrinsic
def _as_pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic
def _prefetch(typing: Any, pointer: Any) -> Any:
    return types.void(types.voidptr), lambda context, builder, signature, values: prefetch(builder, values[0])


@inner
def fetch(address: int, size: int) -> None:
    """Start to bring these bytes into the cache."""
    for line in range(address, address + size, 64):
        _prefetch(_as_pointer(line))


def words_as(fields: Any) -> Any:
    """For Numba code: reads a named tuple of int64 from a pointer."""
    job = types.NamedUniTuple(types.int64, len(fields._fields), fields)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.load(builder.bitcast(values[0], context.get_value_type(job).as_pointer()))

    return intrinsic(lambda typing, words: (job(words), generate))


def add_atomically(builder: ir.IRBuilder, pointer: ir.Value, amount: ir.Value) -> ir.Value:
    return builder.atomic_rmw("add", pointer, amount, "acq_rel")


@intrinsic
def add(typing: Any, words: Any, index: Any, amount: Any) -> Any:
    """Add to `words[index]`, atomically, and return what it held."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return add_atomically(builder, builder.gep(values[0], [values[1]]), values[2])

    return types.int64(words, types.int64, types.int64), generate


@intrinsic
def peek(typing: Any, words: Any, index: Any) -> Any:
    """`words[index]`, which another thread may write."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "acquire", 8)

    return types.int64(words, types.int64), generate


@numba.njit(forceinline=True)
def claim(job: Any) -> int:
    """The number of a part that no other thread has."""
    return add(job, CLAIMED, 1)


def mark_failed(builder: ir.IRBuilder, job: ir.Value) -> None:
    builder.store_atomic(I64(0), builder.gep(job, [I64(THREADS)]), "release", 8)


@intrinsic
def fail(typing: Any, job: Any) -> Any:
    return types.void(job), lambda context, builder, signature, values: mark_failed(builder, values[0])


@numba.njit(forceinline=True)
def array_at(address: int, length: int, dtype: Any) -> np.ndarray:
    return numba.carray(_as_pointer(address), length, dtype)


@numba.njit(forceinline=True)
def address_of(array: np.ndarray) -> Any:
    """Numba frees an array after its last mention, so take its address in the loop that uses it."""
    return np.int64(array.ctypes.data)


@numba.njit(forceinline=True)
def floats_at(address: int, first: int, length: int) -> np.ndarray:
    return array_at(address + 4 * first, length, np.float32)


@numba.njit(forceinline=True)
def read_floats(address: int, first: int, is_bfloat16: int, target: np.ndarray) -> None:
    if is_bfloat16:
        halves = array_at(address + 2 * first, len(target), np.uint16)
        for i in range(len(target)):
            target[i] = np.uint32(np.uint32(halves[i]) << 16).view(np.float32)
    else:
        source = floats_at(address, first, len(target))
        for i in range(len(target)):
            target[i] = source[i]


@intrinsic
def to_bfloat16(typing: Any, value: Any) -> Any:
    """As bits."""
    return types.uint16(types.float32), lambda context, builder, _, values: functions.bfloat16_bits(builder, values[0])
