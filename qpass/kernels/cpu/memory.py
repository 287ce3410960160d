"""Raw memory for Numba: arrays at an address, an atomic counter, and bfloat16."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic


@intrinsic
def _as_pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic
def claim(typing: Any, counter: Any) -> Any:
    """Add one to the int64 that `counter` points to, atomically, and return what it held."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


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


@numba.njit(forceinline=True)
def to_bfloat16(value: np.float32) -> np.uint16:
    """The nearest bfloat16, ties to even, as bits."""
    bits = np.float32(value).view(np.uint32)
    nearest = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)
    return np.uint16(nearest) if value == value else np.uint16(0x7FC0)
