"""Which kernel and tile serve a product. The tables are priors; `python -m bench.gpu --sweep` measures others."""

import functools
import math
from typing import NamedTuple

import torch
import triton


class Chip(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one program can have

    @property
    def holds_step_in_registers(self) -> bool:
        """Only data-centre chips from Hopper on multiply straight from shared memory."""
        return not 90 <= self.capability < 120


A100 = Chip(80, 108, 163 * 1024)
H100 = Chip(90, 132, 227 * 1024)


class Tile(NamedTuple):
    """One program's share of a product. A tile of one row is the GEMV's; any other is the GEMM's."""

    rows: int
    outputs: int
    depth: int  # channels a step
    warps: int
    stages: int  # steps in flight
    splits: int = 1  # programs that share the channels


_GEMV = Tile(1, 8, 2048, 4, 1)

# For each dtype of prepared rows: the most rows that a tile serves, and the tile. Few rows wait on memory, so their
# tiles are narrow, to reach every multiprocessor, and deep. Many rows wait on the tensor cores, so theirs are large.
TABLES: dict[torch.dtype, dict[float, Tile]] = {
    torch.int8: {
        1: _GEMV,
        16: Tile(16, 32, 256, 2, 5),
        32: Tile(32, 64, 256, 4, 4),
        128: Tile(64, 64, 256, 4, 4),
        512: Tile(64, 128, 128, 4, 4),
        # Triton waits for each integer `wgmma` at once. Two of these fit a multiprocessor, to fill each other's waits.
        math.inf: Tile(128, 128, 128, 4, 3),
    },
    torch.float16: {
        1: _GEMV,
        16: Tile(16, 64, 256, 4, 4),
        128: Tile(64, 64, 128, 4, 4),
        512: Tile(128, 128, 64, 8, 4),
        math.inf: Tile(256, 128, 64, 8, 4),
    },
    torch.float32: {
        1: _GEMV,
        16: Tile(16, 64, 128, 4, 3),
        math.inf: Tile(64, 128, 64, 8, 3),
    },
}

# A warp with this many sums has no registers left to hold a step, and spills.
_CROWDED_WARP = 64 * 64
_MOST_SPLITS = 8
# A split costs a launch, which a program with fewer channels than this does not earn back.
_SHORTEST_SPLIT = 2048
# The least that an int8 `tl.dot` takes.
_SHALLOWEST = 32


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter.
        return H100
    found = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Chip(10 * found.major + found.minor, found.multi_processor_count, shared_bytes)


def choose(rows: int, outputs: int, padded: int, dtype: torch.dtype, chip: Chip) -> Tile:
    """The table's tile, fitted to the width and the chip, and split where it would leave half the chip idle."""
    tile = next(tile for most, tile in TABLES[dtype].items() if rows <= most)
    if chip.holds_step_in_registers and tile.rows * tile.outputs >= _CROWDED_WARP * tile.warps:
        tile = tile._replace(rows=128, outputs=128, warps=8)
    tile = tile._replace(depth=min(tile.depth, max(triton.next_power_of_2(padded), _SHALLOWEST)))
    if tile.rows == 1:
        return tile
    splits = min(chip.multiprocessors // tile_count(tile, rows, outputs), padded // _SHORTEST_SPLIT, _MOST_SPLITS)
    return tile._replace(stages=min(tile.stages, most_stages(tile, dtype, chip)), splits=max(splits, 1))


def tile_count(tile: Tile, rows: int, outputs: int) -> int:
    return triton.cdiv(rows, tile.rows) * triton.cdiv(outputs, tile.outputs)


def most_stages(tile: Tile, dtype: torch.dtype, chip: Chip) -> int:
    """How many of the GEMM's steps fit in shared memory."""
    buffers = chip.shared_bytes // (tile.depth * (tile.outputs + tile.rows * dtype.itemsize))
    return buffers + chip.holds_step_in_registers
