"""Benchmarks, run from the repository's root: `python -m bench.accuracy`, `bench.speed` and `bench.gpu`."""
