"""The int8 product of many rows on Hopper, in Gluon, which is Triton with explicit layouts and barriers.

Triton's own pipeline waits for each integer `wgmma` at once. Here one is always in flight, and the copy engine keeps a
ring of steps full, also across the end of a tile. The interpreter cannot run this.
"""

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from qpass.kernels.gpu import ptx
from qpass.kernels.gpu.epilogue import outputs_for
from qpass.kernels.gpu.gemm import tile_position


def in_blocks(matrix: Tensor, rows: int, depth: int) -> TensorDescriptor:
    """An int8 matrix as the copy engine reads it. Past its edges are zeros."""
    layout = gl.NVMMASharedLayout.get_default_for([rows, depth], gl.int8)
    return TensorDescriptor.from_tensor(matrix, [rows, depth], layout)


@gluon.jit
def _fetch(
    prepared: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    ring: gl.tuple,
    count: gl.tensor,
    row_tiles: gl.tensor,
    column_tiles: gl.tensor,
    STEPS: gl.constexpr,
) -> None:
    """Start to copy this program's step number `count`, if it has one."""
    values, weights, filled = ring
    tile = gl.program_id(0) + count // STEPS * gl.num_programs(0)
    exists = tile < row_tiles * column_tiles
    row_tile, column_tile = tile_position(gl.where(exists, tile, 0), row_tiles, column_tiles)
    slot, first = count % values.shape[0], count % STEPS * values.shape[2]
    done = filled.index(slot)
    mbarrier.expect(done, prepared.block_type.nbytes + codes.block_type.nbytes, exists)
    tma.async_copy_global_to_shared(prepared, [row_tile * values.shape[1], first], done, values.index(slot), exists)
    tma.async_copy_global_to_shared(codes, [column_tile * weights.shape[1], first], done, weights.index(slot), exists)


@gluon.jit(do_not_specialize=["rows", "start"])
def persistent_gemm(
    prepared: tma.tensor_descriptor,
    codes: tma.tensor_descriptor,
    out: gl.tensor,
    row_scale: gl.tensor,
    scale: gl.tensor,
    offset: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    residual_row_stride: gl.tensor,
    residual_column_stride: gl.tensor,
    rows: gl.tensor,
    start: gl.tensor,
    outputs: gl.tensor,
    STEPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """Each program stays for many tiles. `codes` begins at output `start`."""
    ROWS: gl.constexpr = prepared.block_type.shape[0]
    OUTPUTS: gl.constexpr = codes.block_type.shape[0]
    DEPTH: gl.constexpr = codes.block_type.shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, 128, 32])
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    values = gl.allocate_shared_memory(gl.int8, [STAGES, ROWS, DEPTH], prepared.layout)
    weights = gl.allocate_shared_memory(gl.int8, [STAGES, OUTPUTS, DEPTH], codes.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
    hopper.fence_async_shared()
    row_tiles, column_tiles = (rows + ROWS - 1) // ROWS, (outputs + OUTPUTS - 1) // OUTPUTS
    ptx.wait_for_previous(True)
    for ahead in range(STAGES - 1):
        _fetch(prepared, codes, (values, weights, filled), ahead, row_tiles, column_tiles, STEPS)

    count = 0
    for tile in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        pending = hopper.warpgroup_mma_init(gl.zeros((ROWS, OUTPUTS), gl.int32, SUMS))
        for _ in range(STEPS):
            slot = count % STAGES
            mbarrier.wait(filled.index(slot), count // STAGES & 1)
            right = weights.index(slot).permute((1, 0))
            pending = hopper.warpgroup_mma(values.index(slot), right, pending, is_async=True)
            # The previous step's slot is free once every warp is past that step.
            hopper.warpgroup_mma_wait(1, deps=[pending])
            tl.debug_barrier()
            _fetch(prepared, codes, (values, weights, filled), count + STAGES - 1, row_tiles, column_tiles, STEPS)
            count += 1
        sums = hopper.warpgroup_mma_wait(0, deps=[pending])

        row_tile, column_tile = tile_position(tile, row_tiles, column_tiles)
        row, column = _indices(row_tile, ROWS, column_tile, OUTPUTS, SUMS)
        result = outputs_for(
            sums,
            row,
            column,
            row_scale,
            scale,
            offset,
            bias,
            residual,
            residual_row_stride,
            residual_column_stride,
            rows,
            start,
            outputs,
        )
        lines = gl.convert_layout(result.to(out.dtype.element_ty), LINES)
        row, column = _indices(row_tile, ROWS, column_tile, OUTPUTS, LINES)
        gl.store(out + row.to(gl.int64) * outputs + column, lines, (row < rows) & (column < outputs))


@gluon.jit
def _indices(
    row_tile: gl.tensor, ROWS: gl.constexpr, column_tile: gl.tensor, OUTPUTS: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    row = row_tile * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return row, column_tile * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(0, LAYOUT))[None, :]
