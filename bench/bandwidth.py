"""The fastest that this machine reads memory, whichever way of reading wins."""

import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numba
import numpy as np
import torch

# Far beyond any cache.
STREAMED_BYTES = 2**30
# One stream may not keep enough reads in flight to fill the bus.
STREAM_COUNTS = (1, 2, 3, 4, 6, 8)


def bytes_a_second(threads: int) -> float:
    # numpy asks for huge pages. No two pages are alike, so a host cannot have merged them.
    words = np.arange(STREAMED_BYTES // 8, dtype=np.int64)
    parts = np.array_split(words, threads)
    with ThreadPoolExecutor(threads) as pool:
        ways = [partial(lambda read: list(pool.map(read, parts)), _reader(count)) for count in STREAM_COUNTS]
        ways.append(torch.from_numpy(words).sum)
        return STREAMED_BYTES / min(min(timeit.repeat(way, number=1, repeat=8)) for way in ways)


def _reader(streams: int) -> Callable[[np.ndarray], int]:
    """Sums every word, going through that many stretches side by side."""

    @numba.njit(nogil=True)
    def read(words: np.ndarray) -> int:
        # Stretches a power of two apart would fight over the same sets of the cache.
        length, total = len(words) // streams - 72, 0
        rows = words[: streams * length].reshape(streams, length)
        for index in range(length):
            for stream in range(streams):
                total += rows[stream, index]
        return total + words[streams * length :].sum()

    return read
