"""From tensors to kernel launches, none of which waits for the device."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from qpass.kernels.gpu import hopper, levels, tiles
from qpass.kernels.gpu.gemm import gemm
from qpass.kernels.gpu.rows import prepare_rows
from qpass.kernels.gpu.tiles import Chip, Tile
from qpass.kernels.operands import Fused, Operands
from qpass.numerics import packing

# A program of the prologue holds this many activations: several rows if they are narrow, part of one if it is wide.
_FEWEST_HELD, _MOST_HELD = 4096, 16384
_HELD_BY_WARP = 1024
_MOST_TURNS, _MOST_TURNS_IN_FLIGHT = 8, 3
# A product of up to this many rows fetches up to this many bytes of codes while the prologue runs.
_MOST_PREFETCHING_ROWS, _PREFETCHED_BYTES = 256, 16 * 2**20
_WIDENED_OUTPUTS, _WIDENED_DEPTH = 8, 1024


class Launch(NamedTuple):
    """A kernel call as data, so that it can also be compiled where there is no GPU."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    warps: int = 4
    stages: int = 1
    overlaps: bool = False  # It may start before the previous kernel ends; see `ptx.wait_for_previous`.

    @property
    def options(self) -> dict[str, int]:
        # Left to fuse multiplications and additions, the compiler could round a row differently in each kernel.
        exact = {"enable_fp_fusion": False}
        return {"num_warps": self.warps, "num_stages": self.stages, "launch_pdl": self.overlaps, **exact}


class _Epilogue(NamedTuple):
    """The arguments that every product has, in their order."""

    out: Tensor
    row_scale: Tensor
    scale: Tensor
    offset: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    residual_row_stride: int | None
    residual_column_stride: int | None
    rows: int
    start: int
    outputs: int


def linear(
    x: Tensor,
    bias: Tensor | None,
    start: int,
    stop: int,
    site: Operands,
    fused: Fused | None = None,
    tile: Tile | None = None,
) -> Tensor:
    """The twin is `reference.linear`. `tile` overrides the table's choice."""
    out = x.new_empty((*x.shape[:-1], stop - start))
    if out.numel():
        with torch.cuda.device_of(x):
            matrix, chip = x.reshape(-1, x.shape[-1]), tiles.chip_of(x.device)
            for launch in launches(matrix, bias, start, stop, site, fused, out, chip, tile):
                launch.kernel[launch.grid](*launch.arguments, **launch.options)
    return out


def prepared_dtype(dtype: torch.dtype, rounds_input: bool) -> torch.dtype:
    """What the product reads. Each row is scaled into range, so float16 serves bfloat16 too, with three more bits."""
    if rounds_input:
        return torch.int8
    return torch.float32 if dtype.itemsize >= 4 else torch.float16


def launches(
    x: Tensor,
    bias: Tensor | None,
    start: int,
    stop: int,
    site: Operands,
    fused: Fused | None,
    out: Tensor,
    chip: Chip,
    tile: Tile | None,
) -> Iterator[Launch]:
    """The launches that fill `out` from a matrix `x`, in order."""
    (rows, width), fused = x.shape, fused or Fused()
    residual = _with_strides(fused.residual)
    dtype = prepared_dtype(x.dtype, site.rounds_input)
    tile = tile or tiles.choose(rows, stop - start, site, dtype, chip)
    prepared = x.new_empty((rows, packing.padded(width, levels.SHUFFLED)), dtype=dtype)
    row_scale = x.new_empty(rows, dtype=torch.float32)
    arrivals = x.new_empty(tiles.MOST_SPLIT_TILES, dtype=torch.int32) if tile.splits > 1 else None
    yield _prologue(x, fused, site, prepared, row_scale, arrivals, chip)

    if site.codes.data_ptr() % 16:  # A view into some larger buffer, which the wide loads could not read.
        site = site._replace(codes=site.codes.clone())
    epilogue = _Epilogue(out, row_scale, site.scale, site.offset, _dense(bias), *residual, rows, start, stop - start)
    if tile.persistent:
        yield from _persistent_product(prepared, site, epilogue, tile, chip)
    else:
        yield _product(prepared, site, arrivals, epilogue, tile, chip)


