"""A plan at run time: one table of words, filled in with this call's sizes and addresses, and one native call."""

import array
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
import torch
from torch import Tensor
from torch.utils._sympy.printers import PythonPrinter

from qpass.backend.plan.steps import Job
from qpass.backend.plan.views import Address, Buffer, Size, View
from qpass.kernels import threads
from qpass.kernels.cpu import launch, replay

_ALIGNMENT = 64
_THREADS = sympy.Symbol("threads")


def evaluator(symbols: Sequence[sympy.Symbol], sizes: Any) -> Callable[..., Any]:
    """A function from the symbols' values to those of nested tuples of sizes."""

    def text(size: Any) -> str:
        if isinstance(size, tuple | list):
            return f"({''.join(f'{text(part)},' for part in size)})"
        return PythonPrinter().doprint(size)

    return eval(f"lambda {','.join(map(str, symbols))}: {text(sizes)}", {"math": math, "torch": torch})


class Plan:
    """Takes the tensors of `inputs` and then the symbols' values, and returns the tensors of `outputs`.

    It keeps nothing from one call to the next, so any number of threads may call it.
    """

    __name__ = "plan"

    def __init__(
        self,
        jobs: list[Job],
        inputs: list[Buffer],
        outputs: list[View],
        written: list[Buffer],
        symbols: list[sympy.Symbol],
    ) -> None:
        self.jobs, self._inputs, self._written = jobs, len(inputs), [inputs.index(buffer) for buffer in written]
        self._dtypes = [view.dtype for view in outputs]
        given = [*inputs, *(view.buffer for view in outputs)]
        slots, slot_bytes = _share_memory(jobs, set(given))

        words: list[Any] = [0] * replay.HEADER
        self._names = {}
        for job in jobs:
            self._names[len(words)] = job.name
            words += [job.worker, replay.JOB + 2 + len(job.words), job.work, 0, 0, 0, _THREADS, *job.words]
        words[replay.LENGTH], words[replay.YIELD] = len(words), threads.YIELD

        # A word is a constant plus two of a call's values: zero, the buffers' addresses, and the symbolic sizes.
        places = {buffer: 1 + place for place, buffer in enumerate(given)}
        places |= {buffer: 1 + len(given) + slot for buffer, slot in slots.items()}
        first_size = 1 + len(given) + len(slot_bytes) + 1
        sizes: dict[Size, int] = {}
        table = []
        for word in words:
            base, size = (places[word.buffer], word.offset) if isinstance(word, Address) else (0, word)
            is_fixed = isinstance(size, int | sympy.Integer)
            table.append(
                (int(size), base, 0) if is_fixed else (0, base, first_size + sizes.setdefault(size, len(sizes)))
            )
        self._constants, self._bases, self._extras = np.array(table, np.int64).T.copy()
        layouts = [(view.shape, view.strides) for view in outputs]
        self._sizes = evaluator([_THREADS, *symbols], (sum(job.work for job in jobs), slot_bytes, layouts, list(sizes)))
        self._worker = replay.worker()

    def __call__(self, *arguments: Any) -> list[Tensor]:
        inputs, count = arguments[: self._inputs], threads.available()
        work, slot_bytes, layouts, sizes = self._sizes(count, *arguments[self._inputs :])
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
            for (shape, strides), dtype in zip(layouts, self._dtypes, strict=True)
        ]
        slot_bytes = [_aligned(max(size, 0)) for size in slot_bytes]
        arena = np.empty(sum(slot_bytes) + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages, which fault less often.
        slots = itertools.accumulate(slot_bytes, initial=_aligned(arena.ctypes.data))
        values = np.frombuffer(array.array("q", [0, *map(Tensor.data_ptr, (*inputs, *outputs)), *slots, *sizes]), "q")
        words = self._constants + values.take(self._bases) + values.take(self._extras)

        threads.run(self._worker, words.ctypes.data, count if work >= launch.WORTH_THREADS else 1)
        if self._written:
            torch.autograd.graph.increment_version([inputs[index] for index in self._written])
        if failed := words[replay.FAILED_AT]:
            raise IndexError(f"An index is out of range in the compiled model's {self._names[failed]}")
        return outputs


def _aligned(number: int) -> int:
    return -(-number // _ALIGNMENT) * _ALIGNMENT


def _share_memory(jobs: list[Job], given: set[Buffer]) -> tuple[dict[Buffer, int], list[Size]]:
    """The slot of each temporary buffer, and the slots' sizes. One that is no longer read gives its slot away."""
    last_use = {buffer: index for index, job in enumerate(jobs) for buffer in job.buffers()}
    slots: dict[Buffer, int] = {}
    sizes: list[Size] = []
    free: dict[Size, list[int]] = {}
    for index, job in enumerate(jobs):
        temporaries = [buffer for buffer in dict.fromkeys(job.buffers()) if buffer not in given]
        for buffer in temporaries:
            if buffer not in slots and free.get(buffer.bytes):
                slots[buffer] = free[buffer.bytes].pop()
            elif buffer not in slots:
                slots[buffer] = len(sizes)
                sizes.append(buffer.bytes)
        for buffer in temporaries:
            if last_use[buffer] == index:
                free.setdefault(buffer.bytes, []).append(slots[buffer])
    return slots, sizes
