"""One contender in a process of its own, so that none shares a thread pool, a compiler setting or a crash."""

import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from bench.contenders import CONTENDERS, random_tokens
from bench.runners import DECODE_STEPS, PROMPT_TOKENS, Runner

Job = int | Literal["decode"]  # A number is the length of a prefill.

# A turn repeats a short job for this long, since its first run finds the caches full of another model.
TURN_SECONDS = 0.5

_runner: Runner


class Worker:
    def __init__(self, threads: int, caches: Path | None) -> None:
        """`caches` is where the compilers keep their work; by default they start with nothing."""
        self._folder = tempfile.TemporaryDirectory()
        folder = str(caches or self._folder.name)
        os.makedirs(folder, exist_ok=True)
        # Libraries read these as they load, so the process must inherit them.
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["NUMBA_CACHE_DIR"] = folder
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._pool.submit(_quietly, function, *arguments).result()

    def close(self) -> None:
        self._pool.shutdown()
        self._folder.cleanup()


def build(name: str, load: Callable[[], nn.Module], jobs: list[Job]) -> tuple[float, float, list[Job]]:
    """The seconds to quantize or convert, the seconds from then to the first result, and the jobs that it can do."""
    global _runner
    lengths = [job for job in jobs if job != "decode"]
    model = load()
    start = time.perf_counter()
    _runner = CONTENDERS[name](model, max([*lengths, PROMPT_TOKENS + DECODE_STEPS + 1]))
    built = time.perf_counter()
    if _runner.decodes:
        _runner.decode(random_tokens(PROMPT_TOKENS), 2, lambda: False)
    else:
        _runner.prefill(random_tokens(PROMPT_TOKENS))
    first_result = time.perf_counter()
    if _runner.compiles:
        _compile_the_rest(lengths)
    del model
    gc.collect()
    return built - start, first_result - built, jobs if _runner.decodes else lengths


def _compile_the_rest(lengths: list[int]) -> None:
    _runner.decode(random_tokens(PROMPT_TOKENS), 4, lambda: False)
    with torch._dynamo.config.patch(recompile_limit=len(lengths) + 8, fail_on_recompile_limit_hit=True):
        for length in lengths:
            _runner.prefill(random_tokens(length))
    torch.compiler.set_stance("fail_on_recompile")


def take_turn(job: Job, most_seconds: float) -> float:
    """Tokens a second."""
    rates, start = [], time.perf_counter()
    while not rates or time.perf_counter() - start < TURN_SECONDS:
        if job == "decode":
            rates.append(_runner.decode_rate(random_tokens(PROMPT_TOKENS), DECODE_STEPS, most_seconds))
        else:
            rates.append(_runner.prefill_rate(random_tokens(job)))
    return statistics.median(rates)


def _quietly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Keeps logs out of the table, and returns only when this process's threads have stopped spinning."""
    sys.stdout = sys.stderr
    result = function(*arguments)
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.05)
        if time.process_time() - before < 0.005:
            break
    return result
