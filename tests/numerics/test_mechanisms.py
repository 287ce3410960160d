"""Known figures for round-to-nearest. Each check keeps the bits, and changes only which values share a scale."""

import numpy as np
import pytest
import torch

from qpass.numerics.activations import ActivationGrid
from qpass.numerics.weights import WeightGrid
from tests.models import relative_error

SEED = 82
TRIALS = 200


def normal(generator, deviation, *shape):
    return torch.from_numpy(generator.normal(0, deviation, shape))


def to_six_places(figure):
    return pytest.approx(figure, abs=5e-7)


def per_tensor(values, bits):
    """A static scale, as a min-max observer sets it."""
    grid = ActivationGrid(bits)
    return grid._replace(scale=grid.scale_for(values.abs().max())).snap(values)


def per_token(values, bits):
    return ActivationGrid(bits).snap(values)


def per_channel(values, bits):
    return ActivationGrid(bits).snap(values.T).T


def unrounded(values, bits):
    return values


def weights_with_outliers(generator):
    inputs, weight = normal(generator, 1, 512, 128), normal(generator, 0.06, 96, 128)
    weight[3, 17], weight[49, 88] = 1.25, -0.9
    return inputs, weight


@pytest.mark.parametrize("grid", [WeightGrid(3), WeightGrid(3, per_tensor=True), ActivationGrid(3)])
def test_values_on_the_grid_have_no_error(grid):
    values = torch.arange(-3, 4, dtype=torch.float64)[None] / 3
    assert torch.equal(grid.snap(values), values)


@pytest.mark.parametrize(("is_per_tensor", "error"), [(True, 0.768550), (False, 0.151036)])
def test_an_outlying_weight_coarsens_all_that_share_its_scale(is_per_tensor, error):
    inputs, weight = weights_with_outliers(np.random.default_rng(SEED))
    rounded = WeightGrid(4, per_tensor=is_per_tensor).snap(weight)
    assert relative_error(inputs @ rounded.T, inputs @ weight.T) == to_six_places(error)


@pytest.mark.parametrize(
    ("rounding", "error", "error_of_the_rest"), [(per_tensor, 0.583286, 1.000000), (per_token, 0.097149, 0.115788)]
)
def test_an_outlying_token_erases_all_that_share_its_scale(rounding, error, error_of_the_rest):
    generator = np.random.default_rng(SEED)
    weights_with_outliers(generator)  # These figures go on from that draw.
    weight, inputs = normal(generator, 0.08, 96, 128), normal(generator, 1, 64, 128)
    inputs[31, 7] = 120
    actual, expected, rest = rounding(inputs, 4) @ weight.T, inputs @ weight.T, torch.arange(64) != 31
    assert relative_error(actual, expected) == to_six_places(error)
    assert relative_error(actual[rest], expected[rest]) == to_six_places(error_of_the_rest)


@pytest.mark.parametrize(("length", "share_per_token"), [(16, 0.150), (64, 0.065), (256, 0.075)])
def test_keys_with_a_loud_channel_need_a_scale_for_each_channel(length, share_per_token):
    generator = np.random.default_rng(SEED + length)
    hits = dict.fromkeys([per_token, per_channel, unrounded], 0)
    for _ in range(TRIALS):
        target, query = generator.integers(length), normal(generator, 1, 64)
        query[0] = 0
        query /= query.norm()
        keys = normal(generator, 0.08, length, 64)
        keys[:, 0] = normal(generator, 10, length)
        keys[target] += query
        for rounding in hits:
            hits[rounding] += (rounding(keys, 2) @ query).argmax().item() == target
    assert [count / TRIALS for count in hits.values()] == [share_per_token, 1, 1]


@pytest.mark.parametrize(("rounding", "error"), [(per_token, 0.108689), (per_channel, 0.320149)])
def test_values_of_uneven_size_need_a_scale_for_each_token(rounding, error):
    generator, errors = np.random.default_rng(SEED), []
    for _ in range(TRIALS):
        values, sizes = normal(generator, 1, 64, 64), normal(generator, 1, 64).exp()
        values *= sizes[:, None]
        attention = (normal(generator, 1, 64) - 0.5 * sizes.log1p()).softmax(0)
        errors.append(relative_error(attention @ rounding(values, 4), attention @ values))
    assert np.mean(errors) == to_six_places(error)
