"""CPU kernels, written in Numba around LLVM's vector instructions."""

from qpass.kernels.cpu.launch import BEST, linear, weight_rows

NAME = f"cpu {BEST[True]}"

__all__ = ["NAME", "linear", "weight_rows"]
