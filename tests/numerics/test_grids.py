import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qpass.numerics import groups, hadamard, int8, packing
from qpass.numerics.activations import ActivationGrid
from qpass.numerics.rounding import Channels, round_weight
from qpass.numerics.weights import WeightGrid
from tests.models import relative_error
from tests.numerics.weights import restored

any_bits = st.integers(2, 8)


def nearest(weight, grid, search=False):
    width = weight.shape[1]
    channels = Channels.independent(torch.ones(width), grid.size_for(width))
    return restored(round_weight([weight], grid, channels, search=search), grid, width)


@given(any_bits, st.integers(1, 9))
def test_packing_is_a_stream_of_bits_with_the_lowest_first(bits, runs):
    codes = torch.randint(2**bits, (3, 32 * runs))
    stream = (codes.numpy()[..., None] >> np.arange(bits) & 1).reshape(3, -1)
    packed = packing.pack(codes, bits)
    assert np.array_equal(packed.numpy(), np.packbits(stream, axis=-1, bitorder="little"))
    assert torch.equal(packing.unpack(packed, bits).long(), codes)


def test_words_stand_for_what_the_manual_says():
    assert [part.item() for part in groups.decode(torch.tensor(0xA3, dtype=torch.uint8), 4)] == [11, 55]
    assert [part.item() for part in groups.decode(torch.tensor(0xFF05).to(torch.int16), 4)] == [256, 1280]


@given(any_bits, st.booleans())
def test_a_scale_for_each_channel_agrees_with_torchs_fake_quantization(bits, symmetric):
    weight, top = torch.randn(12, 80), 2**bits - 1
    low, high = weight.aminmax(dim=1)
    scale = weight.abs().amax(1) / (top // 2) if symmetric else (high - low) / top
    zero = torch.full((12,), top // 2 + 1) if symmetric else (-low / scale).round()
    expected = torch.fake_quantize_per_channel_affine(weight, scale, zero.int(), 0, 0, top)
    actual = nearest(weight, WeightGrid(bits, symmetric, word=groups.WIDE))
    assert torch.isclose(actual, expected, atol=1e-5).float().mean() > 0.995  # But for ties.


def test_published_errors_per_tensor_per_channel_and_per_token():
    random = np.random.default_rng(82)
    x, weight, other, tokens = (
        torch.from_numpy(random.normal(0, deviation, (rows, 128))).float()
        for deviation, rows in ((1, 512), (0.06, 96), (0.08, 96), (1, 64))
    )
    weight[3, 17], weight[49, 88], tokens[31, 7] = 1.25, -0.9, 120
    for per_tensor, expected in ((True, 0.768550), (False, 0.151036)):
        rounded = nearest(weight, WeightGrid(4, per_tensor=per_tensor, word=groups.WIDE))
        assert relative_error(x @ rounded.T, x @ weight.T) == pytest.approx(expected, abs=1e-5)
    for scale, expected in ((torch.tensor(120 / 7), 0.583286), (None, 0.097149)):
        rounded = ActivationGrid(4, scale=scale).snap(tokens)
        assert relative_error(rounded @ other.T, tokens @ other.T) == pytest.approx(expected, abs=1e-5)


@given(st.integers(2, 7))
def test_an_asymmetric_token_grid_agrees_with_torchs_fake_quantization(bits):
    rows = torch.randn(6, 90) + 1
    low, high = rows.aminmax(dim=1)
    scale = (high - low) / (2**bits - 1)
    expected = torch.fake_quantize_per_channel_affine(rows, scale, (-low / scale).round().int(), 0, 0, 2**bits - 1)
    assert torch.isclose(ActivationGrid(bits, symmetric=False).snap(rows), expected, atol=1e-5).float().mean() > 0.995


@given(any_bits, st.integers(1, 20), st.integers(1, 4), st.booleans())
def test_no_weight_is_further_than_a_step_even_in_a_ragged_group(bits, sixteens, runs, symmetric):
    weight, grid = torch.randn(5, 16 * sixteens), WeightGrid(bits, symmetric, 32 * runs, word=groups.WIDE)
    steps = grid.steps(weight).repeat_interleave(grid.size_for(weight.shape[1]), 1)[:, : weight.shape[1]]
    # A step is itself rounded, to a 128th of the row's largest, and that adds up over the codes.
    slack = 2**bits / 256 * steps.amax(1, keepdim=True)
    assert ((nearest(weight, grid) - weight).abs() <= 0.5 * steps + slack).all()


@pytest.mark.parametrize("word", [groups.NARROW, groups.WIDE])
@pytest.mark.parametrize("search", [False, True])
def test_a_group_of_one_sign_or_one_value_does_not_wrap(word, search):
    rows = [torch.rand(64) + 1, -torch.rand(64) - 1, torch.full((64,), 0.3), torch.full((64,), -1e-20), torch.zeros(64)]
    weight = torch.stack(rows)
    error = (nearest(weight, WeightGrid(4, False, 32, word=word), search) - weight).abs()
    assert (error <= 0.08 * weight.abs().amax(1, keepdim=True) + 1e-30).all()


@given(st.integers(2, 4), st.floats(0, 3), st.booleans())
def test_narrow_levels_fit_an_int8(bits, unevenness, symmetric):
    weight = torch.randn(20, 112) * (unevenness * torch.randn(20, 112)).exp() + torch.randn(20, 1)
    grid = WeightGrid(bits, symmetric, 32, word=groups.NARROW)
    rounded = round_weight([weight], grid, Channels.independent(torch.ones(112), 32))
    levels = groups.levels(rounded.codes, rounded.groups, bits, 32)
    assert levels.min() >= -128 and levels.max() <= 127


def test_the_searched_clip_nears_the_best_uniform_grid_for_normal_values():
    weight, grid = torch.randn(50, 4096), WeightGrid(4, False, word=groups.WIDE)
    # The best 16 even levels for a unit Gaussian leave a mean squared error of 0.01154.
    assert (nearest(weight, grid, search=True) - weight).square().mean() < 0.0122
    assert (nearest(weight, grid) - weight).square().mean() > 0.018


def test_a_byte_for_each_32_beats_a_float_step_for_each_64():
    weight = torch.randn(100, 512)
    narrow = nearest(weight, WeightGrid(4, False, 32, word=groups.NARROW), search=True)
    assert relative_error(narrow, weight) < 0.87 * relative_error(WeightGrid(4, False, 64).snap(weight), weight)


@pytest.mark.parametrize("width", [64, 100, 576, 97])
def test_the_full_rotation_is_orthogonal_spreads_every_channel_and_keeps_ones(width):
    rotation = hadamard.full_rotation(width)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width))
    torch.testing.assert_close(rotation.sum(0), torch.ones(width))
    assert rotation.abs().max() < 4 * width**-0.5


