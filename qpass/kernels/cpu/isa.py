"""The dot-product instruction of each instruction set: the parameter of the tile template."""

from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir
from numba.core import codegen, config

from qpass.kernels.cpu.vectors import F32, I8, I16, I32, call, view
from qpass.numerics.packing import STEP

MultiplyAdd = Callable[[ir.IRBuilder, ir.Value, ir.Value, ir.Value], ir.Value]  # (sums, weights, activations)


@dataclass(frozen=True)
class Dot:
    """How one vector of weights, `depth` for each of `outputs`, meets as many activations, repeated across it."""

    name: str
    features: tuple[str, ...]  # What the CPU must have, by LLVM's names.
    registers: int
    outputs: int
    element: ir.Type  # Of the activations. Weights are widened to it.
    sums: ir.VectorType  # Where it has more lanes than `outputs`, neighbours are parts of one sum.
    accumulate: MultiplyAdd
    weight_bias: int = 0  # Added to each weight, for an instruction that takes one side unsigned.
    # With this, grouped codes are summed as they are, and it applies steps and origins to the sums of each run.
    rescale: MultiplyAdd | None = None
    # The register class of the sums, where LLVM must keep the order written: its own order spills them.
    pinned: str = ""
    small_codes: "Dot | None" = None  # A faster instruction, exact only on the codes of narrow groups.

    @property
    def rounds_input(self) -> bool:
        return self.element != F32

    @property
    def depth(self) -> int:
        return STEP if self.rounds_input else 1

    @property
    def operand(self) -> ir.VectorType:
        return ir.VectorType(self.element, self.outputs * self.depth)

    @property
    def totals(self) -> ir.VectorType:
        return ir.VectorType(I32 if self.rounds_input else F32, self.outputs)


def _vpdpbusd(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    # LLVM 22 takes these operands as bytes, and upgrades this older form when it parses it.
    operands = [builder.bitcast(operand, sums.type) for operand in (weights, activations)]
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, *operands)


def _vpmaddwd(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    operands = [view(builder, operand, I16) for operand in (weights, activations)]
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.wd", sums.type, *operands))


def _vpmaddubsw(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    return builder.add(sums, call(builder, "llvm.x86.avx2.pmadd.ub.sw", sums.type, weights, activations))


def _sdot(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, weights, activations)


def _multiply_add(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    return builder.add(sums, builder.sext(builder.mul(weights, activations), sums.type))


def _fused_multiply_add(builder: ir.IRBuilder, sums: ir.Value, weights: ir.Value, activations: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{sums.type.count}f32", sums.type, weights, activations, sums)


def _float_form(name: str, features: tuple[str, ...], registers: int, outputs: int, pinned: str = "") -> Dot:
    sums = ir.VectorType(F32, outputs)
    return Dot(name, features, registers, outputs, F32, sums, _fused_multiply_add, 0, _fused_multiply_add, pinned)


# vpmaddubsw saturates on 8-bit codes. At 4 bits, a lane's 16 products of a run come to 16 * 15 * 128 at most.
_AVX2_BYTES = Dot("avx2_bytes", ("avx2",), 16, 8, I8, ir.VectorType(I16, 16), _vpmaddubsw, 0, _vpmaddwd, "v")

# Best first, for integer activations and then for float ones.
_FORMS = (
    Dot("avx512_vnni", ("avx512vnni", "avx512bw"), 32, 16, I8, ir.VectorType(I32, 16), _vpdpbusd, 128),
    Dot("avx_vnni", ("avxvnni",), 16, 8, I8, ir.VectorType(I32, 8), _vpdpbusd, 128),
    Dot("avx2", ("avx2",), 16, 4, I16, ir.VectorType(I32, 8), _vpmaddwd, small_codes=_AVX2_BYTES),
    Dot("neon", ("dotprod",), 32, 4, I8, ir.VectorType(I32, 4), _sdot),
    Dot("portable", (), 8, 2, I16, ir.VectorType(I32, 8), _multiply_add),
    _float_form("avx512_float", ("avx512f",), 32, 16, "v"),
    _float_form("avx2_float", ("avx2", "fma"), 16, 8, "v"),
    _float_form("portable_float", (), 16, 4),
)
DOTS = {dot.name: dot for dot in _FORMS}


def runnable() -> list[Dot]:
    """Every form that Numba can compile for this machine, best first."""
    features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    present = features.split(",")
    return [dot for dot in DOTS.values() if all(f"+{feature}" in present for feature in dot.features)]
