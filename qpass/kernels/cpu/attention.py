"""Scaled dot-product attention as one native function, which every thread of a parallel region runs.

A row is one query of one head. The rows that share a key head are taken together, query by query, so that they read
each key and value once. A bundle of them goes through its keys a block at a time, with a running softmax.
"""

import functools
import math
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from qpass.kernels.cpu import isa
from qpass.kernels.cpu.attention_routines import Routines, all_routines
from qpass.kernels.cpu.attention_rows import SQUARE
from qpass.kernels.cpu.functions import exp, for_numba
from qpass.kernels.cpu.heap import allocate, clear, count_done, exchange, free, pointer_to
from qpass.kernels.cpu.memory import claim, to_bfloat16
from qpass.kernels.cpu.native import call_at, compiled
from qpass.kernels.cpu.unpack import LINE

_MOST_NARROW_ROWS = 24
# A bundle's queries and sums stay in the L2 cache.
_BUNDLE_ROWS = 256
_WIDE_KEYS, _NARROW_KEYS = 132, 32
# Fewer keys than this are not worth a thread of their own.
_FEWEST_KEYS = 128
# Where keys are split, word 0 holds the address of the partial results above a counter of this many bits.
_COUNTER_BITS, _MOST_THREADS = 16, 1024
# Masks often hold the lowest float in place of minus infinity. Beside any higher key, such a key has no weight.
_ONE, _NEGLIGIBLE, _EXCLUDED = (int(np.float32(number).view(np.int32)) for number in (1, -1e30, -math.inf))

_exp = for_numba(exp)
# Only Numba calls these, and wrappers would take as long to compile as they do.
_inner = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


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


class _Scratch(NamedTuple):
    """A thread's addresses. Up to `queries`, each has an entry for every row of a bundle."""

    outs: int  # int64: where its result goes.
    masks: int  # int64: its mask, or zero if `firsts` and `ends` say all that the mask does.
    firsts: int
    ends: int
    maxima: int
    totals: int
    decay: int
    queries: int
    sums: int
    staging: int  # One tile, before or after it is transposed.
    scores: int
    keys: int  # A block as float32, for wide tiles.
    values: int
    found: int


class _Sizes(NamedTuple):
    item: int  # Bytes in a number.
    mask_item: int
    is_wide: int
    query: int  # Floats kept for a row.
    sum: int
    block: int  # Keys.


@intrinsic
def _read_job(typing: Any, words: Any) -> Any:
    job = types.NamedUniTuple(types.int64, len(Job._fields), Job)

    def generate(context: Any, builder: Any, signature: Any, values: list[Any]) -> Any:
        return builder.load(builder.bitcast(values[0], context.get_value_type(job).as_pointer()))

    return job(words), generate


@_inner
def _ceil_div(total: int, size: int) -> int:
    return (total + size - 1) // size


@_inner
def _lay_out(start: int, sizes: _Sizes, rows: int, width: int) -> _Scratch:
    column = _ceil_div(4 * rows, LINE) * LINE
    outs = _ceil_div(start, LINE) * LINE
    queries = outs + 9 * column
    sums = queries + 4 * rows * sizes.query
    staging = sums + 4 * rows * sizes.sum
    scores = staging + 4 * width * (sizes.query + sizes.sum)
    keys = scores + 4 * width * (sizes.block + LINE)
    values = keys + sizes.is_wide * sizes.block * (4 * sizes.query + LINE)
    found = values + sizes.is_wide * sizes.block * (4 * sizes.sum + LINE)
    at = outs + 4 * column
    columns = at, at + column, at + 2 * column, at + 3 * column, at + 4 * column
    return _Scratch(outs, outs + 2 * column, *columns, queries, sums, staging, scores, keys, values, found)


