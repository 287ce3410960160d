"""What the GPU kernels do around a product. `test_gpu_compiles.py` compiles these paths for real chips."""

import pytest
import torch

pytest.importorskip("triton")

from bench.gpu_sites import FORMATS, copied, random_fused
from qpass.kernels import gpu, reference
from qpass.kernels.gpu import launch, tiles
from qpass.kernels.gpu.tiles import Tile
from qpass.kernels.operands import FUNCTIONS, Fused
from tests.kernels.test_gpu_launch import DEVICE, exact_site, needs_gpu, needs_hopper
from tests.models import relative_error


def moved(part):
    """`Tensor.to` would close the gaps between rows."""
    if not isinstance(part, torch.Tensor) or part.device == DEVICE:
        return part
    storage = torch.empty(0, dtype=part.dtype).set_(part.untyped_storage()).to(DEVICE)
    return storage.as_strided(part.shape, part.stride(), part.storage_offset())


def kernel_and_twin(x, site, fused, tile=None):
    outputs = len(site.scale) - 3
    bias = torch.randn(outputs).to(x.dtype)
    on_device = moved(x), moved(bias), 3, 3 + outputs, copied(site, DEVICE), Fused(*map(moved, fused))
    return gpu.linear(*on_device, tile).cpu(), reference.linear(x, bias, 3, 3 + outputs, site, fused)


def problem(name, function, rows, outputs, width, dtype=torch.float32):
    x, fused = random_fused(function, rows, outputs, width, dtype)
    return x, exact_site(name, outputs + 3, width), fused


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function(function):
    """With float activations, where no rounding hides a small mistake."""
    assert relative_error(*kernel_and_twin(*problem("w8a16", function, 5, 20, 200))) < 1e-5


@pytest.mark.parametrize(
    ("name", "function", "dtype"),
    [("w8a8", "rms_norm", torch.float32), ("w4a8", "silu", torch.float16), ("w4a4", "layer_norm", torch.float32)],
)
def test_rounded_rows(name, function, dtype):
    # A value on the edge between two codes may fall either way.
    assert relative_error(*kernel_and_twin(*problem(name, function, 3, 20, 300, dtype))) < 2e-3


@pytest.mark.parametrize("function", ["layer_norm", "gelu"])
def test_rows_of_several_chunks_and_turns(function, monkeypatch):
    chip = tiles.chip_of(DEVICE)
    monkeypatch.setattr(tiles, "chip_of", lambda device: chip._replace(multiprocessors=1))
    monkeypatch.setattr(launch, "_MOST_HELD", 2048)
    x, site, fused = problem("w8a16", function, 3, 4, 2100)
    assert relative_error(*kernel_and_twin(x + 3, site, fused, Tile(16, 16, 256, 4, 2))) < 1e-5


@pytest.mark.parametrize(
    "tile",
    [Tile(16, 32, 128, 4, 2, slices=2, splits=2), pytest.param(tiles.PERSISTENT, marks=needs_hopper)],
)
def test_the_residual_is_added_once_and_exactly(tile):
    assert torch.equal(*kernel_and_twin(*problem("w8a8", "identity", 20, 40, 400), tile))


LAYOUTS = {
    "columns": lambda matrix: matrix.T.contiguous().T,
    "one_row_repeated": lambda matrix: matrix[:1].expand_as(matrix),
    "uneven_rows": lambda matrix: matrix.unflatten(0, (2, 3)).transpose(0, 1),
    "vector": lambda matrix: matrix.T.contiguous().T[0],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides(layout):
    x, site, fused = problem("w8a8", "relu", 6, 20, 64)
    fused = fused._replace(factor=layout(fused.factor), residual=layout(fused.residual))
    assert torch.equal(*kernel_and_twin(layout(x), site, fused))


def test_halves_of_a_product_are_read_in_place():
    x, site, fused = problem("w8a8", "silu", 6, 20, 64)
    fused = fused._replace(factor=fused.factor.unflatten(0, (2, 3)), residual=x[:, :20])
    calls = launch.launches(x, None, 0, 20, site, fused, x.new_empty(6, 20), tiles.A100, None)
    read = [part.data_ptr() for call in calls for part in call.arguments if isinstance(part, torch.Tensor)]
    assert (read.count(x.data_ptr()), read.count(fused.factor.data_ptr())) == (2, 1)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", ["rms_norm", "silu", "gelu_tanh", "relu"])
def test_only_a_row_with_nan_gives_nan(function):
    x, site, fused = problem("w8a8", function, 3, 20, 40)
    x[0, 7], x[1, 7], x[2] = torch.nan, -1e4, 0
    result, expected = kernel_and_twin(x, site, fused)
    assert result[0].isnan().all()
    assert relative_error(result[1:], expected[1:]) < 2e-3


@needs_gpu
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("function", ["rms_norm", "silu"])
@pytest.mark.parametrize(("rows", "outputs", "width"), [(1, 4096, 14336), (16, 256, 18432), (4100, 1280, 4096)])
def test_products_too_large_to_interpret(name, function, rows, outputs, width):
    assert relative_error(*kernel_and_twin(*problem(name, function, rows, outputs, width, torch.bfloat16))) < 0.01
