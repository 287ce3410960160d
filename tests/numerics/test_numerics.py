import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st

from qpass.numerics import hadamard, observers, packing
from qpass.numerics.activations import ActivationGrid
from qpass.numerics.curvature import SecondMoments
from qpass.numerics.statistics import ChannelStatistics, RowSample
from qpass.numerics.transform import Transform

CPU = torch.device("cpu")


def histogram_of(*batches):
    histogram = observers.Histogram()
    for batch in batches:
        histogram.update(batch)
    return histogram


def held_bytes(value):
    if torch.is_tensor(value):
        return value.untyped_storage().nbytes()
    parts = value if isinstance(value, tuple | list) else getattr(value, "__dict__", {}).values()
    return sum(map(held_bytes, parts))


def test_the_grid_agrees_with_torchs_fake_quantization():
    values, scale = torch.cat([torch.randn(1000) * 30, torch.arange(-70, 70, 0.25)]), torch.tensor(0.5)
    assert torch.equal(
        ActivationGrid(scale=scale).snap(values), torch.fake_quantize_per_tensor_affine(values, 0.5, 0, -128, 127)
    )


@given(st.integers(1, 70), st.integers(1, 5), st.data())
def test_tiling_round_trips(outputs, groups, data):
    plain = torch.randint(-128, 128, (outputs, 16 * groups), dtype=torch.int8)
    start = data.draw(st.integers(0, outputs - 1))
    assert torch.equal(packing.plain_rows(packing.tile(plain), start, outputs), plain[start:])
    rows = torch.randint(outputs, (9,))
    assert torch.equal(packing.gather_rows(packing.tile(plain), rows), plain[rows])


@given(st.integers(1, 300))
def test_a_transform_and_its_weight_cancel(width):
    multiplier = hadamard.random_signs(width) * (torch.rand(width) + 0.5)
    transform = Transform(torch.randn(width), multiplier, hadamard.block_for(packing.padded(width)))
    x, weight = torch.randn(3, width), torch.randn(5, width)
    product = transform.of_input(x) @ transform.of_weight(weight).T
    torch.testing.assert_close(product, (x - transform.shift) @ weight.T, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(transform.original_weight(transform.of_weight(weight)), weight)


@pytest.mark.parametrize(("block", "size"), [(16, 16), (32, 16), (64, 64), (128, 64)])
def test_the_regular_rotation_is_flat_its_own_inverse_and_keeps_ones(block, size):
    rotation = hadamard.regular_rotation(block)
    assert torch.equal(rotation.abs(), torch.full((size, size), size**-0.5))
    assert torch.equal(rotation @ rotation, torch.eye(size))
    assert torch.equal(rotation.sum(0), torch.ones(size))


def test_minmax_and_percentile_agree_with_numpy():
    values = torch.distributions.StudentT(3).sample((300_000,))
    histogram = histogram_of(*values.split(7000))
    assert observers.minmax(histogram) == values.abs().max().item()
    assert observers.percentile(histogram) == pytest.approx(np.percentile(values.abs(), 99.99), rel=0.02)


def test_mse_finds_the_known_optimum_for_a_normal_distribution():
    quantiles = scipy.stats.norm.ppf((np.arange(2_000_000) + 0.5) / 2_000_000)
    # The optimal uniform quantizer of 256 levels for a unit Gaussian has a step of 0.0308.
    assert observers.mse(histogram_of(torch.from_numpy(quantiles))) / 127 == pytest.approx(0.0308, rel=0.03)


def test_entropy_cuts_a_stray_tail_and_keeps_a_full_range():
    assert observers.entropy(histogram_of(torch.rand(200_000))) > 0.98
    assert 3 < observers.entropy(histogram_of(torch.randn(200_000), torch.tensor([40.0]))) < 8


@pytest.mark.parametrize("observer", observers.OBSERVERS.values())
@given(st.floats(-20, 20), st.integers(1, 50))
def test_every_observer_gives_a_range_within_the_data(observer, exponent, count):
    values = torch.randn(count) * 10**exponent
    assert 0 < observer(histogram_of(values, torch.zeros(5))) <= values.abs().max().item() * (1 + 1e-6)


@pytest.mark.parametrize(
    "make", [observers.Histogram, RowSample, lambda: ChannelStatistics(32, CPU), lambda: SecondMoments(32, CPU)]
)
def test_ten_times_the_samples_take_the_same_memory(make):
    sizes = []
    for batches in (3, 30):
        observer = make()
        for _ in range(batches):
            observer.update(torch.randn(400, 32))
        sizes.append(held_bytes(observer))
    assert sizes[0] == sizes[1] > 0


def test_a_sample_keeps_rare_large_rows_and_estimates_totals():
    rows, sample = torch.randn(20_000, 16), RowSample()
    rows[12_345] *= 1000
    for batch in rows.split(999):
        sample.update(batch)
    kept, counts = sample.result()
    assert kept.abs().max() == rows.abs().max()
    assert counts.sum().item() == pytest.approx(20_000, rel=0.15)
    assert (counts @ kept.square().sum(1)).item() == pytest.approx(rows.square().sum().item(), rel=0.02)
