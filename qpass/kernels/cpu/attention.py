"""Scaled dot-product attention as one native function, which every thread of a parallel region runs.

A row is one query of one head. The rows that share a key head are taken together, query by query, so that they read
each key and value once. A part of the job is a bundle of them, with all its keys or a share of them. Shares are
merged by whichever thread finishes last, so no thread ever waits.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from qpass.kernels.cpu import isa
from qpass.kernels.cpu.attention_bundle import ONE, Sizes, attend, lay_out, merge, start_rows, write_rows
from qpass.kernels.cpu.attention_routines import all_routines
from qpass.kernels.cpu.attention_rows import SQUARE
from qpass.kernels.cpu.heap import allocate, clear, count_done, exchange, free
from qpass.kernels.cpu.memory import ceil_div, claim, inner, words_as
from qpass.kernels.cpu.native import call_at, compiled
from qpass.kernels.cpu.unpack import LINE

_MOST_NARROW_ROWS = 24
# A bundle's queries and sums stay in the L2 cache.
_BUNDLE_ROWS = 256
_WIDE_KEYS, _NARROW_KEYS = 132, 128
# Fewer keys than this are not worth a thread of their own.
_FEWEST_KEYS = 128
# Where keys are split, word 0 holds the address of the partial results above a counter of this many bits.
_COUNTER_BITS, _MOST_THREADS = 16, 1024


class Job(NamedTuple):
    """The int64 words that a worker is given. The first starts as zero, and is the workers' own from then on. Tensors
    are addresses, and their strides count elements."""

    claimed: int
    threads: int
    query: int
    key: int
    value: int
    mask: int  # Zero for none.
    out: int
    batch: int
    heads: int
    key_heads: int
    queries: int
    keys: int
    head_size: int
    value_size: int
    query_batch: int
    query_head: int
    query_row: int
    key_batch: int
    key_head: int
    key_row: int
    value_batch: int
    value_head: int
    value_row: int
    mask_batch: int
    mask_head: int
    mask_row: int
    out_batch: int
    out_head: int
    out_row: int
    is_causal: int
    scale: int  # The bits of a float32.
    is_bfloat16: int
    mask_is_bool: int


_read_job = words_as(Job)


@inner
def _shared_memory(words: Any, counters: int, size: int) -> int:
    """The same address for every thread of a job, with `counters` bytes of zeros before `size` more."""
    seen = exchange(words, 0, 0)
    while not seen >> _COUNTER_BITS:
        mine = allocate(counters + size)
        clear(mine, counters)
        if exchange(words, seen, seen + (mine << _COUNTER_BITS)) != seen:
            free(mine)
        seen = exchange(words, 0, 0)
    return (seen >> _COUNTER_BITS) & ((1 << 64 - _COUNTER_BITS) - 1)


@functools.cache
def worker(form: str | None = None) -> Any:
    """The compiled `void work(Job *)`. `form` names a float form other than the best."""
    name = form or next(dot.name for dot in isa.runnable() if not dot.rounds_input)

    def work(words: Any) -> None:
        job = _read_job(words)
        if not (job.batch and job.heads and job.queries and job.value_size):
            return
        wide, narrow, narrow_bfloat16 = all_routines(name)
        rows, threads = job.queries * (job.heads // job.key_heads), max(1, min(job.threads, _MOST_THREADS))
        is_wide = rows > _MOST_NARROW_ROWS or (job.head_size | job.value_size) % narrow.lanes != 0
        run = wide if is_wide else narrow_bfloat16 if job.is_bfloat16 else narrow
        item = 2 if job.is_bfloat16 else 4
        padded = ceil_div(job.head_size, SQUARE) * SQUARE, ceil_div(job.value_size, SQUARE) * SQUARE
        block = _WIDE_KEYS if is_wide else _NARROW_KEYS
        sizes = Sizes(item, 1 if job.mask_is_bool else item, int(is_wide), *padded, block)

        # Several parts a thread: by rows while they fill wide tiles, and then by keys.
        wanted = ceil_div(4 * threads, job.batch * job.key_heads) if is_wide and threads > 1 else 1
        bundle_rows = ceil_div(rows, max(wanted, ceil_div(rows, _BUNDLE_ROWS)) * run.width) * run.width
        head_bundles = ceil_div(rows, bundle_rows)
        bundles, splits = job.batch * job.key_heads * head_bundles, 1
        while bundles * splits < 4 * threads and bundles * splits % threads and job.keys >= (splits + 1) * _FEWEST_KEYS:
            splits += 1
        counter = (1 << _COUNTER_BITS) - 1 if splits > 1 else -1

        memory = allocate(lay_out(np.int64(0), sizes, bundle_rows, run.width).found + 2 * LINE)
        scratch = lay_out(memory, sizes, bundle_rows, run.width)
        part = claim(words) & counter
        while part < bundles * splits:
            bundle, split = part // splits, part % splits
            batch, key_head = bundle // head_bundles // job.key_heads, bundle // head_bundles % job.key_heads
            # Later queries first: under a causal mask they take longest.
            top = (head_bundles - 1 - bundle % head_bundles) * bundle_rows
            height = min(bundle_rows, rows - top)
            first, end = start_rows(job, run, sizes, scratch, batch, key_head, top, height)
            key = job.key + item * (batch * job.key_batch + key_head * job.key_head)
            value = job.value + item * (batch * job.value_batch + key_head * job.value_head)
            left, right = first + (end - first) * split // splits, first + (end - first) * (split + 1) // splits
            is_followed = splits == 1 and key_head + threads < job.key_heads
            following = key + item * (threads * job.key_head + first * job.key_row) if is_followed else 0
            attend(job, run, sizes, scratch, key, value, following, height, left, right)
            if splits == 1:
                write_rows(job, sizes, scratch, height)
            else:
                size, counters = scratch.staging - scratch.maxima, 8 * (bundles + 1)
                shared = _shared_memory(words, counters, bundles * splits * size)
                partials = shared + counters + bundle * splits * size
                call_at(run.copy, (scratch.maxima, partials + split * size, 0, 0, 1, size // 4, 4, ONE))
                if count_done(shared + 8 * bundle) == splits:
                    merge(sizes, scratch, height, partials, splits, size)
                    write_rows(job, sizes, scratch, height)
                    if count_done(shared + 8 * bundles) == bundles:
                        free(shared)
            part = claim(words) & counter
        free(memory)

    return compiled(work, f"attention_{name}")
