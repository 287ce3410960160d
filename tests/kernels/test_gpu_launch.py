"""What only the GPU kernels have: tiles, slices, splits, overlapping launches, and offsets past 32 bits."""

import pytest
import torch

pytest.importorskip("triton")

from bench.gpu import agrees
from bench.gpu_sites import FORMATS, copied, random_rows, random_site
from qpass.kernels import gpu, reference
from qpass.kernels.gpu import launch, tiles
from qpass.kernels.gpu.tiles import Tile

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
needs_hopper = pytest.mark.skipif(tiles.chip_of(DEVICE).capability != 90, reason="needs a Hopper GPU")


def exact_site(name, outputs, width):
    """Its scales are powers of two, so that the order of the epilogue's multiplications changes no bit."""
    return random_site(name, outputs, width)._replace(scale=2.0 ** torch.randint(-14, -8, (outputs,)))


def assert_equals_twin(name, rows, outputs, width, tile=None, dtype=torch.float32):
    x, site = random_rows(rows, width, dtype), exact_site(name, outputs + 10, width)
    bias = torch.randn(outputs).to(dtype)
    result = gpu.linear(x.to(DEVICE), bias.to(DEVICE), 7, 7 + outputs, copied(site, DEVICE), tile=tile).cpu()
    expected = reference.linear(x, bias, 7, 7 + outputs, site)
    assert torch.equal(result, expected) if site.rounds_input else agrees(result, expected)


@pytest.mark.parametrize("name", ["w8a8", "w4a8"])
@pytest.mark.parametrize(
    ("rows", "tile"),
    [
        (150, Tile(16, 64, 256, 4, 2)),  # One whole group of row tiles, and part of another.
        (3, Tile(4, 16, 128, 4, 2, slices=4)),
        (20, Tile(16, 32, 128, 4, 2, slices=2, splits=2)),
        (20, Tile(32, 64, 128, 4, 2, splits=8)),
    ],
)
def test_integer_results_equal_the_twin_bit_for_bit_whatever_the_tile(name, rows, tile):
    assert_equals_twin(name, rows, 70, 600, tile)


@pytest.mark.parametrize("name", FORMATS)
def test_every_tile_of_a_format(name):
    site = random_site(name, 1, 32)
    limits = list(tiles.table_for(site, launch.prepared_dtype(torch.float16, site.rounds_input)))
    for rows in (1, *(limit + 1 for limit in limits[:-1])):
        assert_equals_twin(name, rows, 20, 200, dtype=torch.float16)


@needs_gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("rows", "outputs", "width"), [(16, 256, 18432), (300, 1001, 1100), (4100, 1280, 2048)])
def test_products_too_large_to_interpret(name, rows, outputs, width):
    assert_equals_twin(name, rows, outputs, width, dtype=torch.bfloat16)


@needs_hopper
@pytest.mark.parametrize("name", ["w8a8", "w4a4"])
@pytest.mark.parametrize(("rows", "outputs", "width"), [(1, 1, 1), (130, 1001, 200), (3000, 2000, 1100)])
def test_the_persistent_product(name, rows, outputs, width):
    assert_equals_twin(name, rows, outputs, width, tiles.PERSISTENT)


def test_widened_codes_hold_the_twins_levels_in_the_order_of_prepared_rows():
    x, site = random_rows(3, 1100, torch.float32), exact_site("w4a8", 30, 1100)
    arguments = x.to(DEVICE), None, 7, 27, copied(site, DEVICE), None, x.new_empty(3, 20), tiles.A100, tiles.PERSISTENT
    *first, product = launch.launches(*arguments)
    for call in first:
        call.kernel[call.grid](*call.arguments, **call.options)
    sums = reference.integer_product(*(matrix.base.cpu() for matrix in product.arguments[:2]))
    levels = reference.levels(site, lambda stored: stored[7:27])
    assert torch.equal(sums, reference.integer_product(reference.round_rows(x, site)[0], levels))


def test_a_prologue_that_takes_turns(monkeypatch):
    chip = tiles.chip_of(DEVICE)
    monkeypatch.setattr(tiles, "chip_of", lambda device: chip._replace(multiprocessors=1))
    assert_equals_twin("w4a4", 70, 16, 1000)


def test_codes_that_are_not_aligned():
    x, site = random_rows(2, 128, torch.float32), exact_site("w4a8", 16, 128)
    codes = site.codes.new_empty(1 + site.codes.numel(), device=DEVICE)[1:].view(site.codes.shape).copy_(site.codes)
    result = gpu.linear(x.to(DEVICE), None, 0, 16, copied(site, DEVICE)._replace(codes=codes))
    assert torch.equal(result.cpu(), reference.linear(x, None, 0, 16, site))


def test_a_product_is_split_only_where_the_chip_would_idle():
    def splits(rows, outputs, width):
        return tiles.choose(rows, outputs, random_site("w8a8", 1, width), torch.int8, tiles.H100).splits

    assert splits(32, 1024, 14336) > 1
    assert splits(32, 28672, 14336) == splits(4096, 1024, 14336) == splits(32, 1024, 1024) == 1


@needs_gpu
@pytest.mark.parametrize("name", ["w4a16", "w4a8"])
@pytest.mark.parametrize("rows", [1, 16, 64, 2048])
def test_a_replayed_chain_gives_what_calls_one_at_a_time_do(name, rows):
    """Each call reads the last one's output and reuses its memory, so an overlap that went too far would show."""
    with DEVICE:
        x, site = random_rows(rows, 4096, torch.bfloat16), random_site(name, 4096, 4096)

    def chain(between):
        result = x
        for _ in range(8):
            result = gpu.linear(result, None, 0, 4096, site)
            between()
        return result

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(20):
        result.fill_(torch.nan)
        graph.replay()
        assert torch.equal(result, expected)


# In the next two tests only the pages that are touched take memory.
@pytest.mark.parametrize("name", ["w8a8", "w4a8"])
def test_codes_past_two_to_the_31(name):
    x, site = random_rows(2, 4096, torch.float32), exact_site(name, 16, 4096)
    first, huge = 2**31 // site.codes.shape[1], {}
    for field in ("codes", "groups", "scale", "offset"):
        if (last := getattr(site, field)) is not None:
            huge[field] = last.new_empty((first + 16, *last.shape[1:]), device=DEVICE)
            huge[field][first:] = last
    result = gpu.linear(x.to(DEVICE), None, first, first + 16, copied(site, DEVICE)._replace(**huge))
    assert torch.equal(result.cpu(), reference.linear(x, None, 0, 16, site))


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**31 // 31 + 1)])
def test_input_past_two_to_the_31(strides):
    x, site = random_rows(3, 32, torch.float16), exact_site("w8a8", 16, 32)
    spread = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=DEVICE).copy_(x)
    result = gpu.linear(spread, None, 0, 16, copied(site, DEVICE))
    assert torch.equal(result.cpu(), reference.linear(x, None, 0, 16, site))
