import dataclasses

import pytest
import torch
from torch import nn

import qpass
from qpass.passes import observe
from tests.models import logits, mlp, randomized, relative_error, text_batches, tiny, tokens, uneven_rows

STATIC = qpass.PRESETS["w8a8-static"]


def scales(q):
    wanted = (".input_scale", ".multiplier", ".shift", ".scale")
    return {name: tensor for name, tensor in q.state_dict().items() if name.endswith(wanted)}


def error_of(model, recipe, calibration, x):
    with torch.no_grad():
        return relative_error(qpass.quantize(model, recipe, calibration=calibration)(x), model(x))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5"])
def test_padding_sets_no_scale(family, side):
    rows = [tokens(1, length, seed=length) for length in (30, 11, 22, 5)]

    def batch(rows):
        ids = nn.utils.rnn.pad_sequence([row[0] for row in rows], batch_first=True, padding_side=side)
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    padded = qpass.quantize(tiny(family), STATIC, calibration=[batch(rows[:2]), batch(rows[2:])])
    torch.testing.assert_close(scales(padded), scales(qpass.quantize(tiny(family), STATIC, calibration=rows)))


def test_a_mask_passed_by_position_to_a_plain_module_counts_too():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 32)

        def forward(self, x, attention_mask):
            return self.layer(x) * attention_mask[..., None]

    model, x, mask = Masked(), torch.randn(2, 40, 32), (torch.arange(40) < 30).expand(2, -1)
    padded = qpass.quantize(model, STATIC, calibration=[(torch.where(mask[..., None], x, 1e4), mask)])
    plain = qpass.quantize(model, STATIC, calibration=[(x[:, :30], mask[:, :30])])
    torch.testing.assert_close(scales(padded), scales(plain))


def test_an_expert_that_no_token_reaches():
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 32)])

        def forward(self, x):
            y = torch.zeros_like(x)
            for expert, chosen in zip(self.experts, (x[:, 0] < 100, x[:, 0] >= 100), strict=True):
                y[chosen] = expert(x[chosen])
            return y

    model, x = Mixture(), torch.randn(4, 32) + 200
    q = qpass.quantize(model, STATIC, calibration=[torch.randn(50, 32), torch.randn(50, 32)])
    assert "no calibration data reached it" in qpass.summary(q).layers["experts.1"].remarks
    assert qpass.summary(q).layers["experts.1"].format == "w8a8"
    assert relative_error(q(x), model(x)) < 0.03


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_a_stacked_expert_that_no_token_reaches(implementation):
    model = tiny("mixtral", num_local_experts=8, experts_implementation=implementation)
    q = qpass.quantize(model, STATIC, calibration=[tokens(1, 2)])
    assert all(tensor.isfinite().all() for tensor in scales(q).values())
    remarks = qpass.summary(q).layers["model.layers.0.mlp.experts.down_proj"].remarks
    assert any("no calibration data reached experts" in remark for remark in remarks)


