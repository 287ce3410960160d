"""Kernels: `reference` defines each result, `cpu` and `gpu` compute it fast."""

from qpass.kernels import threads  # noqa: F401 (it must see a fork that comes before the first kernel is loaded)
