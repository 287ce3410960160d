"""A bundle of rows that share a key head, on its way through the keys: a block at a time, with a running softmax."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qpass.kernels.cpu.attention_routines import Routines
from qpass.kernels.cpu.attention_tiles import weight_of
from qpass.kernels.cpu.functions import for_numba
from qpass.kernels.cpu.heap import clear, pointer_to
from qpass.kernels.cpu.memory import ceil_div, inner, to_bfloat16
from qpass.kernels.cpu.native import call_at
from qpass.kernels.cpu.unpack import LINE

if TYPE_CHECKING:
    from qpass.kernels.cpu.attention import Job

# Masks often hold the lowest float in place of minus infinity. Beside any higher key, such a key has no weight.
ONE, _NEGLIGIBLE, _EXCLUDED = (int(np.float32(number).view(np.int32)) for number in (1, -1e30, -math.inf))

_weight_of = for_numba(weight_of)


class Scratch(NamedTuple):
    """A thread's addresses. Up to `queries`, each has an entry for every row of a bundle."""

    outs: int  # int64: where its result goes.
    masks: int  # int64: its row of the mask.
    is_biased: int  # Whether the mask does more than `firsts` and `ends` say.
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


class Sizes(NamedTuple):
    item: int  # Bytes in a number.
    mask_item: int
    is_wide: int
    query: int  # Floats kept for a row.
    sum: int
    block: int  # Keys.


@inner
def lay_out(start: int, sizes: Sizes, rows: int, width: int) -> Scratch:
    column = ceil_div(4 * rows, LINE) * LINE
    outs = ceil_div(start, LINE) * LINE
    queries = outs + 10 * column
    sums = queries + 4 * rows * sizes.query
    staging = sums + 4 * rows * sizes.sum
    scores = staging + 4 * width * (sizes.query + sizes.sum)
    keys = scores + 4 * width * (sizes.block + LINE)
    values = keys + sizes.is_wide * sizes.block * (4 * sizes.query + LINE)
    found = values + sizes.is_wide * sizes.block * (4 * sizes.sum + LINE)
    at = outs + 4 * column
    columns = at, at + column, at + 2 * column, at + 3 * column, at + 4 * column, at + 5 * column
    return Scratch(outs, outs + 2 * column, *columns, queries, sums, staging, scores, keys, values, found)


