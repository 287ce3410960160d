"""The most integer multiply-adds that this CPU does a second: its exact dot-product instruction, on registers alone."""

import platform
import timeit
from concurrent.futures import ThreadPoolExecutor

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from qpass.kernels.cpu import BEST, isa
from qpass.kernels.cpu.vectors import pin

DOT = isa.DOTS[BEST[True]]
SUMS, TURNS = 12, 20_000_000
VECTOR_REGISTER = "w" if platform.machine() in ("arm64", "aarch64") else "v"


def _opaque(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """No instruction, but LLVM can no longer tell that the work repeats."""
    return pin(builder, value, VECTOR_REGISTER)


@intrinsic
def _accumulate(typing, turns):
    def generate(context, builder, signature, arguments):
        sums = [cgutils.alloca_once_value(builder, DOT.sums(None)) for _ in range(SUMS)]
        ones = _opaque(builder, DOT.operand([1] * DOT.operand.count))
        held = cgutils.alloca_once_value(builder, ones)
        with cgutils.for_range(builder, arguments[0]):
            for total in sums:
                operand = _opaque(builder, builder.load(held))
                builder.store(operand, held)
                builder.store(DOT.accumulate(builder, builder.load(total), operand, operand), total)
        for total in sums:
            _opaque(builder, builder.load(total))

    return numba.void(numba.int64), generate


@numba.njit(nogil=True)
def _spin(turns: int) -> None:
    _accumulate(turns)


def multiply_adds_a_second(threads: int) -> float:
    with ThreadPoolExecutor(threads) as pool:
        seconds = min(timeit.repeat(lambda: list(pool.map(_spin, [TURNS] * threads)), number=1, repeat=10))
    return threads * TURNS * SUMS * DOT.operand.count / seconds
