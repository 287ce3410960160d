import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn

import qpass
from qpass.graph.grids import site_bytes
from qpass.recipe import settle
from tests.models import logits, mlp, text_batches, tiny, tokens

HELD_OUT = [tokens(16, 24, seed=7)]


def stored_bits(q, model):
    """Counted from the state dict."""
    state = q.state_dict()
    held = sum(v.nbytes for k, v in state.items() if "_store." in k and not k.endswith((".form", ".dtype_probe")))
    kept = [p for name, p in q.named_parameters() if p.ndim == 2]
    return 8 * (held + sum(p.nbytes for p in kept)) / sum(p.numel() for p in model.parameters() if p.ndim == 2)


class Uneven(nn.Module):
    """Three like branches, of which the output feels the first most, and the last hardly."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(256, 64) for _ in range(3))

    def forward(self, x):
        return sum(f(part) * gain for f, part, gain in zip(self.branches, x.chunk(3, -1), (2, 0.3, 0.05), strict=True))


@pytest.mark.parametrize("name", qpass.PRESETS)
@pytest.mark.parametrize("shape", [(100, 24), (64, 64)])
def test_a_sites_bytes_are_known_beforehand(name, shape):
    model = mlp(*shape)
    q = qpass.quantize(model, name, calibration=[torch.randn(80, shape[0])])
    expected = 8 * site_bytes(settle(replace(qpass.PRESETS[name], rotation="online"), True, False), *shape[::-1])
    assert stored_bits(q, model) == pytest.approx(expected / (shape[0] * shape[1])) == qpass.summary(q).bits


def test_bits_are_spent_as_well_as_a_search_of_every_mix_would():
    model, data = Uneven(), [torch.randn(400, 768)]
    recipe = qpass.Recipe(activations="float", rounding="nearest", smoothing=None)
    q = qpass.quantize(model, recipe, bits=6.7, weight_bits=(3, 5, 8), example_inputs=torch.randn(200, 768))
    grids = [
        {"weight_bits": 3, "group_size": 64, "symmetric": False},
        {"weight_bits": 5, "group_size": 64, "symmetric": False},
        {},
    ]
    mixes = [{f"branches.{i}": grid for i, grid in enumerate(mix)} for mix in itertools.product(grids, repeat=3)]
    others = [qpass.quantize(model, replace(recipe, overrides=mix)) for mix in mixes]
    best = min(qpass.evaluate(other, model, data=data).kl for other in others if stored_bits(other, model) <= 6.7)
    assert stored_bits(q, model) <= 6.7 and qpass.evaluate(q, model, data=data).kl <= 1.05 * best
    assert [layer.format for layer in qpass.summary(q).layers.values()] == ["w8a16", "w5a16", "w3a16"]


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("calibration", [None, text_batches()])
def test_more_bits_lose_less_and_each_budget_is_filled(family, calibration):
    model, losses = tiny(family), []
    for bits in (4.5, 7):
        q = qpass.quantize(model, bits=bits, calibration=calibration)
        assert bits - 0.3 < qpass.summary(q).bits <= bits
        losses.append(qpass.evaluate(q, model, data=HELD_OUT).kl)
    assert losses[1] < losses[0] / 3


def test_max_kl_is_met_on_unseen_data_and_no_more_than_that():
    model, sizes = tiny("llama"), []
    for max_kl in (1e-4, 1e-5, 5e-7):
        q = qpass.quantize(model, max_kl=max_kl, calibration=text_batches(8))
        assert max_kl / 3 < qpass.evaluate(q, model, data=HELD_OUT).kl <= max_kl
        assert qpass.manifest(q).calibration["profile"]["samples"] == 24
        assert qpass.summary(q).bits == pytest.approx(stored_bits(q, model))
        sizes.append(qpass.summary(q).bits)
    assert sizes == sorted(sizes) and "left in float to meet the budget" in qpass.manifest(q).protected.values()


def test_skips_overrides_and_the_target_are_kept():
    model = tiny("llama")
    recipe = qpass.Recipe(overrides={"layers.0.mlp": {"weight_bits": 8}})
    q = qpass.quantize(model, recipe, bits=7, skip=["lm_head"], target="onnx", calibration=text_batches())
    formats = {name: layer.format for name, layer in qpass.summary(q).layers.items()}
    assert formats["lm_head"] == "float" and formats["model.layers.0.mlp.up_proj"] == "w8a8"
    assert "w4a8" in formats.values() and not {"w5a8", "w6a8"} & {*formats.values()} and qpass.summary(q).bits <= 7


def test_a_head_and_eight_bit_weights_get_an_eight_bit_input():
    formats = {
        name: layer.format
        for name, layer in qpass.summary(qpass.quantize(tiny("qwen2"), "w4a4", bits=6.5)).layers.items()
    }
    assert formats.pop("lm_head").endswith("a8") and "w8a8" in formats.values()
    assert (
        all(form in ("w8a8", "float") or form.endswith("a4") for form in formats.values())
        and "w8a4" not in formats.values()
    )


def test_a_model_made_in_inference_mode_has_a_budget_too():
    with torch.inference_mode():
        model = tiny("qwen2", num_hidden_layers=1)
    assert qpass.summary(qpass.quantize(model, bits=6)).bits <= 6


def test_in_place_gives_the_same_model():
    model = tiny("llama")
    expected = qpass.quantize(model, max_kl=1e-4, held_out=HELD_OUT)
    assert qpass.quantize(model, max_kl=1e-4, held_out=HELD_OUT, inplace=True) is model
    assert torch.equal(logits(model), logits(expected)) and qpass.manifest(model).budget["kl"] <= 1e-4


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"bits": 5, "max_kl": 0.1}, "not both"),
        ({"bits": -1}, "above 0"),
        ({"max_kl": float("nan")}, "above 0"),
        ({"bits": 2}, "at least"),
        ({"bits": 40}, "every weight in float"),
        ({"bits": 5, "weight_bits": [1]}, "weight_bits="),
        ({"bits": 7, "weight_bits": [5], "target": "onnx"}, "no ONNX form"),
        ({"max_kl": 0.1}, "measured on data"),
        ({"max_kl": 1e-12, "held_out": HELD_OUT}, "No quantized model"),
        ({"max_kl": 0.1, "calibration": HELD_OUT, "held_out": HELD_OUT}, "overlap"),
        ({"held_out": HELD_OUT}, "serves max_kl"),
    ],
)
def test_an_impossible_budget_leaves_the_model_as_it_was(arguments, cause):
    model = tiny("llama")
    with pytest.raises(ValueError, match=cause):
        qpass.quantize(model, inplace=True, **arguments)
    assert torch.equal(logits(model), logits(tiny("llama")))
