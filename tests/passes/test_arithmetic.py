"""Extreme values, from the model's side. The kernels' own cases are in kernels/test_twins.py."""

import pytest
import torch
from torch import nn

import qpass
from tests.models import coarseness, logits, mlp, relative_error, text_batches, tiny

every_preset = pytest.mark.parametrize("preset", qpass.PRESETS)


def error(preset, model, x):
    exact = x.double() @ model.weight.double().T + (0 if model.bias is None else model.bias.double())
    return relative_error(qpass.quantize(model, preset, calibration=[x])(x), exact)


@every_preset
@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1e-5), (torch.bfloat16, 1e-20), (torch.float32, 1e-20)])
def test_tiny_weights_keep_their_scale(preset, dtype, size):
    model = nn.Linear(64, 32, bias=False)
    model.weight.data.normal_(0, size)
    assert error(preset, model.to(dtype), 1000 * torch.randn(100, 64).to(dtype)) < 0.025 * coarseness(preset)


@every_preset
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_activations_near_the_limit_of_float16(preset, dtype):
    model = nn.Linear(128, 32)
    model.weight.data /= 100
    assert error(preset, model.to(dtype), (60_000 * torch.rand(100, 128)).to(dtype)) < 0.025 * coarseness(preset)


@every_preset
def test_rows_that_are_all_positive_all_negative_constant_or_zero(preset):
    model, x = nn.Linear(64, 4, bias=False), torch.randn(100, 64)
    model.weight.data = torch.stack([torch.rand(64) + 1, -torch.rand(64) - 1, torch.full((64,), 3.0), torch.zeros(64)])
    result, expected = qpass.quantize(model, preset, calibration=[x])(x), model(x)
    assert max(map(relative_error, result.T[:3], expected.T[:3])) < 0.025 * coarseness(preset)
    assert not result[:, 3].any()


@every_preset
def test_a_huge_bias_survives_and_is_added_once(preset):
    model = nn.Linear(32, 16)
    model.weight.data *= 1e-6
    model.bias.data *= 1e8
    assert error(preset, model, 1e-3 * torch.randn(100, 32)) < 1e-7


def test_a_row_gives_the_same_beside_a_far_larger_one():
    q, row = qpass.quantize(mlp(64, 64, 16), calibration=[torch.randn(100, 64)]), torch.randn(1, 64)
    assert torch.equal(q(torch.cat([row, 1000 * torch.randn(1, 64)]))[:1], q(row))


def test_values_on_the_grid_lose_nothing():
    model, x = nn.Linear(64, 16, bias=False), torch.randint(-127, 128, (5, 64)).float()
    model.weight.data = torch.randint(-127, 128, (16, 64)).float()
    model.weight.data[:, 0] = x[:, 0] = 127
    assert torch.equal(qpass.quantize(model, qpass.Recipe(rotation=None))(x), model(x))


@every_preset
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_half_precision_models(family, dtype, preset):
    model = tiny(family).to(dtype)
    result = logits(qpass.quantize(model, preset, calibration=text_batches(2)))
    assert result.dtype == dtype
    assert relative_error(result, logits(model.float())) < (0.1 if family == "gemma3" else 0.04) * coarseness(preset)
