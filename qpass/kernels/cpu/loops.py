"""Elementwise formulas and row sums over strided tensors, each compiled to a native loop.

A loop's code depends on its formula, dtypes and rank. Sizes, strides and addresses come with the job, so that one
compilation serves every layer of a model and every length.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from qpass.kernels.cpu import formulas
from qpass.kernels.cpu.formulas import Formula
from qpass.kernels.cpu.memory import add_atomically, mark_failed
from qpass.kernels.cpu.vectors import F32, I64, advance, call, load, shuffle, store

_LANES = 16
# About this many elements make one part of a job.
PART = 2**13
_serial_numbers = itertools.count()


class Lookup(NamedTuple):
    """A dimension of an operand that another operand indexes. The index is the same along a row."""

    indices: int  # Which operand.
    wraps: bool  # Whether negative indices count from the end.


class Operand(NamedTuple):
    dtype: torch.dtype | None  # None for an integer that is its own address: a size, or an `arange`.
    step: int | None  # The stride along a row: 0, 1, or None for any other.
    lookups: tuple[Lookup, ...] = ()


class Loop(NamedTuple):
    """Its job is `claimed, threads`, the sizes, and for each operand its address, its strides, and each lookup's size
    and stride. Operand 0 is the result; a formula reads the others."""

    formula: Formula
    operands: tuple[Operand, ...]
    rank: int
    sums: bool = False  # Whether the result is the sum of each row.


class _Compiled(NamedTuple):
    address: int
    library: Any  # The code lives as long as this does.


@functools.cache
@global_compiler_lock
def worker(loop: Loop) -> _Compiled:
    """The compiled `void work(Job *)`."""
    name = f"qpass_loop_{next(_serial_numbers)}"
    library = cpu_target.target_context.codegen().create_library(name)
    module = library.create_ir_module(name)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name)
    _Emitter(ir.IRBuilder(function.append_basic_block()), loop, function.args[0]).emit()
    library.add_ir_module(module)
    return _Compiled(library.get_pointer_to_function(name), library)


class _Emitter:
    def __init__(self, builder: ir.IRBuilder, loop: Loop, job: ir.Value) -> None:
        self.builder, self.loop, self.job = builder, loop, job
        words = (builder.load(cgutils.gep(builder, job, index)) for index in itertools.count(2))

        def take(count: int) -> list[ir.Value]:
            return list(itertools.islice(words, count))

        *self.outer, self.length = take(loop.rank)
        self.layouts = [(next(words), take(loop.rank), take(2 * len(each.lookups))) for each in loop.operands]

    def emit(self) -> None:
        """A part is some whole rows, or a piece of a long one."""
        builder, length = self.builder, self._most(self.length, I64(1))
        rows = functools.reduce(builder.mul, self.outer, I64(1))
        width = length if self.loop.sums else self._least(length, I64(PART))
        height, pieces = self._most(builder.udiv(I64(PART), width), I64(1)), self._ceil_div(length, width)
        parts = builder.mul(self._ceil_div(rows, height), pieces)

        claiming = builder.append_basic_block()
        builder.branch(claiming)
        builder.position_at_end(claiming)
        part = add_atomically(builder, self.job, I64(1))
        with builder.if_then(builder.icmp_signed(">=", part, parts)):
            builder.ret_void()
        top, left = builder.mul(builder.udiv(part, pieces), height), builder.mul(builder.urem(part, pieces), width)
        bottom, right = self._least(builder.add(top, height), rows), self._least(builder.add(left, width), self.length)
        with cgutils.for_range_slice(builder, top, bottom, I64(1)) as (row, _):
            self._emit_row(self._starts(row), left, right)
        builder.branch(claiming)

    def _starts(self, row: ir.Value) -> list[ir.Value]:
        """Where each operand's row begins, in elements from its address."""
        builder, starts = self.builder, [I64(0)] * len(self.layouts)
        for axis, size in reversed(list(enumerate(self.outer))):
            index, row = (builder.urem(row, size), builder.udiv(row, size)) if axis else (row, row)
            for number, (_, strides, _) in enumerate(self.layouts):
                starts[number] = builder.add(starts[number], builder.mul(index, strides[axis]))

        for number, (operand, (_, _, words)) in enumerate(zip(self.loop.operands, self.layouts, strict=True)):
            for lookup, size, stride in zip(operand.lookups, words[::2], words[1::2], strict=True):
                index = builder.extract_element(self._read(lookup.indices, starts, I64(0), 1), I64(0))
                if lookup.wraps:
                    index = builder.select(builder.icmp_signed("<", index, I64(0)), builder.add(index, size), index)
                with builder.if_then(builder.icmp_unsigned(">=", index, size), likely=False):
                    mark_failed(builder, self.job)
                    builder.ret_void()
                starts[number] = builder.add(starts[number], builder.mul(index, stride))
        return starts

    def _emit_row(self, starts: list[ir.Value], left: ir.Value, right: ir.Value) -> None:
        builder, loop, total = self.builder, self.loop, F32(0)
        is_dense = all(operand.step is not None for operand in loop.operands) and (loop.sums or loop.operands[0].step)
        for lanes in (_LANES, 1) if is_dense else (1,):
            end = builder.sub(right, builder.urem(builder.sub(right, left), I64(lanes)))
            sums = cgutils.alloca_once_value(builder, ir.VectorType(F32, lanes)(None))
            with cgutils.for_range_slice(builder, left, end, I64(lanes)) as (column, _):
                read: Callable[[int], ir.Value] = functools.partial(
                    self._read, starts=starts, column=column, lanes=lanes
                )
                values = formulas.evaluate(builder, loop.formula, read, lanes)
                if loop.sums:
                    builder.store(builder.fadd(builder.load(sums), values), sums)
                else:
                    self._write(values, starts, column)
            if loop.sums:
                total = call(builder, f"llvm.vector.reduce.fadd.v{lanes}f32", F32, total, builder.load(sums))
                total.fastmath.add("reassoc")
            left = end
        if loop.sums:
            self._write(builder.bitcast(total, ir.VectorType(F32, 1)), starts, I64(0))

    def _position(self, number: int, starts: list[ir.Value], column: ir.Value) -> ir.Value:
        step = self.loop.operands[number].step
        stride = self.layouts[number][1][-1] if step is None else I64(step)
        return self.builder.add(starts[number], self.builder.mul(column, stride))

    def _pointer(self, number: int, starts: list[ir.Value], column: ir.Value, dtype: torch.dtype) -> ir.Value:
        address = self.builder.inttoptr(self.layouts[number][0], cgutils.voidptr_t)
        return advance(self.builder, address, self._position(number, starts, column), dtype.itemsize)

    def _read(self, number: int, starts: list[ir.Value], column: ir.Value, lanes: int) -> ir.Value:
        builder, (dtype, step, _) = self.builder, self.loop.operands[number]
        if dtype is None:
            first = builder.add(self.layouts[number][0], self._position(number, starts, column))
            values = shuffle(builder, builder.bitcast(first, ir.VectorType(I64, 1)), [0] * lanes)
            return builder.add(values, values.type([lane * (step or 0) for lane in range(lanes)]))
        stored = load(
            builder, self._pointer(number, starts, column, dtype), formulas.STORED[dtype], lanes if step else 1
        )
        return formulas.from_stored(builder, stored if step else shuffle(builder, stored, [0] * lanes), dtype)

    def _write(self, values: ir.Value, starts: list[ir.Value], column: ir.Value) -> None:
        dtype = self.loop.operands[0].dtype
        assert dtype is not None
        store(self.builder, formulas.to_stored(self.builder, values, dtype), self._pointer(0, starts, column, dtype))

    def _least(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return call(self.builder, "llvm.smin.i64", I64, left, right)

    def _most(self, left: ir.Value, right: ir.Value) -> ir.Value:
        return call(self.builder, "llvm.smax.i64", I64, left, right)

    def _ceil_div(self, total: ir.Value, size: ir.Value) -> ir.Value:
        return self.builder.udiv(self.builder.add(total, self.builder.sub(size, I64(1))), size)