@_inner
def _start_rows(
    job: Job, run: Routines, sizes: _Sizes, scratch: _Scratch, batch: int, key_head: int, top: int, rows: int
) -> tuple[int, int]:
    """Read a bundle's queries and masks, and return the first key and the end of the keys that any attends to."""
    group, found = job.heads // job.key_heads, pointer_to(scratch.found, np.int64)
    clear(scratch.outs, scratch.staging - scratch.outs)
    first, end, scanned, scanned_keys = job.keys, 0, 0, 0
    for row in range(rows):
        query, head, lane = (top + row) // group, key_head * group + (top + row) % group, row % run.width
        source = job.query + sizes.item * (batch * job.query_batch + head * job.query_head + query * job.query_row)
        tile = scratch.queries + 4 * (row - lane) * sizes.query
        target = (scratch.staging if sizes.is_wide else tile) + 4 * lane * sizes.query
        call_at(run.copy, (source, target, 0, 0, 1, job.head_size, sizes.item, job.scale))
        if sizes.is_wide and (lane == run.width - 1 or row == rows - 1):
            clear(target + 4 * sizes.query, 4 * (run.width - 1 - lane) * sizes.query)
            call_at(run.transpose, (scratch.staging, tile, run.width, sizes.query))

        keys = min(job.keys, query + 1) if job.is_causal else job.keys
        mask = job.mask + sizes.mask_item * (batch * job.mask_batch + head * job.mask_head + query * job.mask_row)
        if not job.mask:
            found[0], found[1], found[2] = 0, keys, keys
        elif mask != scanned or keys != scanned_keys:
            call_at(run.scan, (mask, scratch.found, keys, sizes.mask_item, _NEGLIGIBLE))
            if not found[1]:
                call_at(run.scan, (mask, scratch.found, keys, sizes.mask_item, _EXCLUDED))
            scanned, scanned_keys = mask, keys
        out = job.out + sizes.item * (batch * job.out_batch + head * job.out_head + query * job.out_row)
        pointer_to(scratch.outs, np.int64)[row] = out
        pointer_to(scratch.masks, np.int64)[row] = mask if found[2] < found[1] - found[0] else 0
        pointer_to(scratch.firsts, np.int32)[row] = found[0]
        pointer_to(scratch.ends, np.int32)[row] = found[1]
        pointer_to(scratch.maxima, np.float32)[row] = -math.inf
        first, end = min(first, found[0]), max(end, found[1])
    return first, end


@_inner
def _live_keys(
    run: Routines, sizes: _Sizes, scratch: _Scratch, top: int, height: int, left: int, right: int
) -> tuple[int, int]:
    """Of the keys from `left` to `right`, the first and the end of those that any row of a tile attends to."""
    found, first, end = pointer_to(scratch.found, np.int64), right, left
    for row in range(top, top + height):
        row_first, row_end = pointer_to(scratch.firsts, np.int32)[row], pointer_to(scratch.ends, np.int32)[row]
        low, high = max(left, np.int64(row_first)), min(right, np.int64(row_end))
        mask = pointer_to(scratch.masks, np.int64)[row]
        if mask and low < high and (low < first or high > end):
            call_at(run.scan, (mask + low * sizes.mask_item, scratch.found, high - low, sizes.mask_item, _EXCLUDED))
            low, high = low + found[0], low + found[1]
        if low < high:
            first, end = min(first, low), max(end, high)
    return first, end


@_inner
def _attend(
    job: Job, run: Routines, sizes: _Sizes, scratch: _Scratch, key: int, value: int, rows: int, first: int, end: int
) -> None:
    """Add the keys from `first` to `end` to a bundle's sums."""
    key_stride, value_stride = sizes.item * job.key_row, sizes.item * job.value_row
    # A line more than a copied row needs, so that a column does not fall into a few sets of the cache.
    key_step = 4 * sizes.query + LINE if sizes.is_wide else key_stride
    value_step = 4 * sizes.sum + LINE if sizes.is_wide else value_stride
    for left in range(first, end, sizes.block):
        right, is_copied = min(end, left + sizes.block), False
        keys, values = key + left * key_stride, value + left * value_stride
        for top in range(0, rows, run.width):
            height = min(run.width, rows - top)
            low, high = _live_keys(run, sizes, scratch, top, height, left, right)
            if low >= high:
                continue
            if sizes.is_wide and not is_copied:
                count = right - left
                call_at(run.copy, (keys, scratch.keys, key_stride, key_step, count, job.head_size, sizes.item, _ONE))
                call_at(
                    run.copy,
                    (values, scratch.values, value_stride, value_step, count, job.value_size, sizes.item, _ONE),
                )
                keys, values, is_copied = scratch.keys, scratch.values, True
            live_keys, live_values = keys + (low - left) * key_step, values + (low - left) * value_step
            queries, sums = scratch.queries + 4 * top * sizes.query, scratch.sums + 4 * top * sizes.sum
            scores, decay, count, at = scratch.scores, scratch.decay, high - low, 4 * top

            call_at(run.score, (live_keys, queries, scores, decay, live_values, key_step, count, job.head_size, height))
            for lane in range(height):
                mask = pointer_to(scratch.masks, np.int64)[top + lane]
                if mask:
                    call_at(
                        run.bias, (mask + low * sizes.mask_item, scores + 4 * lane, count, sizes.mask_item, run.width)
                    )
            state = scratch.firsts + at, scratch.ends + at, scratch.maxima + at, scratch.totals + at
            call_at(run.softmax, (scores, *state, decay, low, high))
            ahead = key + right * key_stride
            call_at(
                run.add_values, (live_values, sums, scores, decay, ahead, value_step, count, job.value_size, height)
            )

    for top in range(0, rows if sizes.is_wide else 0, run.width):
        sums, size = scratch.sums + 4 * top * sizes.sum, run.width * sizes.sum
        call_at(run.copy, (sums, scratch.staging, 0, 0, 1, size, 4, _ONE))
        call_at(run.transpose, (scratch.staging, sums, sizes.sum, run.width))