def test_batches_take_their_own_branches():
    class Either(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            return self.large(x) if x.abs().max() > 50 else self.small(x)

    recipe = dataclasses.replace(STATIC, smoothing=None, rotation=None, observer="minmax")
    q = qpass.quantize(Either(), recipe, calibration=[torch.full((4, 16), 1.27), torch.full((4, 16), 127.0)])
    assert q.small.weight_store.input_scale.item() == pytest.approx(0.01)
    assert q.large.weight_store.input_scale.item() == pytest.approx(1)


def test_an_all_zero_batch():
    model, x = mlp(32, 32), torch.randn(8, 32)
    q = qpass.quantize(model, STATIC, calibration=[torch.zeros(100, 32)])
    assert all(tensor.isfinite().all() for tensor in scales(q).values())
    assert "no range for a static scale" in qpass.summary(q)
    assert relative_error(q(x), model(x)) < 0.02


def test_a_channel_that_was_zero_in_calibration_may_wake_up():
    model, data, x = mlp(64, 64), torch.randn(500, 64), torch.randn(50, 64)
    data[:, 7] = 0
    q = qpass.quantize(model, dataclasses.replace(STATIC, smoothing=0.5), calibration=[data])
    assert "always zero in calibration: 1 of 64 channels" in qpass.summary(q)
    assert relative_error(q(x), model(x)) < 0.03


@pytest.mark.parametrize("rows", [1, 8, 100, 140])
def test_too_few_tokens_do_no_worse_than_rounding_to_nearest(rows):
    model, x = mlp(128, 128), torch.randn(500, 128)
    calibrated = error_of(model, "w8a16", [torch.randn(rows, 128)], x)
    assert calibrated <= 1.02 * error_of(model, "w8a16", None, x)


def test_gptq_beats_rounding_to_nearest_on_correlated_input():
    model, mix = mlp(64, 64), torch.randn(12, 64)
    data, x = (torch.randn(rows, 12) @ mix + 0.05 * torch.randn(rows, 64) for rows in (2000, 200))
    nearest, gptq = (qpass.Recipe(activations="float", rounding=how) for how in ("nearest", "gptq"))
    assert error_of(model, gptq, [data], x) < 0.5 * error_of(model, nearest, [data], x)


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_smoothing_and_rotation_each_lower_the_error(activations):
    model, data, x = mlp(128, 64), [uneven_rows(1000, 128)], uneven_rows(200, 128, seed=1)

    def error(smoothing, rotation):
        recipe = qpass.Recipe(activations=activations, smoothing=smoothing, rotation=rotation, rounding="nearest")
        return error_of(model, recipe, data, x)

    assert error("auto", None) < 0.8 * error(None, None)
    assert error(None, "online") < 0.9 * error(None, None)
    assert error("auto", "online") <= 1.05 * min(error(strength, "online") for strength in (0.1, 0.5, 0.9))


def test_the_observer_is_chosen_by_output_error():
    model, data = mlp(64, 64), torch.randn(4000, 64)
    data[::500, 3] = 300
    plain = dataclasses.replace(STATIC, smoothing=None, rotation=None, rounding="nearest")
    for reads_the_outlier in (True, False):
        model[0].weight.data[:, 3] *= reads_the_outlier
        names = ("minmax", "percentile", "mse", "entropy")
        errors = [error_of(model, dataclasses.replace(plain, observer=name), [data], data) for name in names]
        assert max(errors) > 2 * min(errors)
        assert error_of(model, plain, [data], data) <= 1.02 * min(errors)


def test_layers_that_read_one_activation_share_one_scale():
    layer = qpass.quantize(tiny("llama"), STATIC, calibration=text_batches(1)).model.layers[0]
    attention, gated = layer.self_attn, layer.mlp
    assert attention.q_proj.weight.store is attention.k_proj.weight.store is attention.v_proj.weight.store
    assert gated.gate_proj.weight.store is gated.up_proj.weight.store
    assert attention.q_proj.weight.store.input_scale.numel() == 1


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("inplace", [False, True])
def test_bad_numbers_are_named_and_change_nothing(bad, inplace):
    model, data = mlp(16, 16, 16), torch.randn(40, 16)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    data[3, 3] = bad
    with pytest.raises(ValueError, match="NaN or infinity at the input of 0"):
        qpass.quantize(model, calibration=[data], inplace=inplace)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    model[2].weight.data[0, 0] = bad
    with pytest.raises(ValueError, match=r"2\.weight holds NaN or infinity"):
        qpass.quantize(model, inplace=inplace)
    assert torch.equal(model[0].weight, before["0.weight"])


@pytest.mark.parametrize("nothing", [[], iter([]), [torch.zeros(0, 16)]])
def test_no_samples(nothing):
    with pytest.raises(ValueError, match="calibration= holds no samples"):
        qpass.quantize(mlp(16, 16), calibration=nothing)


def test_training_mode_gives_the_eval_result():
    expected = qpass.quantize(tiny("gpt2"), STATIC, calibration=text_batches(2))
    model = tiny("gpt2").train()
    assert torch.equal(logits(qpass.quantize(model, STATIC, calibration=text_batches(2))), logits(expected))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_block_by_block_gives_the_same_model(family, monkeypatch):
    data = [*text_batches(2), tokens(1, 7)]
    whole = qpass.quantize(tiny(family), STATIC, calibration=data)
    monkeypatch.setattr(observe, "_BLOCK_BYTES", 1)
    assert torch.equal(logits(qpass.quantize(tiny(family), STATIC, calibration=data, device="cpu")), logits(whole))


def test_a_model_that_writes_to_its_input_leaves_the_data_alone():
    model, data = randomized(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(16, 16))), torch.randn(40, 16)
    before = data.clone()
    qpass.quantize(model, calibration=[data])
    assert torch.equal(data, before)


@pytest.mark.parametrize(("mean", "is_centred"), [(0.2, False), (30, True)])
def test_for_onnx_only_a_site_that_gains_much_is_centred(mean, is_centred):
    rows = torch.randn(512, 64) + mean
    q = qpass.quantize(nn.Linear(64, 16), "w8a8-static", calibration=[rows], target="onnx")
    assert q.weight.store.shift.any() == is_centred
