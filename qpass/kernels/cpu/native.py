"""Native functions, compiled on first use and kept on disk. Each takes the address of its arguments, all int64."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qpass.kernels.cpu.arrange import Row, emit_row
from qpass.kernels.cpu.tile import Strip, emit_strip
from qpass.kernels.cpu.unpack import Reader
from qpass.kernels.cpu.widen import Panel, emit_panel

_ROUTINES: dict[str, tuple[Any, Any]] = {
    "row": (emit_row, Row),
    "strip": (emit_strip, Strip),
    "widen": (emit_panel, Panel),
}


def compiled(function: Callable[[Any], None], name: str) -> Any:
    """Numba's cache key covers a closure, so that must hold only values that pickle alike in every process."""
    # The name picks the cache file. Numba itself would notice a change to the function's own source file alone.
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    function.__qualname__ = f"{name}_{hashlib.sha256(sources).hexdigest()[:12]}"
    return numba.cfunc(types.void(types.CPointer(types.int64)), cache=True, error_model="numpy")(function)


@functools.cache
def routine(name: str, form: str, bits: int, word_bytes: int) -> Any:
    """One of the functions that depend on the instruction and the format."""

    def run(arguments: Any) -> None:
        _emit(name, form, bits, word_bytes, arguments)

    return compiled(run, f"{name}_{form}_{bits}_{word_bytes}")


@intrinsic(prefer_literal=True)
def _emit(typing: Any, name: Any, form: Any, bits: Any, word_bytes: Any, arguments: Any) -> Any:
    emit, fields = _ROUTINES[name.literal_value]
    reader = Reader.of(form.literal_value, bits.literal_value, word_bytes.literal_value)

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        words = [builder.load(cgutils.gep(builder, values[-1], index)) for index in range(len(fields._fields))]
        emit(builder, reader, fields(*words))

    return types.void(name, form, bits, word_bytes, arguments), generate


def _call(builder: ir.IRBuilder, address: ir.Value, words: ir.Value) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(ir.VoidType(), [words.type]).as_pointer()), [words])


@intrinsic
def call_at(typing: Any, address: Any, arguments: Any) -> Any:
    """From Numba, call the function at `address` with a tuple of int64."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        _call(builder, values[0], cgutils.alloca_once_value(builder, values[1]))

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), generate


@intrinsic
def call_with(typing: Any, address: Any, words: Any, first: Any) -> Any:
    """Likewise, with the words from `words[first]` on, which it may change."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> None:
        _call(builder, values[0], builder.gep(values[1], [values[2]]))

    return types.void(types.int64, words, types.int64), generate
