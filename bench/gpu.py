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

from bench.gpu_sites import FORMATS, copied, random_rows, random_site
from qpass.kernels import reference
from qpass.kernels.operands import Operands

if importlib.util.find_spec("triton") is None:
    sys.exit("bench.gpu needs a CUDA GPU and Triton, and Triton is not installed.")

import triton

from qpass.kernels.gpu import linear
from qpass.kernels.gpu.tiles import Tile

# The sites of Llama-3-8B, as outputs and width.
SHAPES = {"qkv": (6144, 4096), "o": (4096, 4096), "gate_up": (28672, 4096), "down": (4096, 14336)}
ROWS = (1, 4, 16, 64, 256, 1024, 4096)
# The weights that one graph cycles through are this many times the L2 cache.
CACHE_MULTIPLE = 4
REPLAYS = 15
# A short graph is repeated up to this many calls of one row, or fewer of more, to hide the gap between replays.
CALLS = 24


def agrees(result: Tensor, expected: Tensor) -> bool:
    """To one rounding of the output and the error of a float32 sum. NaN never does."""
    error = (result.float() - expected.float()).abs().max()
    return bool(error <= (torch.finfo(expected.dtype).eps + 1e-5) * expected.float().abs().max())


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


def copies_for(tensor: Tensor, cache_bytes: int) -> int:
    return max(math.ceil(CACHE_MULTIPLE * cache_bytes / tensor.nbytes), 2)


def time_site(x: Tensor, sites: Sequence[Operands], tile: Tile | None) -> float:
    outputs = len(sites[0].scale)
    time, result = microseconds([functools.partial(linear, x, None, 0, outputs, site, None, tile) for site in sites])
    if not agrees(result, reference.linear(x, None, 0, outputs, sites[0])):
        sys.exit(f"The kernel differs from its twin at {len(x)} x {x.shape[1]} -> {outputs}.")
    return time


def time_shape(
    shape: str, name: str, row_counts: Sequence[int], tile: Tile | None, cache_bytes: int, device: torch.device
) -> Iterator[tuple[float, float]]:
    """For each row count, the microseconds of bfloat16 and of the format."""
    outputs, width = SHAPES[shape]
    with device:
        site, weight = random_site(name, outputs, width), torch.randn(outputs, width, dtype=torch.bfloat16)
    sites = [copied(site, device) for _ in range(copies_for(site.codes, cache_bytes))]
    weights = [weight.clone() for _ in range(copies_for(weight, cache_bytes))]
    for rows in row_counts:
        with device:
            x = random_rows(rows, width, torch.bfloat16)
        calls = CALLS / math.ceil(rows / 256)
        cycle = weights * math.ceil(calls / len(weights))
        baseline, _ = microseconds([functools.partial(F.linear, x, weight) for weight in cycle])
        yield baseline, time_site(x, sites * math.ceil(calls / len(sites)), tile)


def table(
    name: str,
    shapes: Sequence[str],
    row_counts: Sequence[int],
    tile: Tile | None,
    cache_bytes: int,
    device: torch.device,
) -> Iterator[str]:
    """A line for each row count: each shape's ratio, and the sum of their times."""
    columns = [list(time_shape(shape, name, row_counts, tile, cache_bytes, device)) for shape in shapes]
    for rows, *times in zip(row_counts, *columns, strict=True):
        baseline, time = map(sum, zip(*times, strict=True))
        ratios = "".join(f"{theirs / ours:9.2f}" for theirs, ours in times)
        yield f"{name:6}{rows:6}{ratios}{baseline / time:9.2f}{baseline:10.1f}{time:10.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--tile", nargs="+", type=int, help=f"in place of the table's: {' '.join(Tile._fields)}")
    options = parser.parse_args()
    if min(options.rows) < 1:
        parser.error("--rows takes positive counts")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        sys.exit("bench.gpu needs a CUDA GPU of compute capability 8.0 or later, and found none.")

    device = torch.device("cuda", torch.cuda.current_device())
    properties = torch.cuda.get_device_properties(device)
    print(f"{properties.name}, torch {torch.__version__}, Triton {triton.__version__}")
    shapes = "".join(f"{shape:>9}" for shape in (*options.shapes, "sum"))
    print(f"{'format':6}{'rows':>6}{shapes}{'bf16 us':>10}{'qpass us':>10}", flush=True)
    tile = options.tile and Tile(*options.tile)
    for name in options.formats:
        for line in table(name, options.shapes, options.rows, tile, properties.L2_cache_size, device):
            print(line, flush=True)


if __name__ == "__main__":
    main()
