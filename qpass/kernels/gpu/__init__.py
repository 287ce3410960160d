"""GPU kernels, written in Triton."""

from qpass.kernels.gpu.launch import linear

NAME = "triton"

__all__ = ["NAME", "linear"]