def _dense(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _with_strides(tensor: Tensor | None) -> tuple[Tensor | None, int | None, int | None]:
    """As a matrix, which is a view wherever its rows are evenly spaced."""
    if tensor is None:
        return None, None, None
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix, matrix.stride(0), matrix.stride(1)


def _prologue(
    x: Tensor, fused: Fused, site: Operands, prepared: Tensor, row_scale: Tensor, arrivals: Tensor | None, chip: Chip
) -> Launch:
    (rows, width), padded = x.shape, prepared.shape[1]
    chunk = min(1 << (padded - 1).bit_length(), _MOST_HELD)
    held = max(chunk, _FEWEST_HELD)
    # A multiprocessor has registers for `_MOST_HELD`. Beyond that, taking turns saves reading the vectors again.
    turns = min(1 << (rows * chunk // (chip.multiprocessors * _MOST_HELD)).bit_length(), _MOST_TURNS)
    gate, gain = (None, fused.factor) if fused.factor is None or fused.factor.ndim == 1 else (fused.factor, None)
    # Turns wait in shared memory, beside the one that is being put in order.
    turn_bytes = held * (x.itemsize + (0 if gate is None else gate.itemsize))
    in_flight = min(1 + (chip.shared_bytes - held * prepared.itemsize) // turn_bytes, _MOST_TURNS_IN_FLIGHT)
    source = (*_with_strides(x), *_with_strides(gate), _dense(gain), _dense(fused.addend), float(fused.epsilon))
    inputs = (*source, site.shift, site.multiplier, site.input_scale, site.input_clip)
    is_symmetric = site.input_symmetric or not site.rounds_input
    form = (width, padded, site.block.bit_length() - 1, site.input_bits, is_symmetric, tiles.has_nibbles(site))
    overlaps = chip.overlaps_launches
    sizes = (held // chunk, turns, in_flight, chunk, overlaps)
    arguments = (*inputs, prepared, row_scale, arrivals, rows, fused.function, *form, *sizes)
    return Launch(prepare_rows, (-(-rows * chunk // (held * turns)),), arguments, held // _HELD_BY_WARP, 1, overlaps)


def _form(prepared: Tensor, site: Operands) -> tuple[int, int, int, int, bool]:
    """The channels of a prepared row and of a row of codes, and what `levels.load` needs to know."""
    return prepared.shape[1], site.codes.shape[1] * 8 // site.bits, site.bits, site.group_size, tiles.has_nibbles(site)


def _product(
    prepared: Tensor, site: Operands, arrivals: Tensor | None, epilogue: _Epilogue, tile: Tile, chip: Chip
) -> Launch:
    rows, outputs, form = epilogue.rows, epilogue.outputs, _form(prepared, site)
    stored, step = form[1], tile.slices * tile.depth
    span = packing.padded(-(-stored // tile.splits), step)
    count, splits = tiles.tile_count(tile, rows, outputs), -(-stored // span)
    partial_sums = None
    if splits > 1:
        if count > tiles.MOST_SPLIT_TILES:
            raise ValueError(f"A product of {count} tiles cannot be split; the most is {tiles.MOST_SPLIT_TILES}")
        dtype = torch.int32 if site.rounds_input and tiles.has_byte_levels(site) else torch.float32
        partial_sums = prepared.new_empty((splits, rows, outputs), dtype=dtype)
    ahead, overlaps = 0, chip.overlaps_launches
    if overlaps and rows <= _MOST_PREFETCHING_ROWS and site.bits in (4, 8):
        ahead = min(span, packing.padded(_PREFETCHED_BYTES * 8 // (site.bits * outputs * splits), 256))
    sizes = (tile.rows, tile.outputs, tile.depth, tile.slices, span, ahead, overlaps)
    arguments = (prepared, site.codes, site.groups, partial_sums, arrivals, *epilogue, *form, *sizes)
    return Launch(gemm, (count, splits), arguments, tile.warps, tile.stages, overlaps)


def _persistent_product(
    prepared: Tensor, site: Operands, epilogue: _Epilogue, tile: Tile, chip: Chip
) -> Iterator[Launch]:
    (rows, padded), start, outputs = prepared.shape, epilogue.start, epilogue.outputs
    if site.groups is None:
        codes = site.codes[start : start + outputs]
    else:
        codes = prepared.new_empty((outputs, padded))
        form = (*_form(prepared, site), _WIDENED_OUTPUTS, _WIDENED_DEPTH)
        grid = (triton.cdiv(outputs, _WIDENED_OUTPUTS) * triton.cdiv(padded, _WIDENED_DEPTH),)
        yield Launch(levels.widen, grid, (site.codes, site.groups, codes, start, outputs, *form))
    matrices = hopper.in_blocks(prepared, tile.rows, tile.depth), hopper.in_blocks(codes, tile.outputs, tile.depth)
    arguments = (*matrices, *epilogue, triton.cdiv(padded, tile.depth), tile.stages)
    programs = min(tiles.tile_count(tile, rows, outputs), chip.multiprocessors)
    yield Launch(hopper.persistent_gemm, (programs,), arguments, tile.warps, overlaps=True)
