"""Check the GPU kernels against their twins, then time them against bfloat16: `python -m bench.gpu`."""

import argparse
import functools
import importlib.util
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qpass.kernels import reference
from qpass.kernels.operands import Operands
from qpass.numerics import hadamard, packing

if importlib.util.find_spec("triton") is None:
    sys.exit("bench.gpu needs a CUDA GPU and Triton, and Triton is not installed.")

import triton

from qpass.kernels.gpu import launch, linear, tiles
from qpass.kernels.gpu.tiles import Tile

# The sites of Llama-3-8B, as outputs and width.
SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096)
ROUNDS_INPUT = {"w8a8": True, "w8a16": False}
# Ragged on both sides; then too wide for one pass of the prologue, with so few outputs that the product is split.
CHECKED_SHAPES = ((1001, 1100), (256, 18432))
# The weights that one graph cycles through are this many times the L2 cache.
CACHE_MULTIPLE = 4
REPLAYS = 15


def random_site(outputs: int, width: int, rounds_input: bool, static: bool = False) -> Operands:
    """Its transform is exact on `random_rows`, so that a kernel and its twin round the very same values."""
    padded = packing.padded(width)
    return Operands(
        codes=torch.randint(-127, 128, (outputs, padded), dtype=torch.int8),
        scale=(torch.rand(outputs) + 0.5) / 10_000,
        offset=torch.randn(outputs),
        shift=torch.randint(-2, 3, (width,)).float(),
        multiplier=hadamard.random_signs(width) * 2.0 ** torch.randint(-2, 1, (width,)),
        input_scale=torch.tensor([0.37]) if static else None,
        block=hadamard.block_for(padded),
        rounds_input=rounds_input,
    )


