"""Running a native worker on torch's own threads."""

import ctypes
import os
from typing import Any

import torch

# Looked up through torch, so that it is torch's OpenMP runtime: a second one would fight it for the cores.
_torch = ctypes.CDLL(torch._C.__file__)
_parallel_region = getattr(_torch, "GOMP_parallel", None)
if _parallel_region is not None:
    _parallel_region.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    _parallel_region.restype = None

# Where a waiting thread calls to give its core away. A thread that is alone never waits.
YIELD = ctypes.cast(_torch.sched_yield, ctypes.c_void_p).value if _parallel_region else 0


def _stay_alone() -> None:
    """A child has none of its parent's threads, and OpenMP would wait for them for ever."""
    global _parallel_region
    _parallel_region = None


if _parallel_region is not None:
    os.register_at_fork(after_in_child=_stay_alone)


def available() -> int:
    return torch.get_num_threads() if _parallel_region else 1


def run(worker: Any, words: int, threads: int) -> None:
    """Each thread calls the worker, a Numba `cfunc`, with the address `words`. The GIL is released meanwhile."""
    if threads > 1 and _parallel_region:
        _parallel_region(worker.address, words, threads, 0)
    else:
        _SERIAL(worker.address)(words)


_SERIAL = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
