"""What the CPU kernel does around a product, and its lookup, held to their twins."""

import pytest
import torch

from bench.gpu_sites import random_fused
from qpass import ops
from qpass.kernels import cpu, reference
from qpass.kernels.operands import FUNCTIONS
from qpass.numerics import groups
from tests.kernels.test_twins import grouped_site, random_site
from tests.models import relative_error

SITES = {
    "w8a16": lambda outputs, width: random_site(outputs, width, rounds_input=False),
    "w8a8": lambda outputs, width: random_site(outputs, width, rounds_input=True),
    "w4a8": lambda outputs, width: grouped_site(outputs, width, 4, 32, groups.NARROW, 8),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.parametrize("name", SITES)
@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function(function, name, rows, dtype):
    site, (x, fused) = SITES[name](73, 200), random_fused(function, rows, 70, 200, dtype)
    bias = torch.randn(70).to(dtype)
    result = torch.ops.qpass.fused_linear(x, bias, *fused, 3, 73, *ops.laid_out(site))
    # A value on the edge between two codes may fall either way.
    precision = torch.finfo(dtype).eps + (2e-3 if site.rounds_input else 1e-5)
    assert relative_error(result, reference.linear(x, bias, 3, 73, site, fused)) < precision


@pytest.mark.parametrize("function", FUNCTIONS)
def test_only_a_row_with_nan_gives_nan(function):
    site, (x, fused) = SITES["w8a8"](20, 40), random_fused(function, 3, 20, 40, torch.float32)
    x[0, 7], x[1, 7], x[2] = torch.nan, -1e4, 0
    result = cpu.linear(x, None, 0, 20, ops.laid_out(site), fused)
    assert result[0].isnan().all()
    assert relative_error(result[1:], reference.linear(x, None, 0, 20, site, fused)[1:]) < 2e-3


@pytest.mark.parametrize("width", [16, 40, 576])
def test_a_lookup(width):
    site, indices = random_site(70, width, rounds_input=True), torch.randint(67, (3, 50))
    expected = reference.weight_rows(indices, 3, 70, site)
    torch.testing.assert_close(cpu.weight_rows(indices, 3, 70, ops.laid_out(site)), expected)
    for outside in (-1, 67):
        with pytest.raises(IndexError):
            cpu.weight_rows(torch.tensor([0, outside]), 3, 70, ops.laid_out(site))
