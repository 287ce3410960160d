import dataclasses
import io

import pytest
import torch
import transformers as hf
from rich.console import Console
from torch import nn
from torch.utils.data import DataLoader

import qpass
from qpass import progress
from tests.models import (
    FAMILIES,
    OwnTransformer,
    coarseness,
    logits,
    mlp,
    randomized,
    relative_error,
    text_batches,
    tiny,
    tokens,
)


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def quantized_layers(q):
    return {name for name, layer in qpass.summary(q).layers.items() if layer.format != "float"}


@pytest.mark.parametrize("preset", qpass.PRESETS)
@pytest.mark.parametrize("family", [*FAMILIES, "own"])
def test_every_family_with_every_preset(family, preset):
    model = randomized(OwnTransformer()) if family == "own" else tiny(family)
    before = snapshot(model)
    data = text_batches() if preset in ("w8a8-static", "w4a8", "w4a4") else None
    q = qpass.quantize(model, preset, calibration=data, example_inputs=tokens() if family == "own" else None)
    assert type(q) is type(model)
    tolerance = coarseness(preset) * (0.08 if family in ("gemma3", "olmo2") else 0.03)
    assert 0 < relative_error(logits(q), logits(model)) < tolerance
    for layer in qpass.summary(q).layers.values():
        if layer.format == "float":
            assert "embedding table" in layer.remarks[0] or "router" in layer.remarks[0]
        else:
            is_head = any(word in layer.name for word in ("lm_head", "embed", "shared", "wte", "decoder", "guess"))
            assert layer.format == preset or (is_head and layer.format.startswith("w8"))
            assert layer.kernel.startswith("cpu") and "rotated" in layer.rewrites[0]
    assert not any("curvature" in note for note in qpass.summary(q).notes)
    assert_unchanged(model, before)


def test_the_copy_shares_no_memory_with_the_original():
    model = tiny("qwen2")
    before, q = snapshot(model), qpass.quantize(model)
    for parameter in q.parameters():
        parameter.data.zero_()
    assert_unchanged(model, before)


@pytest.mark.parametrize("target", ["torch", "onnx"])
def test_inplace_gives_the_same_model(target):
    model = tiny("llama")
    expected = logits(qpass.quantize(model, target=target))
    assert qpass.quantize(model, target=target, inplace=True) is model
    assert torch.equal(logits(model), expected)


def test_quantizing_is_repeatable_and_leaves_the_random_state_alone():
    model = tiny("llama")
    state = torch.get_rng_state()
    first = qpass.quantize(model)
    assert torch.equal(torch.get_rng_state(), state)
    with torch.inference_mode():
        second = qpass.quantize(model)
    assert torch.equal(logits(first), second(tokens()).logits)


def test_with_nothing_to_go_on_the_summary_says_what_was_left_out():
    model, x = mlp(64, 100, 10), torch.randn(5, 64)
    q = qpass.quantize(model)
    assert relative_error(q(x), model(x)) < 0.02
    assert "No example input" in qpass.summary(q)
    own = randomized(OwnTransformer())
    assert "stack.0.widen" in set(qpass.summary(qpass.quantize(own)).layers) - quantized_layers(qpass.quantize(own))


def test_a_model_with_no_float_parameter_left_still_has_a_device_and_dtype():
    q = qpass.quantize(nn.Linear(16, 16, bias=False).bfloat16())
    assert next(q.parameters()).dtype == torch.bfloat16


def test_a_vision_model_needs_no_example():
    config = hf.ViTConfig(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=4, intermediate_size=96, image_size=32
    )
    model, images = randomized(hf.ViTForImageClassification(config)), torch.randn(3, 3, 32, 32)
    q = qpass.quantize(model)
    assert "No example input" not in qpass.summary(q)
    assert relative_error(logits(q, images), logits(model, images)) < 0.02


