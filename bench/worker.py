"""A process of its own, so that no row shares a thread pool, a compiler setting or a crash."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

from huggingface_hub.constants import HF_HOME

_held: Any


class Worker:
    def __init__(self, threads: int, caches: Path | None = None) -> None:
        """`caches` is where the compilers keep their work; by default they start with nothing."""
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        folder = str(caches.resolve() if caches else self._folder.name)
        os.makedirs(folder, exist_ok=True)
        # Libraries read these as they load, so the process must inherit them.
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        os.environ["TMPDIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["NUMBA_CACHE_DIR"] = folder
        # Any other cache goes there too, but not the downloaded models.
        os.environ["XDG_CACHE_HOME"], os.environ["HF_HOME"] = folder, HF_HOME
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if error_type is KeyboardInterrupt:  # It may be minutes from the end of a call.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)
        self._pool.shutdown()
        self._folder.cleanup()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._pool.submit(_quietly, function, *arguments).result()

    def hold(self, make: Callable[..., Any], *arguments: Any) -> None:
        """Makes an object that stays in the process."""
        self.call(_hold, make, *arguments)

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Calls a method of that object."""
        return self.call(_ask, method, *arguments)


def _hold(make: Callable[..., Any], *arguments: Any) -> None:
    global _held
    _held = make(*arguments)


def _ask(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_held, *arguments)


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
