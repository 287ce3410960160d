"""Kernels: `reference` defines each result, `cpu` and `gpu` compute it fast."""