@_inner
def _write_rows(job: Job, sizes: _Sizes, scratch: _Scratch, rows: int) -> None:
    for row in range(rows):
        out, total = pointer_to(scratch.outs, np.int64)[row], pointer_to(scratch.totals, np.float32)[row]
        sums, share = pointer_to(scratch.sums + 4 * row * sizes.sum, np.float32), np.float32(1) / total
        if total == 0:
            clear(out, sizes.item * job.value_size)
        elif job.is_bfloat16:
            for i in range(job.value_size):
                pointer_to(out, np.uint16)[i] = to_bfloat16(sums[i] * share)
        else:
            for i in range(job.value_size):
                pointer_to(out, np.float32)[i] = sums[i] * share


@_inner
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


@_inner
def _merge(sizes: _Sizes, scratch: _Scratch, rows: int, partials: int, splits: int, split_bytes: int) -> None:
    """Each partial result is a copy of a thread's scratch, from its maxima on. They are added in a fixed order."""
    for row in range(rows):
        highest, total = np.float32(np.finfo(np.float32).min), np.float32(0)
        for split in range(splits):
            highest = max(highest, pointer_to(partials + split * split_bytes, np.float32)[row])
        sums = scratch.sums + 4 * row * sizes.sum
        clear(sums, 4 * sizes.sum)
        for split in range(splits):
            offset = partials + split * split_bytes - scratch.maxima
            weight = _exp(pointer_to(scratch.maxima + offset, np.float32)[row] - highest)
            total += weight * pointer_to(scratch.totals + offset, np.float32)[row]
            for i in range(sizes.sum):
                pointer_to(sums, np.float32)[i] += weight * pointer_to(sums + offset, np.float32)[i]
        pointer_to(scratch.totals, np.float32)[row] = total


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
        padded = _ceil_div(job.head_size, SQUARE) * SQUARE, _ceil_div(job.value_size, SQUARE) * SQUARE
        block = _WIDE_KEYS if is_wide else _NARROW_KEYS
        sizes = _Sizes(item, 1 if job.mask_is_bool else item, np.int64(is_wide), *padded, block)

        # Several parts a thread: by rows while they fill wide tiles, and then by keys.
        wanted = _ceil_div(4 * threads, job.batch * job.key_heads) if is_wide and threads > 1 else 1
        bundle_rows = _ceil_div(rows, max(wanted, _ceil_div(rows, _BUNDLE_ROWS)) * run.width) * run.width
        head_bundles = _ceil_div(rows, bundle_rows)
        bundles, splits = job.batch * job.key_heads * head_bundles, 1
        while bundles * splits < 4 * threads and bundles * splits % threads and job.keys >= (splits + 1) * _FEWEST_KEYS:
            splits += 1
        counter = (1 << _COUNTER_BITS) - 1 if splits > 1 else -1

        memory = allocate(_lay_out(np.int64(0), sizes, bundle_rows, run.width).found + 2 * LINE)
        scratch = _lay_out(memory, sizes, bundle_rows, run.width)
        part = claim(words) & counter
        while part < bundles * splits:
            bundle, split = part // splits, part % splits
            batch, key_head = bundle // head_bundles // job.key_heads, bundle // head_bundles % job.key_heads
            # Later queries first: under a causal mask they take longest.
            top = (head_bundles - 1 - bundle % head_bundles) * bundle_rows
            height = min(bundle_rows, rows - top)
            first, end = _start_rows(job, run, sizes, scratch, batch, key_head, top, height)
            key = job.key + item * (batch * job.key_batch + key_head * job.key_head)
            value = job.value + item * (batch * job.value_batch + key_head * job.value_head)
            left, right = first + (end - first) * split // splits, first + (end - first) * (split + 1) // splits
            _attend(job, run, sizes, scratch, key, value, height, left, right)
            if splits == 1:
                _write_rows(job, sizes, scratch, height)
            else:
                size, counters = scratch.staging - scratch.maxima, 8 * (bundles + 1)
                shared = _shared_memory(words, counters, bundles * splits * size)
                partials = shared + counters + bundle * splits * size
                call_at(run.copy, (scratch.maxima, partials + split * size, 0, 0, 1, size // 4, 4, _ONE))
                if count_done(shared + 8 * bundle) == splits:
                    _merge(sizes, scratch, height, partials, splits, size)
                    _write_rows(job, sizes, scratch, height)
                    if count_done(shared + 8 * bundles) == bundles:
                        free(shared)
            part = claim(words) & counter
        free(memory)

    return compiled(work, f"attention_{name}")