def random_rows(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    return (torch.randn(rows, width) * 32).round().div(16).to(dtype)


def moved(site: Operands, device: torch.device) -> Operands:
    return Operands._make(field.to(device) if isinstance(field, Tensor) else field for field in site)


def agrees(result: Tensor, expected: Tensor) -> bool:
    """To one rounding of the output and the error of a float32 sum. NaN never does."""
    error = (result.float() - expected.float()).abs().max()
    return bool(error <= (torch.finfo(expected.dtype).eps + 1e-5) * expected.float().abs().max())


def matches_twin(x: Tensor, site: Operands, start: int, device: torch.device) -> bool:
    """The twin runs on the CPU, whose division is exact and whose products are never TF32."""
    stop = len(site.scale)
    bias = torch.randn(stop - start).to(x.dtype)
    expected = reference.linear(x, bias, start, stop, site)
    arguments = x.to(device), bias.to(device), start, stop, moved(site, device)
    # The allocator hands this block to the kernel next, so an output that it does not write shows.
    torch.full_like(expected, torch.nan, device=device)
    return agrees(linear(*arguments).cpu(), expected)


def check(shapes: Sequence[tuple[int, int]], device: torch.device) -> Iterator[tuple[str, bool]]:
    """Every tile of every table, with each dtype and kind of scale: a label, and whether it matched its twin."""
    formats = {"w8a8": (True, False), "w8a8-static": (True, True), "w8a16": (False, False)}
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    for (outputs, width), (name, (rounds_input, static)), dtype in itertools.product(shapes, formats.items(), dtypes):
        site = random_site(outputs, width, rounds_input, static)
        limits = list(tiles.TABLES[launch.prepared_dtype(dtype, rounds_input)])
        for rows in (1, *(int(limit) + 1 for limit in limits[:-1])):
            label = f"{name} {dtype} {rows} x {width} -> {outputs}"
            yield label, matches_twin(random_rows(rows, width, dtype), site, 16, device)


def microseconds(calls: Sequence[Callable[[], Tensor]]) -> tuple[float, Tensor]:
    """The median time of one call, from replays of a CUDA graph of them all, and the last one's replayed result."""
    calls[0]()  # Compiles.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            result = call()
    result.fill_(torch.nan)
    # The first replay warms up. With no wait between replays, the host's launch time stays out of the rest.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(before.elapsed_time(after) for before, after in itertools.pairwise(events))
    return 1000 * milliseconds / len(calls), result.clone()


def candidates(rows: int, outputs: int, padded: int, dtype: torch.dtype, chip: tiles.Chip) -> Iterator[Tile]:
    if rows <= 2:
        yield from (Tile(1, count, depth, depth // 512, 1) for count in (4, 8, 16) for depth in (1024, 2048, 4096))
    height = min(max(triton.next_power_of_2(rows), 16), 256)
    for tile_rows, tile_outputs in itertools.product({max(height // 2, 16), height}, (32, 64, 128, 256)):
        area = tile_rows * tile_outputs
        if area > 128 * 256 or tile_outputs < tile_rows // 2:
            continue
        depths = (256,) if area <= 64 * 64 else (64,) if dtype.is_floating_point else (64, 128)
        warp_counts = (8,) if area > 128 * 128 else (4, 8) if area == 128 * 128 else (min(tile_outputs // 16, 4),)
        for depth, warps, stages, splits in itertools.product(depths, warp_counts, (3, 4), (1, 2, 4)):
            tile = Tile(tile_rows, tile_outputs, depth, warps, stages, splits)
            has_room = splits == 1 or tiles.tile_count(tile, rows, outputs) * splits <= 2 * chip.multiprocessors
            if has_room and splits * depth <= padded and stages <= tiles.most_stages(tile, dtype, chip):
                yield tile


def time_tile(x: Tensor, sites: Sequence[Operands], tile: Tile, expected: Tensor) -> float:
    outputs = expected.shape[1]
    time, result = microseconds([functools.partial(linear, x, None, 0, outputs, site, tile) for site in sites])
    if not agrees(result, expected):
        sys.exit(f"{tile} differs from its twin at {len(x)} x {x.shape[1]} -> {outputs}.")
    return time


def time_shape(
    name: str, row_counts: Sequence[int], formats: Sequence[str], sweep: bool, cache_bytes: int, device: torch.device
) -> Iterator[str]:
    """One line of the table for each row count and format."""
    (outputs, width), chip = SHAPES[name], tiles.chip_of(device)
    site = random_site(outputs, width, True)
    copies = max(math.ceil(CACHE_MULTIPLE * cache_bytes / site.codes.numel()), 2)
    weights = [torch.randn(outputs, width, dtype=torch.bfloat16, device=device) for _ in range(copies)]
    on_device = [moved(site._replace(codes=site.codes.clone()), device) for _ in range(copies)]
    for rows, format_name in itertools.product(row_counts, formats):
        rounds_input, x = ROUNDS_INPUT[format_name], random_rows(rows, width, torch.bfloat16)
        expected = reference.linear(x, None, 0, outputs, site._replace(rounds_input=rounds_input)).to(device)
        x, sites = x.to(device), [copy._replace(rounds_input=rounds_input) for copy in on_device]
        problem = rows, outputs, site.codes.shape[1], launch.prepared_dtype(x.dtype, rounds_input), chip

        baseline, _ = microseconds([functools.partial(F.linear, x, weight) for weight in weights])
        time = time_tile(x, sites, tiles.choose(*problem), expected)
        line = f"{name:8}{rows:6} {format_name:6}{baseline:10.1f}{time:10.1f}{baseline / time:7.2f}"
        if sweep:
            tried = [(time_tile(x, sites, tile, expected), tile) for tile in candidates(*problem)]
            best_time, best = min([(time, tiles.choose(*problem)), *tried])
            line += f"{best_time:10.1f}{baseline / best_time:7.2f}  Tile{tuple(best)}"
        yield line


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--sweep", action="store_true", help="try other tiles too, and print the best")
    parser.add_argument("--skip-check", action="store_true", help="check only the products that are timed")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=ROUNDS_INPUT, default=list(ROUNDS_INPUT))
    options = parser.parse_args()
    if min(options.rows) < 1:
        parser.error("--rows takes positive counts")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        sys.exit("bench.gpu needs a CUDA GPU of compute capability 8.0 or later, and found none.")

    device = torch.device("cuda", torch.cuda.current_device())
    properties = torch.cuda.get_device_properties(device)
    print(f"{properties.name}, torch {torch.__version__}, Triton {triton.__version__}", flush=True)
    if not options.skip_check:
        results = dict(check(CHECKED_SHAPES, device))
        if failed := [label for label, passed in results.items() if not passed]:
            sys.exit("\n".join([f"{len(failed)} of {len(results)} cases differ from their twins:", *failed]))
        print(f"All {len(results)} cases match their twins.")

    header = f"{'site':8}{'rows':>6} {'format':6}{'bf16 us':>10}{'qpass us':>10}{'ratio':>7}"
    print(header + (f"{'best us':>10}{'ratio':>7}  Tile({', '.join(Tile._fields)})" if options.sweep else ""))
    for name in options.shapes:
        for line in time_shape(name, options.rows, options.formats, options.sweep, properties.L2_cache_size, device):
            print(line, flush=True)


if __name__ == "__main__":
    main()
