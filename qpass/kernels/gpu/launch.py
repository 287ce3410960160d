"""From tensors to kernel launches, none of which waits for the device."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from qpass.kernels.gpu import tiles
from qpass.kernels.gpu.epilogue import join_splits
from qpass.kernels.gpu.gemm import gemm
from qpass.kernels.gpu.gemv import gemv
from qpass.kernels.gpu.rows import prepare_rows
from qpass.kernels.gpu.tiles import Tile
from qpass.kernels.operands import Operands

# A program of the prologue holds this many activations: several rows if they are narrow, part of one if it is wide.
_FEWEST_HELD, _MOST_HELD = 2048, 16384
_HELD_BY_WARP = 512
_JOINED_OUTPUTS = 512


class Launch(NamedTuple):
    """A kernel call as data, so that it can also be compiled where there is no GPU."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1

    @property
    def options(self) -> dict[str, int]:
        # Left to fuse multiplications and additions, the compiler could round a row differently in each kernel.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}


def linear(x: Tensor, bias: Tensor | None, start: int, stop: int, site: Operands, tile: Tile | None = None) -> Tensor:
    """The twin is `reference.linear`. `tile` overrides the table's choice."""
    out = x.new_empty((*x.shape[:-1], stop - start))
    if out.numel():
        with torch.cuda.device_of(x):
            for launch in launches(x.reshape(-1, x.shape[-1]), bias, start, stop, site, out, tile):
                launch.kernel[launch.grid](*launch.arguments, **launch.options)
    return out


def prepared_dtype(dtype: torch.dtype, rounds_input: bool) -> torch.dtype:
    """What the product reads. Each row is scaled into range, so float16 serves bfloat16 too, with three more bits."""
    if rounds_input:
        return torch.int8
    return torch.float32 if dtype.itemsize >= 4 else torch.float16


def launches(
    x: Tensor, bias: Tensor | None, start: int, stop: int, site: Operands, out: Tensor, tile: Tile | None
) -> Iterator[Launch]:
    """The launches that fill `out` from a matrix `x`, in order."""
    rows, outputs, padded = x.shape[0], stop - start, site.codes.shape[1]
    prepared = x.new_empty((rows, padded), dtype=prepared_dtype(x.dtype, site.rounds_input))
    row_scale = x.new_empty(rows, dtype=torch.float32)
    yield _prologue(x, site, prepared, row_scale)

    tile = tile or tiles.choose(rows, outputs, padded, prepared.dtype, tiles.chip_of(x.device))
    bias = None if bias is None else bias.contiguous()
    epilogue = (row_scale, site.scale, site.offset, bias, out, rows, start, outputs)
    yield from _product(prepared, site.codes.contiguous(), outputs, epilogue, tile)


def _prologue(x: Tensor, site: Operands, prepared: Tensor, row_scale: Tensor) -> Launch:
    (rows, width), padded = x.shape, prepared.shape[1]
    chunk = min(triton.next_power_of_2(padded), _MOST_HELD)
    held = max(chunk, _FEWEST_HELD)
    tensors = (x, *x.stride(), site.shift, site.multiplier, site.input_scale, prepared, row_scale)
    sizes = (rows, width, padded, site.block.bit_length() - 1, held // chunk, chunk)
    return Launch(prepare_rows, (triton.cdiv(rows, held // chunk),), (*tensors, *sizes), held // _HELD_BY_WARP)


def _product(prepared: Tensor, codes: Tensor, outputs: int, epilogue: tuple[Any, ...], tile: Tile) -> Iterator[Launch]:
    rows, padded = prepared.shape
    if tile.rows == 1:
        arguments = (prepared, codes, *epilogue, padded, tile.outputs, tile.depth)
        yield Launch(gemv, (triton.cdiv(outputs, tile.outputs), rows), arguments, tile.warps, tile.stages)
        return

    span = triton.cdiv(padded, tile.splits * tile.depth) * tile.depth
    splits = triton.cdiv(padded, span)
    sum_dtype = torch.float32 if prepared.is_floating_point() else torch.int32
    partial_sums = prepared.new_empty((splits, rows, outputs), dtype=sum_dtype) if splits > 1 else None
    arguments = (prepared, codes, partial_sums, *epilogue, padded, tile.rows, tile.outputs, tile.depth, span)
    yield Launch(gemm, (tiles.tile_count(tile, rows, outputs), splits), arguments, tile.warps, tile.stages)
    if splits > 1:
        grid = (rows, triton.cdiv(outputs, _JOINED_OUTPUTS))
        yield Launch(join_splits, grid, (partial_sums, *epilogue, splits, _JOINED_OUTPUTS))