@given(st.integers(1, 70), st.booleans())
def test_limited_pairs_fit_a_sum_of_16_bits_and_cost_less_than_a_bit(width, feeds_errors_forward):
    weight, rows, grid = torch.randn(40, width) + 0.3, torch.randn(200, width) + 1, WeightGrid(limits_pairs=True)
    size = grid.size_for(width)
    channels = (
        Channels.coupled(rows.T @ rows, size, True)
        if feeds_errors_forward
        else Channels.independent(torch.ones(width), size)
    )
    rounded = round_weight([weight], grid, channels)

    pairs = np.pad(rounded.codes.numpy().astype(int), ((0, 0), (0, width % 2))).reshape(40, -1, 2)
    sums = [pairs @ activations for activations in ([255, 255], [255, 0], [0, 255])]
    assert np.abs(sums).max() < 2**15 and int8.never_saturates(rounded.codes)
    seven_bit_steps = weight.abs().amax(1) / 64
    assert (rounded.scale <= seven_bit_steps * 1.0001).all()
    assert relative_error(rounded.codes * rounded.scale[:, None], weight) < 0.015


@pytest.mark.parametrize("word", [groups.NARROW, groups.WIDE])
def test_signed_steps_use_the_middle_zero_points_and_beat_a_symmetric_grid(word):
    weight, signed = torch.randn(64, 256), WeightGrid(4, False, 32, word=word, signed_steps=True)
    step, origin = groups.decode(round_weight([weight], signed, Channels.independent(torch.ones(256), 32)).groups, 4)
    assert set((origin / step).flatten().tolist()) == {7, 8}
    errors = [relative_error(nearest(weight, grid, True), weight) for grid in (signed, signed._replace(symmetric=True))]
    assert errors[0] < errors[1]
