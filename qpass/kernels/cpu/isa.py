"""The dot-product instruction of each instruction set: the one parameter of the tile template."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, config

from qpass.numerics.packing import STEP

I8, I16, I32, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.FloatType()


@dataclass(frozen=True)
class Dot:
    """How one vector of codes, 4 inputs for each of `outputs`, meets 4 activations that are repeated across it."""

    name: str
    features: tuple[str, ...]  # What the CPU must have, by LLVM's names.
    registers: int
    outputs: int
    activation: type[np.generic]  # Codes are widened to this too.
    sums: ir.VectorType  # Where it has more lanes than `outputs`, neighbours are parts of one sum.
    accumulate: Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]  # (sums, weights, activations)
    weight_bias: int = 0  # Added to each code, for an instruction that takes one side unsigned.

    @property
    def rounds_input(self) -> bool:
        return self.activation is not np.float32

    @property
    def operand(self) -> ir.VectorType:
        return ir.VectorType({np.int8: I8, np.int16: I16, np.float32: F32}[self.activation], self.outputs * STEP)


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def shuffle(builder: ir.IRBuilder, vector: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def _vpdpbusd(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    # LLVM 22 takes these operands as bytes, and upgrades this older form when it parses it.
    operands = [builder.bitcast(operand, sums.type) for operand in (weights, activations)]
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, *operands)


def _vpmaddwd(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    # On 16-bit operands, because the byte form, vpmaddubsw, saturates.
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, weights, activations))


def _sdot(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, activations)


def _multiply_add(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    return builder.add(sums, builder.sext(builder.mul(weights, activations), sums.type))


def _fused_multiply_add(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{sums.type.count}f32", sums.type, weights, activations, sums)


# Best first, for integer activations and then for float ones.
_FORMS = (
    Dot("avx512_vnni", ("avx512vnni", "avx512bw"), 32, 16, np.int8, ir.VectorType(I32, 16), _vpdpbusd, 128),
    Dot("avx_vnni", ("avxvnni",), 16, 8, np.int8, ir.VectorType(I32, 8), _vpdpbusd, 128),
    Dot("avx2", ("avx2",), 16, 4, np.int16, ir.VectorType(I32, 8), _vpmaddwd),
    Dot("neon", ("dotprod",), 32, 4, np.int8, ir.VectorType(I32, 4), _sdot),
    Dot("portable", (), 8, 2, np.int16, ir.VectorType(I32, 8), _multiply_add),
    Dot("avx512_float", ("avx512f",), 32, 4, np.float32, ir.VectorType(F32, 16), _fused_multiply_add),
    Dot("avx2_float", ("avx2", "fma"), 16, 2, np.float32, ir.VectorType(F32, 8), _fused_multiply_add),
    Dot("portable_float", (), 16, 1, np.float32, ir.VectorType(F32, 4), _fused_multiply_add),
)
DOTS = {dot.name: dot for dot in _FORMS}


def runnable() -> list[Dot]:
    """Every form that Numba can compile for this machine, best first."""
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    present = features.split(",")
    return [dot for dot in DOTS.values() if all(f"+{feature}" in present for feature in dot.features)]
