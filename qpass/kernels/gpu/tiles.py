"""Which kernel and tile serve a product. `python -m bench.gpu --tile` times others."""

import functools
import math
from typing import NamedTuple

import torch
import triton

from qpass.kernels.operands import Operands
from qpass.numerics import groups


class Chip(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one program can have

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= 90

    @property
    def holds_step_in_registers(self) -> bool:
        """Only data-centre chips from Hopper on multiply straight from shared memory."""
        return not 90 <= self.capability < 120


A100 = Chip(80, 108, 163 * 1024)
H100 = Chip(90, 132, 227 * 1024)


class Tile(NamedTuple):
    """One program's share of a product."""

    rows: int
    outputs: int
    depth: int  # channels a slice; with groups, a multiple of 128
    warps: int
    stages: int  # steps in flight
    slices: int = 1  # a step's; see `gemm`
    splits: int = 1  # programs that share the channels
    persistent: bool = False  # for `hopper.persistent_gemm`


PERSISTENT = Tile(256, 128, 128, 8, 4, persistent=True)
MOST_SPLIT_TILES = 256

# By the bits of a code and the dtype of prepared rows: the most rows that a tile serves, and the tile. Few rows wait on
# memory, so their tiles are narrow, to reach every multiprocessor. Many rows wait on the tensor cores.
_FEW_ROWS: dict[float, Tile] = {4: Tile(4, 16, 256, 4, 3, slices=4), 16: Tile(16, 32, 256, 4, 3, slices=2)}
TABLES: dict[tuple[int, torch.dtype], dict[float, Tile]] = {
    (8, torch.int8): {**_FEW_ROWS, 128: Tile(64, 64, 256, 4, 4), math.inf: Tile(128, 128, 128, 4, 3)},
    (4, torch.int8): {**_FEW_ROWS, 128: Tile(64, 64, 256, 4, 4), math.inf: Tile(128, 128, 256, 8, 4)},
    (8, torch.float16): {**_FEW_ROWS, 128: Tile(64, 64, 128, 4, 4), math.inf: Tile(256, 128, 64, 8, 4)},
    (4, torch.float16): {**_FEW_ROWS, 128: Tile(64, 64, 256, 4, 3), math.inf: Tile(128, 128, 128, 8, 4)},
}
# For float32 rows and for other codes, whose steps take many registers.
GENERAL: dict[float, Tile] = {16: Tile(16, 32, 128, 4, 2), math.inf: Tile(64, 32, 128, 8, 2)}
# From this many rows, by the bits of a code. Narrower codes are first widened, which takes more rows to repay.
_FEWEST_PERSISTENT_ROWS = {8: 512, 4: 2048}

_MOST_SPLITS, _MOST_SPLIT_ROWS = 8, 64
# Joining splits takes a round trip to memory, which a program with fewer channels than this does not earn back.
_SHORTEST_SPLIT = 2048


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":  # Triton's interpreter.
        return A100
    found = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Chip(10 * found.major + found.minor, found.multi_processor_count, shared_bytes)


def has_byte_levels(site: Operands) -> bool:
    return site.groups is None or site.groups.dtype == groups.NARROW


def has_nibbles(site: Operands) -> bool:
    return site.bits == 4 and has_byte_levels(site)


def table_for(site: Operands, dtype: torch.dtype) -> dict[float, Tile]:
    return TABLES.get((site.bits, dtype), GENERAL) if has_byte_levels(site) else GENERAL


def choose(rows: int, outputs: int, site: Operands, dtype: torch.dtype, chip: Chip) -> Tile:
    """The table's tile, fitted to the chip, and split where it would leave half of it idle."""
    table = table_for(site, dtype)
    can_persist = chip.capability == 90 and dtype == torch.int8 and table is not GENERAL
    if can_persist and rows >= _FEWEST_PERSISTENT_ROWS[site.bits]:
        return PERSISTENT
    tile = next(tile for most, tile in table.items() if rows <= most)
    if chip.holds_step_in_registers and tile.rows > _MOST_SPLIT_ROWS:  # The table's would spill.
        tile = tile._replace(rows=128 if site.groups is None else 64, outputs=128, warps=8)
    programs = min(chip.multiprocessors, MOST_SPLIT_TILES) if tile.rows <= _MOST_SPLIT_ROWS else 0
    splits = min(programs // tile_count(tile, rows, outputs), len(site.multiplier) // _SHORTEST_SPLIT, _MOST_SPLITS)
    return tile._replace(stages=min(tile.stages, _most_stages(tile, site, dtype, chip)), splits=max(splits, 1))


def _most_stages(tile: Tile, site: Operands, dtype: torch.dtype, chip: Chip) -> int:
    """How many steps fit in shared memory, beside one of widened codes. A byte a run is left for the groups' words."""
    channels = tile.slices * tile.depth
    step_bytes = channels * (tile.outputs * (4 * site.bits + 1) // 32 + tile.rows * dtype.itemsize)
    widened_bytes = 0 if site.groups is None else channels * tile.outputs * dtype.itemsize
    return (chip.shared_bytes - widened_bytes) // step_bytes + chip.holds_step_in_registers


def tile_count(tile: Tile, rows: int, outputs: int) -> int:
    return -(-rows // tile.rows) * -(-outputs // tile.outputs)
