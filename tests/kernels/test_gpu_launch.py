"""What only the GPU kernels have: tiles, splits, and offsets past 32 bits."""

import pytest
import torch

pytest.importorskip("triton")

from bench.gpu import moved, random_rows, random_site
from qpass.kernels import gpu, reference
from qpass.kernels.gpu import tiles
from qpass.kernels.gpu.tiles import Tile

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def exact_site(outputs, width):
    """Its scales are powers of two, so that the order of the epilogue's multiplications changes no bit."""
    return random_site(outputs, width, True)._replace(scale=2.0 ** torch.randint(-14, -8, (outputs,)))


@pytest.mark.parametrize(
    "tile",
    [Tile(1, 8, 64, 1, 1), Tile(16, 32, 64, 2, 2), Tile(16, 32, 64, 2, 2, splits=3), Tile(32, 64, 32, 4, 2, splits=8)],
)
def test_integer_results_equal_the_twin_bit_for_bit_whatever_the_tile(tile):
    # 150 rows are one whole group of 16-row tiles and part of another.
    x = random_rows(3 if tile.rows == 1 else 150, 400, torch.float32)
    bias, site = torch.randn(70), exact_site(80, 400)
    result = gpu.linear(x.to(DEVICE), bias.to(DEVICE), 7, 77, moved(site, DEVICE), tile)
    assert torch.equal(result.cpu(), reference.linear(x, bias, 7, 77, site))


def test_a_product_is_split_only_where_the_chip_would_idle():
    def splits(rows, outputs, width):
        return tiles.choose(rows, outputs, width, torch.int8, tiles.H100).splits

    assert splits(32, 1024, 14336) > 1
    assert splits(32, 28672, 14336) == splits(4096, 1024, 14336) == splits(32, 1024, 1024) == 1


# In the next two tests only the pages that are touched take memory.
@pytest.mark.parametrize("rows", [1, 2])
def test_codes_past_two_to_the_31(rows):
    width, first = 4096, 2**31 // 4096
    x, site = random_rows(rows, width, torch.float32), exact_site(16, width)
    huge = {}
    for name in ("codes", "scale", "offset"):
        last = getattr(site, name)
        huge[name] = last.new_empty((first + 16, *last.shape[1:]), device=DEVICE)
        huge[name][first:] = last
    result = gpu.linear(x.to(DEVICE), None, first, first + 16, moved(site, DEVICE)._replace(**huge))
    assert torch.equal(result.cpu(), reference.linear(x, None, 0, 16, site))


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**31 // 31 + 1)])
def test_input_past_two_to_the_31(strides):
    x, site = random_rows(3, 32, torch.float16), exact_site(16, 32)
    spread = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=DEVICE).copy_(x)
    assert torch.equal(
        gpu.linear(spread, None, 0, 16, moved(site, DEVICE)).cpu(), reference.linear(x, None, 0, 16, site)
    )
