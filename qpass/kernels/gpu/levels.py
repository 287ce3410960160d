"""Reading a tile of weights. The twin is `reference.levels`.

`row` is a column of the site's outputs, and `part` says which `DEPTH` channels of each are read. Channels past the end
give some finite level, since the activations there are zero.
"""

import triton
import triton.language as tl

from qpass.kernels.gpu import ptx
from qpass.numerics import packing

_RUN = tl.constexpr(packing.RUN)
# Four threads share a row of a tensor core's left operand. Each widens a run of 4-bit codes, which is one 16-byte load
# with one step, and leaves the levels in its own registers. That shuffles the channels of each four runs.
SHUFFLED = 4 * packing.RUN
_SHUFFLED = tl.constexpr(SHUFFLED)
_BYTE_SIGNS = tl.constexpr(0x80808080 - 2**32)


@triton.jit
def _load_within(starts: tl.tensor, index: tl.tensor, LENGTH: tl.constexpr, RAGGED: tl.constexpr) -> tl.tensor:
    return tl.load(starts + index, index < LENGTH, 0) if RAGGED else tl.load(starts + index)


@triton.jit
def in_operand_order(values: tl.tensor) -> tl.tensor:
    """From `[rows, fours of runs, 4 runs, 4 int32 a run, 8 codes]` to rows in the order that a tensor core reads.

    A thread holds four bytes of a row at a time: every second code of an int32 as int8, or every fourth as float16.
    """
    ROWS: tl.constexpr = values.shape[0]
    HELD: tl.constexpr = 4 if values.dtype == tl.int8 else 2
    split = tl.reshape(values, (ROWS, values.shape[1], 4, 4, HELD, 8 // HELD))
    return tl.reshape(tl.permute(split, (0, 1, 3, 5, 2, 4)), (ROWS, values.numel // ROWS))


@triton.jit
def _decode(words: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`groups.decode`."""
    whole = words.to(tl.int32)
    if words.dtype == tl.uint8:
        step = (whole >> 4) + 1
        origin = step * ((whole & 15) + (2**BITS - 9)) >> 1
    else:
        step = (whole >> 8 & 255) + 1
        origin = step * (whole & 255)
    return step, origin


@triton.jit
def _words_of_runs(
    groups: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    STORED: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """The word of each run, as `[rows, fours of runs, 4 runs, 1]`."""
    GROUPS: tl.constexpr = (STORED + GROUP_SIZE - 1) // GROUP_SIZE
    if DEPTH % GROUP_SIZE == 0:  # Adjacent words load together, and ahead of time.
        group = part * (DEPTH // GROUP_SIZE) + tl.arange(0, DEPTH // GROUP_SIZE)[None, :]
        words = _load_within(groups + row * GROUPS, group, GROUPS, RAGGED)[:, :, None]
        words = tl.broadcast_to(words, (words.shape[0], words.shape[1], GROUP_SIZE // _RUN))
    else:
        group = (part * DEPTH + tl.arange(0, DEPTH // _RUN)[None, :] * _RUN) // GROUP_SIZE
        words = _load_within(groups + row * GROUPS, group, GROUPS, RAGGED)
    return tl.reshape(words, (row.shape[0], DEPTH // _SHUFFLED, 4, 1))


@triton.jit
def _stack(eight: tl.tuple) -> tl.tensor:
    """Along three new axes, in order."""
    even = tl.join(tl.join(eight[0], eight[4]), tl.join(eight[2], eight[6]))
    return tl.join(even, tl.join(tl.join(eight[1], eight[5]), tl.join(eight[3], eight[7])))


@triton.jit
def _byte_levels(eights: tl.tensor, step: tl.tensor, origin: tl.tensor) -> list[tl.tensor]:
    """Four levels a multiply-add. With 128 added each is a whole byte, so none carries into the next."""
    raised = (128 - origin) * 0x01010101
    even = ((eights & 0x0F0F0F0F) * step + raised) ^ _BYTE_SIGNS
    odd = ((eights >> 4 & 0x0F0F0F0F) * step + raised) ^ _BYTE_SIGNS
    return [((odd if i % 2 else even) >> i // 2 * 8).to(tl.int8) for i in (0, 1, 2, 3, 4, 5, 6, 7)]


@triton.jit
def _nibble_levels(
    codes: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    step: tl.tensor,
    origin: tl.tensor,
    INTEGER: tl.constexpr,
    STORED: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    # Triton widens in the tensor core's own layout only while all below is elementwise on loads and constants.
    starts = codes.to(tl.pointer_type(tl.int32)) + row * (STORED // 8)
    eights = _load_within(starts, part * (DEPTH // 8) + tl.arange(0, DEPTH // 8)[None, :], STORED // 8, RAGGED)
    eights = tl.reshape(eights, (row.shape[0], DEPTH // _SHUFFLED, 4, 4))
    levels = _byte_levels(eights, step, origin) if INTEGER else ptx.half_levels(eights, step, origin)
    return in_operand_order(_stack(levels))


@triton.jit
def _any_levels(
    codes: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    step: tl.tensor,
    origin: tl.tensor,
    BITS: tl.constexpr,
    STORED: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """A code at a time, from the one or two bytes that hold it."""
    BYTES: tl.constexpr = STORED // 8 * BITS
    bit = tl.arange(0, DEPTH)[None, :] * BITS
    byte = part * (DEPTH // 8 * BITS) + (bit >> 3)
    window = _load_within(codes + row * BYTES, byte, BYTES, RAGGED).to(tl.int32)
    if 8 % BITS:
        window |= _load_within(codes + row * BYTES, byte + 1, BYTES, True).to(tl.int32) << 8
    runs = tl.reshape(window >> (bit & 7) & (2**BITS - 1), (row.shape[0], DEPTH // _SHUFFLED, 4, _RUN))
    return tl.reshape(runs * step - origin, window.shape)


@triton.jit
def load(
    codes: tl.tensor,
    groups: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    INTEGER: tl.constexpr,
    STORED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NIBBLES: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Levels as int8, or as float32 with wide words.

    `NIBBLES` are 4-bit codes with narrow words. Theirs come `in_operand_order`, and unless `INTEGER`, as `half_levels`.
    """
    if groups is None:
        levels = _load_within(codes + row * STORED, part * DEPTH + tl.arange(0, DEPTH)[None, :], STORED, RAGGED)
    else:
        words = _words_of_runs(groups, row, part, STORED, GROUP_SIZE, DEPTH, RAGGED)
        step, origin = _decode(words, BITS)
        if NIBBLES:
            levels = _nibble_levels(codes, row, part, step, origin, INTEGER, STORED, DEPTH, RAGGED)
        else:
            levels = _any_levels(codes, row, part, step, origin, BITS, STORED, DEPTH, RAGGED)
            levels = levels.to(tl.int8 if words.dtype == tl.uint8 else tl.float32)
    return levels


@triton.jit(do_not_specialize=["start"])
def widen(
    codes: tl.tensor,
    groups: tl.tensor,
    widened: tl.tensor,
    start: tl.tensor,
    outputs: tl.tensor,
    PREPARED: tl.constexpr,
    STORED: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    NIBBLES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write the int8 levels of outputs from `start`, for a product with rows enough to repay that."""
    PARTS: tl.constexpr = (PREPARED + DEPTH - 1) // DEPTH
    column = (tl.program_id(0) // PARTS).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    part = tl.program_id(0) % PARTS
    row = start + tl.minimum(column, outputs - 1)
    levels = load(codes, groups, row, part, True, STORED, BITS, GROUP_SIZE, NIBBLES, DEPTH, STORED % DEPTH != 0)
    channel = part * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(widened + column * PREPARED + channel, levels, (column < outputs) & (channel < PREPARED))