@inner
def start_rows(
    job: "Job", run: Routines, sizes: Sizes, scratch: Scratch, batch: int, key_head: int, top: int, rows: int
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
        call_at(run.copy, (source, target, sizes.item * job.query_row, 0, 1, job.head_size, sizes.item, job.scale))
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
        pointer_to(scratch.masks, np.int64)[row] = mask
        pointer_to(scratch.is_biased, np.int32)[row] = found[2] < found[1] - found[0]
        pointer_to(scratch.firsts, np.int32)[row] = found[0]
        pointer_to(scratch.ends, np.int32)[row] = found[1]
        pointer_to(scratch.maxima, np.float32)[row] = -math.inf
        first, end = min(first, found[0]), max(end, found[1])
    # Lanes with no row would otherwise send every key through the softmax's slow test.
    for row in range(rows, ceil_div(rows, run.width) * run.width):
        pointer_to(scratch.ends, np.int32)[row] = end
    return first, end


@inner
def _live_keys(
    run: Routines, sizes: Sizes, scratch: Scratch, top: int, height: int, left: int, right: int
) -> tuple[int, int, int]:
    """Of the keys from `left` to `right`, the first and the end of those that any row of a tile attends to, and
    whether its masks must be added."""
    found, first, end, any_biased = pointer_to(scratch.found, np.int64), right, left, 0
    for row in range(top, top + height):
        low = max(left, pointer_to(scratch.firsts, np.int32)[row])
        high = min(right, pointer_to(scratch.ends, np.int32)[row])
        is_biased = pointer_to(scratch.is_biased, np.int32)[row]
        if is_biased and low < high and (low < first or high > end):
            mask = pointer_to(scratch.masks, np.int64)[row] + low * sizes.mask_item
            call_at(run.scan, (mask, scratch.found, high - low, sizes.mask_item, _EXCLUDED))
            low, high = low + found[0], low + found[1]
        if low < high:
            first, end = min(first, low), max(end, high)
        any_biased |= is_biased
    return first, end, any_biased


@inner
def attend(
    job: "Job",
    run: Routines,
    sizes: Sizes,
    scratch: Scratch,
    key: int,
    value: int,
    following: int,
    rows: int,
    first: int,
    end: int,
) -> None:
    """Add the keys from `first` to `end` to a bundle's sums. `following` is the likely next key, or zero."""
    key_stride, value_stride = sizes.item * job.key_row, sizes.item * job.value_row
    # A line more than a copied row needs, so that a column does not fall into a few sets of the cache.
    key_step = 4 * sizes.query + LINE if sizes.is_wide else key_stride
    value_step = 4 * sizes.sum + LINE if sizes.is_wide else value_stride
    for left in range(first, end, sizes.block):
        right, is_copied = min(end, left + sizes.block), False
        keys, values = key + left * key_stride, value + left * value_stride
        for top in range(0, rows, run.width):
            height = min(run.width, rows - top)
            low, high, is_biased = _live_keys(run, sizes, scratch, top, height, left, right)
            if low >= high:
                continue
            if sizes.is_wide and not is_copied:
                count = right - left
                call_at(run.copy, (keys, scratch.keys, key_stride, key_step, count, job.head_size, sizes.item, ONE))
                call_at(
                    run.copy,
                    (values, scratch.values, value_stride, value_step, count, job.value_size, sizes.item, ONE),
                )
                keys, values, is_copied = scratch.keys, scratch.values, True
            live_keys, live_values = keys + (low - left) * key_step, values + (low - left) * value_step
            queries, sums = scratch.queries + 4 * top * sizes.query, scratch.sums + 4 * top * sizes.sum
            scores, decay, count, at = scratch.scores, scratch.decay, high - low, 4 * top

            call_at(run.score, (live_keys, queries, scores, decay, live_values, key_step, count, job.head_size, height))
            if is_biased:
                call_at(run.bias, (scratch.masks + 8 * top, scores, low, count, sizes.mask_item, run.width, height))
            state = scratch.firsts + at, scratch.ends + at, scratch.maxima + at, scratch.totals + at
            call_at(run.softmax, (scores, *state, decay, low, high))
            # The prefetch takes rows to be contiguous.
            ahead = key + right * key_stride if right < end else following
            ahead = ahead if ahead and job.key_row == job.head_size else live_values
            call_at(
                run.add_values, (live_values, sums, scores, decay, ahead, value_step, count, job.value_size, height)
            )

    for top in range(0, rows if sizes.is_wide else 0, run.width):
        sums, size = scratch.sums + 4 * top * sizes.sum, run.width * sizes.sum
        call_at(run.copy, (sums, scratch.staging, 0, 0, 1, size, 4, ONE))
        call_at(run.transpose, (scratch.staging, sums, sizes.sum, run.width))


@inner
def write_rows(job: "Job", sizes: Sizes, scratch: Scratch, rows: int) -> None:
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


@inner
def merge(sizes: Sizes, scratch: Scratch, rows: int, partials: int, splits: int, split_bytes: int) -> None:
    """Each partial result is a copy of a thread's scratch, from its maxima on. They are added in a fixed order."""
    for row in range(rows):
        highest, total = np.float32(np.finfo(np.float32).min), np.float32(0)
        for split in range(splits):
            highest = max(highest, pointer_to(partials + split * split_bytes, np.float32)[row])
        sums = scratch.sums + 4 * row * sizes.sum
        clear(sums, 4 * sizes.sum)
        for split in range(splits):
            offset = partials + split * split_bytes - scratch.maxima
            weight = _weight_of(pointer_to(scratch.maxima + offset, np.float32)[row] - highest)
            total += weight * pointer_to(scratch.totals + offset, np.float32)[row]
            for i in range(sizes.sum):
                pointer_to(sums, np.float32)[i] += weight * pointer_to(sums + offset, np.float32)[i]
        pointer_to(scratch.totals, np.float32)[row] = total
