import pytest
import torch

from qpass.numerics import cayley, groups, hadamard, rounding
from qpass.numerics.correction import Drift
from qpass.numerics.curvature import SecondMoments, inverse_factor
from qpass.numerics.rounding import Channels, Outputs, round_weight
from qpass.numerics.weights import WeightGrid
from tests.numerics.weights import restored

CPU = torch.device("cpu")
FOUR_BITS = WeightGrid(4, False, 32, word=groups.NARROW)


def correlated(rows, width):
    return torch.randn(rows, width) @ (torch.randn(width, width) * torch.logspace(0, -1.5, width)[:, None])


def moments_of(width):
    rows = correlated(20 * width, width)
    return rows.T @ rows / len(rows) + 0.01 * torch.eye(width)


def optimal_brain_quantization(steps, hessian, order):
    """Frantar and Alistarh's update, one weight at a time, with the inverse kept up to date."""
    inverse, steps = hessian.double().inverse(), steps.double()
    for index in order:
        error = steps[:, index] - steps[:, index].round().clamp(-127, 127)
        steps -= torch.outer(error / inverse[index, index], inverse[index])
        inverse -= torch.outer(inverse[:, index], inverse[index]) / inverse[index, index]
    return steps.round()


@pytest.mark.parametrize("by_activation", [False, True])
def test_gptq_equals_the_papers_unblocked_update(by_activation):
    weight, hessian = torch.randn(20, 144), moments_of(144)
    rounded = round_weight([weight], WeightGrid(), Channels.coupled(hessian, 160, by_activation))
    order = hessian.diagonal().argsort(descending=True) if by_activation else range(144)
    expected = optimal_brain_quantization(weight / rounded.scale[:, None], hessian, order)
    assert (rounded.codes == expected).float().mean() > 0.97


def test_two_sided_rounding_equals_that_update_on_the_kronecker_product(monkeypatch):
    monkeypatch.setattr(rounding, "_BATCHES", 100)  # One output at a time.
    weight, inputs, outputs = torch.randn(6, 16) * torch.rand(6, 1), moments_of(16), moments_of(6)
    blocks = [Outputs(torch.arange(6), inverse_factor(outputs))]
    rounded = round_weight([weight], WeightGrid(), Channels.coupled(inputs, 32, False), blocks)
    scale = rounded.scale[:, None]
    whole = torch.kron(outputs * scale * scale.T, inputs)
    expected = optimal_brain_quantization((weight / scale).view(1, -1), whole, range(96))
    assert (rounded.codes.flatten() == expected).float().mean() > 0.97


def test_each_side_lowers_the_loss_and_both_lower_it_most():
    weight, inputs, outputs = torch.randn(96, 112), moments_of(112), moments_of(96)

    def loss(by_input, by_output):
        channels = Channels.coupled(inputs, 32, True) if by_input else Channels.independent(torch.ones(112), 32)
        blocks = [Outputs(torch.arange(96), inverse_factor(outputs))] if by_output else []
        error = restored(round_weight([weight], FOUR_BITS, channels, blocks), FOUR_BITS, 112) - weight
        return (outputs @ error @ inputs * error).sum()

    assert max(loss(True, False), loss(False, True)) < 0.6 * loss(False, False)
    assert loss(True, True) < 0.6 * min(loss(True, False), loss(False, True))


def test_plenty_of_rows_leave_the_moments_nearly_as_they_are():
    rows, moments = hadamard.transform(correlated(150_000, 208), 16), SecondMoments(208, CPU)
    for batch in rows.split(7000):
        moments.update(batch)
    exact = rows.T @ rows
    assert (moments.damped(3, 16) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("rows", [torch.zeros(50, 32), torch.ones(50, 32), torch.eye(32)[:3] * 1e15])
def test_singular_moments_come_out_positive_definite(rows):
    moments = SecondMoments(32, CPU)
    moments.update(rows)
    assert inverse_factor(moments.damped(3, 32)).isfinite().all()


def test_a_few_giant_rows_do_not_make_the_rest_count_as_none():
    rows, moments = torch.randn(1000, 32), SecondMoments(32, CPU)
    rows[::250] *= 1000
    moments.update(rows)
    assert moments.rows > 900


@pytest.mark.parametrize("joins_stream", [False, True])
def test_full_correction_is_the_least_squares_fit(joins_stream):
    weight, exact = torch.randn(24, 32), correlated(3000, 32)
    rows = exact @ (torch.eye(32) + 0.02 * torch.randn(32, 32)) + 0.1 * torch.randn(3000, 32)
    stream = exact @ torch.randn(32, 24) * 0.1 * joins_stream
    drift = Drift(weight, joins_stream)
    drift.update(rows, exact - rows, stream if joins_stream else None)
    expected = torch.linalg.lstsq(rows.double(), (exact @ weight.T + stream).double()).solution.T.float()
    torch.testing.assert_close(drift.corrected(inverse_factor(rows.T @ rows), 1.0)[0], expected, atol=2e-3, rtol=0)


def test_correction_takes_what_is_systematic_and_leaves_noise():
    weight, rows = torch.randn(64, 64), torch.randn(2048, 64)

    def strength(errors):
        drift = Drift(weight, False)
        drift.update(rows, errors, None)
        return drift.corrected(inverse_factor(rows.T @ rows), None)[1]

    assert strength(rows @ torch.randn(64, 64)) > 0.9
    assert strength(torch.randn(2048, 64)) < 0.15


@pytest.mark.parametrize("keeps_ones", [False, True])
def test_a_learned_rotation_is_orthogonal_and_lowers_its_loss(keeps_ones):
    rows = torch.randn(500, 32) * torch.logspace(0, -2, 32)

    def loss_of(rotation):
        return (rows @ rotation).abs().amax(1).square().mean()

    rotation = cayley.learn_rotation(32, keeps_ones, loss_of, CPU)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(32))
    assert torch.allclose(rotation.sum(0), torch.ones(32), atol=1e-5) == keeps_ones
    assert loss_of(rotation) < 0.4 * loss_of(torch.eye(32))


def test_correction_does_not_chase_the_error_of_a_few_massive_tokens():
    weight, rows, stream = torch.randn(16, 64), torch.randn(2048, 64), 0.1 * torch.randn(2048, 16)
    rows[::512], stream[::512, 3] = rows[0].clone(), 500  # The same first token in each window, so both halves agree.
    drift = Drift(weight, True)
    drift.update(rows, torch.zeros_like(rows), stream)
    assert (drift.corrected(inverse_factor(rows.T @ rows), None)[0] - weight).abs().max() < 0.01
