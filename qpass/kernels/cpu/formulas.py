"""Elementwise formulas as vector IR. In registers a float is a float32, an integer an int64, a boolean a bit."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from qpass.kernels.cpu import functions
from qpass.kernels.cpu.vectors import F32, I8, I16, I32, I64, convert, each, view

_BIT = ir.IntType(1)
STORED = {torch.float32: F32, torch.bfloat16: I16, torch.int64: I64, torch.int32: I32, torch.bool: I8}

_OWN_FUNCTIONS = ("exp", "sigmoid", "tanh", "silu", "gelu", "gelu_tanh", "relu")
_LLVM_FUNCTIONS = ("sqrt", "cos", "sin", "fabs")
_RELATIONS = ("<", "<=", "==", "!=", ">=", ">")


class Formula(NamedTuple):
    """`operation` is one of:

    - "read" and "constant", whose one argument is an operand's number, or the text of a number (so that -0.0 is not 0)
    - "cast", "where", a relation, a function named above, or an instruction of LLVM's such as "fadd" or "xor"
    """

    operation: str
    dtype: torch.dtype
    arguments: tuple[Any, ...]


def evaluate(builder: ir.IRBuilder, formula: Formula, read: Callable[[int], ir.Value], lanes: int) -> ir.Value:
    @functools.cache
    def value(formula: Formula) -> ir.Value:
        operation, dtype, arguments = formula
        if operation == "read":
            return read(arguments[0])
        if operation == "constant":
            return ir.VectorType(_element(dtype), lanes)(
                [(float if dtype.is_floating_point else int)(*arguments)] * lanes
            )
        values = list(map(value, arguments))
        if operation == "cast":
            return _cast(builder, values[0], dtype)
        if operation == "where":
            return builder.select(*values)
        if operation in _RELATIONS:
            return _compare(builder, operation, *values)
        if operation in _OWN_FUNCTIONS:
            return getattr(functions, operation)(builder, *values)
        if operation in _LLVM_FUNCTIONS:
            return functions.builtin(builder, operation, *values)
        return getattr(builder, operation)(*values)

    return value(formula)


def from_stored(builder: ir.IRBuilder, stored: ir.Value, dtype: torch.dtype) -> ir.Value:
    if dtype == torch.bfloat16:
        return view(builder, each(builder.shl, convert(builder, stored, I32), 16), F32)
    if dtype == torch.bool:
        return _compare(builder, "!=", stored, stored.type(None))
    return convert(builder, stored, _element(dtype))


def to_stored(builder: ir.IRBuilder, values: ir.Value, dtype: torch.dtype) -> ir.Value:
    if dtype == torch.bfloat16:
        return functions.bfloat16_bits(builder, values)
    if dtype == torch.bool:
        return builder.zext(values, ir.VectorType(I8, values.type.count))
    return convert(builder, values, STORED[dtype])


def _element(dtype: torch.dtype) -> ir.Type:
    return F32 if dtype.is_floating_point else _BIT if dtype == torch.bool else I64


def _compare(builder: ir.IRBuilder, relation: str, left: ir.Value, right: ir.Value) -> ir.Value:
    if left.type.element == F32:
        return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(relation, left, right)
    return (builder.icmp_unsigned if left.type.element == _BIT else builder.icmp_signed)(relation, left, right)


def _cast(builder: ir.IRBuilder, values: ir.Value, dtype: torch.dtype) -> ir.Value:
    """With the dtype's rounding, so that a fused formula gives what its operators give one by one."""
    if dtype == torch.bool:
        return _compare(builder, "!=", values, values.type(None))
    if values.type.element == _BIT:
        values = builder.zext(values, ir.VectorType(I32, values.type.count))
    return from_stored(builder, to_stored(builder, convert(builder, values, _element(dtype)), dtype), dtype)
