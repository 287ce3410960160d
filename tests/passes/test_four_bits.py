"""Grids below 8 bits, the methods that serve them, and overrides by layer."""

import copy
import functools
import io
from dataclasses import replace

import pytest
import torch
from torch import nn

import qpass
from qpass.nn import PackedStore
from tests.models import (
    OwnTransformer,
    logits,
    mlp,
    randomized,
    relative_error,
    text_batches,
    tiny,
    tokens,
    uneven_rows,
)

W4A16, W4A4 = qpass.PRESETS["w4a16"], qpass.PRESETS["w4a4"]
NEAREST = replace(W4A16, rounding="nearest", smoothing=None)
UNSEEN = tokens(16, 24, seed=7)


def error_of(model, recipe, calibration, x):
    with torch.no_grad():
        return relative_error(qpass.quantize(model, recipe, calibration=calibration)(x), model(x))


@functools.cache
def language_error(recipe, family="llama"):
    model = tiny(family, initializer_range=0.1)
    q = qpass.quantize(model, recipe, calibration=text_batches(6, 16), skip=["lm_head"])
    return qpass.evaluate(q, reference=model, data=[UNSEEN]).kl


def formats(q):
    return {name: layer.format for name, layer in qpass.summary(q).layers.items()}


@pytest.mark.parametrize("preset", ["w4a16", "w4a8", "w4a4"])
def test_the_whole_store_takes_at_most_4_35_bits_a_weight(preset):
    model = tiny("llama", hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3)
    block = model.model.layers[0]
    weights = sum(layer.weight.numel() for layer in block.modules() if isinstance(layer, nn.Linear))
    q = qpass.quantize(model, replace(qpass.PRESETS[preset], rounding="nearest"), skip=["layers.1"])
    stores = [module for module in q.model.layers[0].modules() if isinstance(module, PackedStore)]
    bits = 8 * sum(tensor.nbytes for store in stores for tensor in store.state_dict().values())
    assert 4 < bits / weights <= 4.35


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", ["tensor", "channel", 64])
def test_each_further_bit_about_halves_the_error(symmetric, group_size):
    model, x = mlp(100, 40), torch.randn(50, 100)
    model[0].bias.data.zero_()
    recipes = [replace(NEAREST, weight_bits=bits, symmetric=symmetric, group_size=group_size) for bits in range(2, 9)]
    errors = torch.tensor([error_of(model, recipe, None, x) for recipe in recipes])
    assert errors[0] < 0.55 and ((errors[:-1] / errors[1:] - 2).abs() < 0.6).all()


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_each_further_bit_of_the_activations_lowers_the_error(activations):
    model, data, x = mlp(64, 40), torch.randn(500, 64), torch.randn(200, 64)
    recipes = [qpass.Recipe(activations=activations, activation_bits=bits, rounding="nearest") for bits in range(2, 8)]
    errors = torch.tensor([error_of(model, recipe, [data], x) for recipe in recipes])
    assert (errors[:-1] > 1.4 * errors[1:]).all()