@pytest.mark.parametrize(
    "form",
    [
        lambda ids: DataLoader(ids, batch_size=4),
        lambda ids: (batch for batch in ids.split(4)),
        lambda ids: [(batch, torch.ones_like(batch)) for batch in ids.split(4)],
        lambda ids: [hf.BatchEncoding({"input_ids": batch, "labels": batch}) for batch in ids.split(4)],
        lambda ids: [{"input_ids": row} for row in ids.tolist()],
        lambda ids: ids,
    ],
)
def test_forms_of_calibration_data(form):
    model, ids, recipe = tiny("llama"), tokens(8, 16), qpass.Recipe(smoothing=0.5, rounding="nearest")
    results = [qpass.quantize(model, recipe, calibration=data).lm_head.weight.store for data in (form(ids), [ids])]
    torch.testing.assert_close(*(store.multiplier for store in results))


@pytest.mark.parametrize(
    ("skip", "expected"),
    [
        (["layers.1"], {"model.layers.1.mlp.up_proj"}),
        ("model.layers.1.mlp", {"model.layers.1.mlp.up_proj"}),
        (["*.1?.*"], {"model.layers.10.mlp.up_proj"}),
        (["up_proj"], {f"model.layers.{index}.mlp.up_proj" for index in range(11)}),
    ],
)
def test_skip_matches_whole_names(skip, expected):
    q = qpass.quantize(tiny("llama", num_hidden_layers=11), qpass.Recipe(smoothing=None), skip=skip)
    assert {name for name in set(qpass.summary(q).layers) - quantized_layers(q) if "up_proj" in name} == expected


@pytest.mark.parametrize("name", ["lm_head", "embed_tokens"])
def test_skipping_either_tied_name_leaves_both_float(name):
    model = tiny("llama")
    q = qpass.quantize(model, skip=[name], target="onnx")
    assert q.lm_head.weight is q.model.embed_tokens.weight
    assert torch.equal(q.lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"recipe": "w3a3"}, ValueError, "Unknown recipe 'w3a3'.*w8a8-static"),
        ({"recipe": "w8a8-static"}, ValueError, "calibration="),
        ({"recipe": qpass.Recipe(rounding="gptq")}, ValueError, "calibration="),
        ({"target": "tpu"}, ValueError, "Unknown target"),
        ({"skip": ["layers.7"]}, ValueError, "'layers.7', which matches no module"),
        ({"skip": ["*"]}, ValueError, "nothing to quantize"),
        ({"calibration": ["some text"]}, ValueError, "tokenizer="),
        ({"calibration": "some text"}, TypeError, "not one string"),
        ({"calibration": [3.5]}, TypeError, "calibration= has a float"),
    ],
)
def test_a_bad_request_is_named_and_changes_nothing(options, error, message, inplace):
    model = tiny("llama")
    before = snapshot(model)
    with pytest.raises(error, match=message):
        qpass.quantize(model, inplace=inplace, **options)
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.ReLU(), "nothing to quantize"),
        (nn.Conv2d(3, 3, 3), "nothing to quantize"),
        (nn.Linear(4, 4, device="meta"), "meta device"),
        (qpass.quantize(nn.Linear(4, 4)), "quantized already"),
    ],
)
def test_a_model_that_cannot_be_quantized(model, message):
    with pytest.raises(ValueError, match=message):
        qpass.quantize(model)


def test_a_batch_with_its_labels_is_named():
    with pytest.raises(TypeError, match=r"does not fit Sequential\.forward"):
        qpass.quantize(mlp(4, 4), calibration=[(torch.randn(2, 4), torch.randn(2))])


@pytest.mark.parametrize("field", [{"weight_bits": 9}, {"smoothing": 2}, {"rotation": "yes"}, {"observer": "mse"}])
def test_a_recipe_checks_its_fields(field):
    with pytest.raises(ValueError, match=f"Recipe.{next(iter(field))}"):
        qpass.Recipe(**field)


def test_a_recipe_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        qpass.PRESETS["w8a8"].smoothing = None


def test_save_pretrained_refuses_to_write_what_would_load_as_noise(tmp_path):
    with pytest.raises(NotImplementedError, match="state_dict"):
        qpass.quantize(tiny("llama")).save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_terminal_gets_progress_bars_with_the_time_left(monkeypatch):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "Console", lambda stderr: Console(file=screen, force_terminal=True, _environ={}))
    qpass.quantize(tiny("llama"), calibration=text_batches(1))
    assert all(text in screen.getvalue() for text in ("Smoothing", "Rounding", "0:00:00"))
