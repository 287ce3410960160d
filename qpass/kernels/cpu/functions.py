"""Functions of float32 as straight-line IR, for a scalar or a vector. LLVM cannot vectorize calls to the C library."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from qpass.kernels.cpu.vectors import I16, I32, call

Function = Callable[[ir.IRBuilder, ir.Value], ir.Value]

# Adding this leaves a float32 no bits for a fraction, and so has its nearest integer in the lowest bits.
_ROUNDER = 1.5 * 2**23
_LN2_HIGH = 355 / 512  # Few enough bits that its product with an exponent is exact.
# Abramowitz and Stegun, 7.1.26: erfc within 1.5e-7.
_ERFC_SLOPE, _ERFC_TERMS = 0.3275911, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


def like(x: ir.Value, number: float, element: ir.Type | None = None) -> ir.Value:
    """A constant with the shape of `x`."""
    if isinstance(x.type, ir.VectorType):
        return ir.VectorType(element or x.type.element, x.type.count)([number] * x.type.count)
    return (element or x.type)(number)


def builtin(builder: ir.IRBuilder, name: str, *values: ir.Value) -> ir.Value:
    """One of LLVM's float intrinsics."""
    kind = values[0].type
    lanes = f"v{kind.count}" if isinstance(kind, ir.VectorType) else ""
    return call(builder, f"llvm.{name}.{lanes}f32", kind, *values)


def _polynomial(builder: ir.IRBuilder, x: ir.Value, terms: Sequence[float]) -> ir.Value:
    total = like(x, terms[-1])
    for term in reversed(terms[:-1]):
        total = builtin(builder, "fmuladd", total, x, like(x, term))
    return total


def _where(
    builder: ir.IRBuilder, x: ir.Value, relation: str, bound: float, then: ir.Value, other: ir.Value
) -> ir.Value:
    return builder.select(builder.fcmp_ordered(relation, x, like(x, bound)), then, other)


def exp(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Within 3e-7 of the result, but zero below 1e-37, which keeps slow subnormals out of what follows."""
    bounded = _where(builder, x, ">", 89, like(x, 89), _where(builder, x, "<", -86, like(x, -86), x))
    shifted = builtin(builder, "fmuladd", bounded, like(x, 1 / math.log(2)), like(x, _ROUNDER))
    whole, rest = builder.fsub(shifted, like(x, _ROUNDER)), bounded
    for part in (_LN2_HIGH, math.log(2) - _LN2_HIGH):
        rest = builtin(builder, "fmuladd", whole, like(x, -part), rest)
    # Half the power of two, since 2^128 is no float32. The series makes up for it.
    exponent = builder.add(builder.bitcast(shifted, like(x, 0, I32).type), like(x, 126, I32))
    power = builder.bitcast(builder.shl(exponent, like(x, 23, I32)), x.type)
    series = _polynomial(builder, rest, [2 / math.factorial(order) for order in range(7)])
    return _where(builder, x, "<", -85, like(x, 0), builder.fmul(series, power))


def _over_one_plus_exp(builder: ir.IRBuilder, numerator: ir.Value, x: ir.Value) -> ir.Value:
    return builder.fdiv(numerator, builder.fadd(like(x, 1), exp(builder, x)))


def sigmoid(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _over_one_plus_exp(builder, like(x, 1), builder.fneg(x))


def silu(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _over_one_plus_exp(builder, x, builder.fneg(x))


def tanh(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    size = builtin(builder, "fabs", x)
    far = builder.fsub(like(x, 1), _over_one_plus_exp(builder, like(x, 2), builder.fadd(size, size)))
    # Near zero that difference would lose its digits.
    series = _polynomial(builder, builder.fmul(x, x), (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835))
    return _where(builder, size, "<", 0.3, builder.fmul(x, series), builtin(builder, "copysign", far, x))


def gelu(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    line = _polynomial(builder, builtin(builder, "fabs", x), (1, _ERFC_SLOPE / math.sqrt(2)))
    series = _polynomial(builder, builder.fdiv(like(x, 1), line), [term / 2 for term in _ERFC_TERMS])
    tail = builder.fmul(series, exp(builder, builder.fmul(builder.fmul(x, like(x, -0.5)), x)))
    return builder.fmul(x, _where(builder, x, "<", 0, tail, builder.fsub(like(x, 1), tail)))


def gelu_tanh(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    slope = -2 * math.sqrt(2 / math.pi)
    inner = builder.fmul(x, _polynomial(builder, builder.fmul(x, x), (slope, 0.044715 * slope)))
    return _over_one_plus_exp(builder, x, inner)


def relu(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _where(builder, x, "<", 0, like(x, 0), x)


def bfloat16_bits(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The nearest bfloat16, ties to even."""
    bits, sixteen = builder.bitcast(x, like(x, 0, I32).type), like(x, 16, I32)
    half = builder.add(builder.and_(builder.lshr(bits, sixteen), like(x, 1, I32)), like(x, 0x7FFF, I32))
    nearest = builder.lshr(builder.add(bits, half), sixteen)
    kept = builder.select(builder.fcmp_ordered("==", x, x), nearest, like(x, 0x7FC0, I32))
    return builder.trunc(kept, like(x, 0, I16).type)


def for_numba(function: Function) -> Any:
    """The function of a float32, for Numba code to call."""

    @intrinsic
    def typed(typing: Any, x: Any) -> Any:
        return types.float32(types.float32), lambda context, builder, signature, values: function(builder, values[0])

    return typed