def test_w4a16_leaves_its_input_unrounded():
    q, x = qpass.quantize(mlp(64, 32), "w4a16"), uneven_rows(9, 64)
    torch.testing.assert_close(q(x), x @ q[0].weight.dequantize().T + q[0].bias, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("method", [{"rounding": "gptq"}, {"correction": "fitted"}, {"curvature": True}])
def test_each_method_helps_alone_and_the_preset_beats_it(family, method):
    alone = language_error(replace(NEAREST, **method), family)
    assert language_error(W4A16, family) < alone < 0.97 * language_error(NEAREST, family)


def test_a_searched_clip_and_awq_each_lower_the_error():
    model, data, x = mlp(128, 64), [uneven_rows(1000, 128)], uneven_rows(200, 128, seed=1)
    plain = replace(NEAREST, rotation=None, group_size=128)
    assert error_of(model, replace(plain, smoothing="awq"), data, x) < 0.7 * error_of(model, plain, data, x)
    model, x = mlp(128, 64), torch.randn(200, 128)
    model[0].weight.data.normal_()
    assert error_of(model, plain, None, x) < 0.97 * error_of(model, replace(plain, clip_search=False), None, x)


def test_awq_folds_where_smoothquant_does():
    def folds(smoothing):
        q = qpass.quantize(tiny("llama"), replace(NEAREST, smoothing=smoothing), calibration=text_batches(1))
        return {name: [r for r in layer.rewrites if "folded" in r] for name, layer in qpass.summary(q).layers.items()}

    assert folds("awq") == folds(0.5) and sum(map(bool, folds("awq").values())) == 14


def test_calibrated_w8a8_corrects_and_weighs_too():
    q = qpass.quantize(tiny("llama"), calibration=text_batches())
    story = " ".join(qpass.summary(q).layers["model.layers.1.mlp.down_proj"].rewrites)
    assert "corrected" in story and "GPTQ" in story and "output curvature" in story


def rank_three(rows):
    return torch.randn(rows, 3) @ torch.randn(3, 128, generator=torch.Generator().manual_seed(1))


def with_dead_channels(rows):
    return uneven_rows(rows, 128, seed=rows) * (torch.arange(128) % 7 > 0)


@pytest.mark.parametrize("preset", ["w4a16", "w4a4"])
@pytest.mark.parametrize("rows", [1, 8, 40, 130, 1000])
@pytest.mark.parametrize("draw", [lambda rows: torch.randn(rows, 128), rank_three, with_dead_channels])
def test_poor_data_does_no_worse_than_rounding_to_nearest(preset, rows, draw):
    model, data, x = mlp(128, 128, 128), [draw(rows)], draw(2000)
    nearest = replace(qpass.PRESETS[preset], rounding="nearest", smoothing=None, clip_search=False)
    assert error_of(model, preset, data, x) <= error_of(model, nearest, None, x)


@pytest.mark.parametrize("data", [torch.zeros(300, 128), torch.ones(300, 128), torch.randn(300, 128).tril(60)])
def test_data_that_shows_little_spoils_no_other_input(data):
    model, x = mlp(128, 128, 128), torch.randn(2000, 128)
    assert error_of(model, "w4a16", [data], x) <= 1.5 * error_of(model, NEAREST, None, x)


def test_a_model_with_no_gradient_is_still_rounded():
    class Overwrites(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            return self.second(self.first(x).sigmoid().mul_(2))

    model, x = randomized(Overwrites()), torch.randn(300, 32)
    q = qpass.quantize(model, "w4a16", calibration=[x])
    assert "ignores the output's curvature" in qpass.summary(q) and "GPTQ" in qpass.summary(q)
    assert relative_error(q(x), model(x)) < 0.08
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
def test_experts_keep_their_tokens_while_earlier_errors_are_corrected(implementation):
    model = tiny("mixtral", experts_implementation=implementation)
    calibrated, nearest = (qpass.quantize(model, r, calibration=text_batches(4, 8)) for r in (W4A16, NEAREST))
    assert relative_error(logits(calibrated, UNSEEN), logits(model, UNSEEN)) < relative_error(
        logits(nearest, UNSEEN), logits(model, UNSEEN)
    )


@pytest.mark.parametrize(
    ("make", "head"),
    [
        (lambda: tiny("llama"), "lm_head"),
        (lambda: tiny("qwen2"), "lm_head"),
        (lambda: randomized(OwnTransformer()), "guess"),
    ],
)
def test_the_head_keeps_eight_bits(make, head):
    found = formats(qpass.quantize(make(), "w4a4", example_inputs=tokens()))
    assert found.pop(head) == "w8a8" and list(found.values()).count("w4a4") >= 12


def test_overrides_set_layers_apart_even_within_a_site():
    overrides = {"down_proj": "w8a16", "layers.1.*.k_proj": {"weight_bits": 6}, "lm_head": {"weight_bits": 4}}
    model, recipe = tiny("llama"), replace(W4A16, overrides=overrides)
    q = qpass.quantize(model, recipe, calibration=text_batches())
    others = {name: kind for name, kind in formats(q).items() if kind != "w4a16"}
    down = {f"model.layers.{block}.mlp.down_proj": "w8a16" for block in (0, 1)}
    assert others == {**down, "model.layers.1.self_attn.k_proj": "w6a16"}
    assert q.model.layers[1].self_attn.k_proj.weight_store.state_dict()["codes"].shape == (32, 64 * 6 // 8)
    assert relative_error(logits(q), logits(model)) < 0.15
    assert hash(recipe) == hash(replace(recipe))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weight_bits": 1}, "weight_bits"),
        ({"group_size": 48}, "multiple of 32"),
        ({"step_bits": 4}, "up to 4 bits"),
        ({"activation_symmetric": False}, "up to 7"),
        ({"activations": "float", "activation_bits": 4}, "activation_bits"),
        ({"activation_clip": 0}, "above 0"),
        ({"correction": 2}, "correction"),
        ({"overrides": {"a": {"rotation": None}}}, "cannot set"),
        ({"overrides": {"a": {"weight_bits": 9}}}, "weight_bits"),
        ({"overrides": {"a": "w3"}}, "Unknown recipe"),
        ({"overrides": {"nothing": "w8a8"}}, "matches no module"),
        ({"overrides": {"0": {"smoothing": "awq"}}}, "AWQ needs data"),
        ({"rotation": "learned"}, "needs data"),
    ],
)
def test_a_recipe_that_cannot_be_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        qpass.quantize(mlp(32, 32), qpass.Recipe(**fields))


def test_a_learned_rotation_beats_the_hadamard_that_it_starts_from():
    model = tiny("llama", tie_word_embeddings=False)
    # A stream with few directions, as trained models have, leaves a rotation something to learn.
    model.model.embed_tokens.weight.data = torch.randn(96, 6) @ torch.randn(6, 64)

    def error(rotation):
        recipe = qpass.Recipe(
            activation_bits=4, activation_clip=1, rounding="nearest", smoothing=None, rotation=rotation
        )
        q = qpass.quantize(model, recipe, calibration=text_batches(), skip=["lm_head"])
        return relative_error(logits(q, UNSEEN), logits(model, UNSEEN))

    assert error("learned") < 0.9 * error("full")


@pytest.mark.parametrize("recipe", [W4A16, W4A4, replace(W4A4, weight_bits=5, rotation="learned", rounding="nearest")])
def test_packed_codes_survive_saving_copying_and_casts(recipe):
    model, file = tiny("llama"), io.BytesIO()
    q = qpass.quantize(model, recipe, calibration=text_batches(2))
    torch.save(q.state_dict(), file)
    other = qpass.quantize(model, recipe, calibration=[tokens(1, 5)])
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(logits(other), logits(q))
    assert torch.equal(logits(copy.deepcopy(q).double().float()), logits(q))


def test_a_state_dict_of_another_grid_is_refused():
    q = qpass.quantize(mlp(64, 32), "w4a8")
    with pytest.raises(ValueError, match="another recipe"):
        q.load_state_dict(qpass.quantize(mlp(64, 32), replace(qpass.PRESETS["w4a8"], activation_bits=6)).state_dict())


def test_a_few_tokens_are_topped_up_so_that_they_do_no_harm():
    model = tiny("llama", initializer_range=0.1)
    few, none = (qpass.quantize(model, "w4a16", calibration=data) for data in ([tokens(1, 20) % 5 + 3], None))
    few_kl, none_kl = (qpass.evaluate(q, reference=model, data=[UNSEEN]).kl for q in (few, none))
    assert few_kl < none_kl


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("recipe", ["w8a8", "w4a16", "w4a8", "w4a4", replace(W4A4, rotation="learned")])
@pytest.mark.parametrize("data", [text_batches(), "self"], ids=["given", "self"])
def test_a_gpu_calibrates_as_well_as_the_cpu(recipe, data):
    model = tiny("llama")
    on_cpu, lent = (qpass.quantize(model, recipe, calibration=data, device=device) for device in (None, "cuda"))
    on_gpu = qpass.quantize(copy.deepcopy(model).cuda(), recipe, calibration=data)
    assert lent.device.type == "cpu" and qpass.summary(on_gpu).layers["lm_head"].kernel == "triton"
    assert "output curvature" in qpass.summary(lent) and "output curvature" in qpass.summary(on_gpu)
    results = logits(on_cpu, UNSEEN), logits(lent, UNSEEN), logits(on_gpu, UNSEEN.cuda()).cpu()
    expected, *errors = (relative_error(result, logits(model, UNSEEN)) for result in results)
    assert max(errors) < 1.15 * expected
    assert relative_error(logits(on_cpu.cuda(), UNSEEN.cuda()).cpu(), results[0]) < 0.5 * expected
