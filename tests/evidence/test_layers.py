import copy
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpass
from qpass.evidence.intercept import intercepted
from qpass.evidence.sites import Sites
from tests.models import FAMILIES, OwnTransformer, logits, mlp, relative_error, text_batches, tiny, tokens, uneven_rows

PLAIN = qpass.Recipe(smoothing=None, rotation=None, rounding="nearest")


def unrounded(q, model, *inputs):
    sites = Sites(q, model)
    with intercepted(sites.handler(lambda site, product: product.in_float(sites.float_weight(site)))):
        return logits(q, *inputs)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("target", ["torch", "onnx"])
def test_with_every_site_in_float_the_model_is_its_reference(family, target):
    model = tiny(family)
    q = qpass.quantize(model, target=target)
    assert relative_error(unrounded(q, model), logits(model)) < 1e-5 < relative_error(logits(q), logits(model))


def test_so_it_is_after_a_learned_rotation_and_in_a_model_of_ones_own():
    model = OwnTransformer().eval()
    q = qpass.quantize(model, qpass.Recipe(rotation="learned", fold_scales=True), calibration=text_batches(2))
    assert relative_error(unrounded(q, model), logits(model)) < 1e-5


def test_torchs_attention_and_convolutions_are_seen_into():
    attention = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), (4, 9, 32)
    network = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1, groups=4), nn.Flatten())
    for model, shape in (attention, (network, (4, 3, 8, 8))):
        q = qpass.quantize(model, "w8a8-static", calibration=[torch.randn(shape) for _ in range(4)], target="onnx")
        x = torch.randn(shape)
        assert relative_error(unrounded(q, model, x), logits(model, x)) < 1e-5
        result = qpass.evaluate(q, reference=model, data=[x], layers=True, isolate=True)
        assert result.layers.keys() == qpass.summary(q).layers.keys()
        assert all(20 < layer.sqnr < 60 for layer in result.layers.values())
        assert all(0 < result.isolation[part].kl < 2 * result.kl for part in ("weights", "activations"))
        assert all(site.estimate > 0 for site in qpass.sensitivity(q, model, data=[x]).sites.values())


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_isolation_agrees_with_recipes_that_round_one_side(family):
    model, data, recipe = tiny(family), text_batches(2), replace(PLAIN, rotation="online")
    result = qpass.evaluate(qpass.quantize(model, recipe), reference=model, data=data, isolate=True)
    for part, change in {"weights": {"activations": "float"}, "activations": {"weight_bits": None}}.items():
        expected = qpass.evaluate(qpass.quantize(model, replace(recipe, **change)), reference=model, data=data)
        assert result.isolation[part].kl == pytest.approx(expected.kl, rel=0.05)
    assert result.isolation["together"].kl == result.kl


def test_a_layers_figures_agree_with_its_outputs():
    model, x = mlp(64, 32), 1.5 * uneven_rows(300, 64, seed=1)
    recipe = replace(PLAIN, activations="static", observer="minmax")
    seen = uneven_rows(300, 64)
    q = qpass.quantize(model, recipe, calibration=[seen])
    layer = qpass.evaluate(q, reference=model, data=x.split(100), layers=True).layers["0"]
    ours, theirs, step = logits(q, x), logits(model, x), seen.abs().max() / 127
    assert layer.nrmse == pytest.approx(relative_error(ours, theirs), rel=1e-4)
    assert layer.sqnr == pytest.approx(-20 * math.log10(relative_error(ours, theirs)), rel=1e-4)
    assert layer.cosine == pytest.approx(F.cosine_similarity(ours.flatten(), theirs.flatten(), 0).item())
    assert 0 < layer.clip_rate == pytest.approx(((x > 127.5 * step) | (x < -128.5 * step)).float().mean().item())
    assert layer.input_scales.median == pytest.approx(step.item(), rel=1e-2)
    assert layer.weight_scales.most == pytest.approx(model[0].weight.abs().max().item() / 127)


@pytest.mark.parametrize("target", ["torch", "onnx"])
def test_ranges_start_from_the_float_models_own_input(target):
    model, ids, inputs = tiny("llama"), tokens(4, 30), []
    q = qpass.quantize(model, target=target)
    with model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        logits(model, ids)
    ranges = qpass.evaluate(q, reference=model, data=[ids], layers=True).layers["model.layers.0.mlp.up_proj"].ranges
    assert ranges["float"][0] == pytest.approx(
        (inputs[0].abs().max() / inputs[0].square().mean().sqrt()).item(), rel=0.02
    )
    assert ranges["rotated"][0] < 0.8 * ranges["float"][0]


@pytest.mark.parametrize("activations", ["float", "dynamic"])
def test_a_model_on_the_grid_shows_exactly_no_error(activations):
    model, x = nn.Sequential(nn.Linear(64, 16, bias=False)), torch.randint(-127, 128, (40, 64)) / 64
    model[0].weight.data = torch.randint(-127, 128, (16, 64)) / 1024
    model[0].weight.data[:, 0], x[:, 1] = 127 / 1024, 127 / 64
    q = qpass.quantize(model, replace(PLAIN, activations=activations))
    verdict = qpass.Gate(kl=0, top1=1, noise=0).check(q, model, data=[x])
    result = qpass.evaluate(q, reference=model, data=[x], layers=True, isolate=True)
    layer = result.layers["0"]
    assert verdict.passed and {scores.kl for scores in result.isolation.values()} == {0}
    assert (layer.nrmse, layer.cosine, layer.sqnr, layer.weight_sqnr, layer.clip_rate) == (0, 1, math.inf, math.inf, 0)
    assert qpass.sensitivity(q, model, data=[x], exact=True).sites["0"].kl == 0


def test_layers_are_not_compared_with_other_weights():
    model = tiny("llama")
    q, tuned = qpass.quantize(model), copy.deepcopy(model)
    tuned.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1e-6
    with pytest.raises(ValueError, match="stale scales"):
        qpass.evaluate(q, reference=tuned, data=[tokens()], layers=True)
    with pytest.raises(ValueError, match="reference="):
        qpass.evaluate(q, data=[tokens()], isolate=True)
