"""Many jobs, one after the other, as one native call in one parallel region.

There is no barrier. A thread that finds no part left to claim waits only for those that are still inside the job, so
one that is late, or has lost its core, holds up nobody.
"""

import functools
from typing import Any

import numba

from qpass.kernels.cpu.memory import THREADS, add, peek
from qpass.kernels.cpu.native import call_at, call_with, compiled

# The words before the first step.
LENGTH, YIELD, FAILED_AT, HEADER = range(4)
# A step's words before its job. A step whose WORK is under WORTH_SHARING is left to one thread.
WORKER, SIZE, WORK, INSIDE, TAKEN, JOB = range(6)
WORTH_SHARING = 2**14
_PATIENCE = 2**14


@numba.njit(forceinline=True)
def _run_step(words: Any, at: int) -> bool:
    call_with(words[at + WORKER], words, at + JOB)
    if not peek(words, at + JOB + THREADS):
        words[FAILED_AT] = at
        return False
    return True


def _work(words: Any) -> None:
    at, length = HEADER, words[LENGTH]
    while at < length and not peek(words, FAILED_AT):
        first = at
        add(words, first + INSIDE, 1)
        if words[at + WORK] >= WORTH_SHARING:
            _run_step(words, at)
            at += words[at + SIZE]
        else:
            # Handing a small step to another thread takes longer than the step, so one thread takes a run of them.
            is_mine = add(words, first + TAKEN, 1) == 0
            while at < length and words[at + WORK] < WORTH_SHARING:
                is_mine = is_mine and _run_step(words, at)
                at += words[at + SIZE]
        add(words, first + INSIDE, -1)
        turns = 0
        while peek(words, first + INSIDE):
            turns += 1
            if turns > _PATIENCE:
                call_at(words[YIELD], (0,))


@functools.cache
def worker() -> Any:
    return compiled(_work, "replay")
