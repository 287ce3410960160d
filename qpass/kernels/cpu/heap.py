"""The C heap for Numba: quicker to compile than arrays, and one thread can free what another allocated."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qpass.kernels.cpu.memory import add_atomically
from qpass.kernels.cpu.vectors import I64, call


@intrinsic
def allocate(typing: Any, size: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.ptrtoint(call(builder, "malloc", cgutils.voidptr_t, values[0]), I64)

    return types.int64(types.int64), generate


@intrinsic
def free(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        call(builder, "free", ir.VoidType(), builder.inttoptr(values[0], cgutils.voidptr_t))

    return types.void(types.int64), generate


@intrinsic
def clear(typing: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        cgutils.memset(builder, builder.inttoptr(values[0], cgutils.voidptr_t), values[1], 0)

    return types.void(types.int64, types.int64), generate


@intrinsic
def pointer_to(typing: Any, address: Any, dtype: Any) -> Any:
    """It is indexed as an array is."""
    pointer = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(types.int64, dtype), generate


@intrinsic
def count_done(typing: Any, address: Any) -> Any:
    """Add one to the int64 at `address`, and return the sum. The caller then sees what earlier callers wrote."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        counter = builder.inttoptr(values[0], I64.as_pointer())
        return builder.add(add_atomically(builder, counter, I64(1)), I64(1))

    return types.int64(types.int64), generate


@intrinsic
def exchange(typing: Any, word: Any, expected: Any, new: Any) -> Any:
    """Atomically, set the int64 that `word` points to if it holds what is expected, and return what it held."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
        return builder.extract_value(builder.cmpxchg(*values, "acq_rel", "acquire"), 0)

    return types.int64(word, types.int64, types.int64), generate
