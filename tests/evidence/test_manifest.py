import copy
import io
import json
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import qpass
from qpass import ops
from tests.models import logits, mlp, text_batches, tiny, tokens
from tests.tokenizer import tiny_tokenizer

TEXTS = [f"Sample {number} tells of {number * 7} ships and {number * 3} harbours." for number in range(12)]


def test_it_says_how_the_model_was_made(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = type(tiny("llama")).from_pretrained(tmp_path)
    recipe = replace(qpass.PRESETS["w8a8-static"], observer="minmax", overrides={"down_proj": "w4a16"})
    q = qpass.quantize(
        model, recipe, calibration=qpass.Corpus({"sea": TEXTS}), tokenizer=tiny_tokenizer(), skip="o_proj"
    )
    manifest = qpass.manifest(q)
    assert manifest.source["name"] == str(tmp_path) and str(tmp_path) in manifest.baseline
    assert manifest.to_recipe() == recipe and manifest.skip == ["o_proj"]
    assert manifest.protected == {f"model.layers.{block}.self_attn.o_proj": "skipped" for block in (0, 1)}
    assert manifest.tensors["linear"] == {"w8a8-static": 10, "w4a16": 2}
    coarse, static = (manifest.layers[f"model.layers.0.mlp.{name}_proj"] for name in ("down", "up"))
    assert (coarse["weight_bits"], coarse["group_size"], coarse["activation_scale"]) == (4, 32, None)
    assert (static["activation_scale"], static["clip_rate"]) == ("minmax scale", 0)
    assert manifest.calibration["profile"]["slices"].keys() == {"sea"} and "ships" not in json.dumps(manifest.to_dict())
    assert torch.__version__.startswith(manifest.environment["versions"]["torch"])
    assert "no calibration sample is in it" in qpass.summary(q)


@pytest.mark.parametrize("request_", [{"recipe": "w4a8", "skip": ["layers.0"]}, {"target": "onnx"}, {"max_kl": 1e-6}])
def test_a_saved_manifest_makes_the_same_model_again(request_, tmp_path):
    q = qpass.quantize(tiny("llama"), calibration=text_batches(), **request_)
    qpass.manifest(q).save(tmp_path / "manifest.json")
    again = qpass.quantize(tiny("llama"), qpass.Manifest.load(tmp_path / "manifest.json"), calibration=text_batches())
    assert torch.equal(logits(again), logits(q)) and qpass.manifest(again) == qpass.manifest(q)


def test_it_refuses_other_weights_data_tokenizers_and_templates():
    model, tokenizer = tiny("llama"), tiny_tokenizer()
    manifest = qpass.manifest(qpass.quantize(model, calibration=TEXTS, tokenizer=tokenizer))
    retold, larger = tiny_tokenizer(), tiny_tokenizer()
    retold.chat_template += "!"
    larger.add_tokens(["zebra"])
    given = {"model": model, "calibration": TEXTS, "tokenizer": tokenizer}
    for change, cause in [
        ({"model": tiny("llama", initializer_range=0.03)}, "stale scales"),
        ({"calibration": TEXTS[1:]}, "calibration data"),
        ({"calibration": None}, "calibration data"),
        ({"tokenizer": retold}, "chat template"),
        ({"tokenizer": larger}, "not the tokenizer"),
        ({"skip": ["lm_head"]}, "its own skip"),
    ]:
        with pytest.raises(ValueError, match=cause):
            qpass.quantize(recipe=manifest, **given | change)


def test_a_wider_dtype_is_the_same_source():
    model = tiny("llama").bfloat16()
    manifest = qpass.manifest(qpass.quantize(model))
    manifest.check(model.float())
    with pytest.raises(ValueError, match="stale"):
        manifest.check(tiny("llama"))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"version": 2}', '{"version": 1}'])
def test_a_bad_file_is_named(text, tmp_path):
    (tmp_path / "odd.json").write_text(text)
    with pytest.raises(ValueError, match=r"odd\.json"):
        qpass.Manifest.load(tmp_path / "odd.json")


def test_it_follows_the_codes_through_copies_and_state_dicts():
    model, data = tiny("llama"), [tokens(4, 20)]
    q = qpass.quantize(model, calibration=text_batches())
    assert qpass.Gate().check(q, model, data=data)
    saved = io.BytesIO()
    torch.save(q.state_dict(), saved)
    restored, bare = (qpass.quantize(tiny("llama", initializer_range=0.03)) for _ in range(2))
    restored.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    for twin in (copy.deepcopy(q), pickle.loads(pickle.dumps(q)), restored):
        assert qpass.manifest(twin) == qpass.manifest(q) and qpass.manifest(twin).gate["status"] == "passed"
    assert qpass.sensitivity(restored, model, data=data) == qpass.sensitivity(q, model, data=data)

    with pytest.raises(ValueError, match="another model"):
        qpass.manifest(q).attach(bare)
    bare.load_state_dict(dict(q.state_dict()))  # As safetensors would give it.
    assert "attach" in str(qpass.Gate().check(bare, model, data=data))
    qpass.manifest(q).attach(bare)
    assert qpass.Gate().check(bare, model, data=data)


def test_a_gate_passed_on_other_kernels_is_marked(monkeypatch):
    model, data = mlp(32, 32, 4), [torch.randn(50, 32)]
    q = qpass.quantize(model)
    qpass.Gate().check(q, model, data=data)
    assert qpass.manifest(q).gate["is_current"]
    for changed in (copy.deepcopy(q).bfloat16(), torch.compile(q, backend="qpass")):
        assert qpass.manifest(changed).gate["status"].startswith("passed, on other kernels")
    tuned = copy.deepcopy(q)
    tuned[0].bias.data += 1
    assert qpass.manifest(tuned).gate["status"] == "passed, before the model changed"
    monkeypatch.setattr(ops, "kernel_for", lambda codes: ops.Kernel(ops.TWIN, None))
    assert not qpass.manifest(q).gate["is_current"] and "now torch twin" in str(qpass.manifest(q))


@pytest.mark.parametrize("recipe", ["w4a4", replace(qpass.PRESETS["w8a8-static"], observer="percentile")])
def test_its_clip_rates_are_those_of_the_calibration_data(recipe):
    cases = [(mlp(64, 8), torch.randn(2000, 64) ** 3, "torch")]
    if recipe != "w4a4":
        cases.append((torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3)), torch.randn(64, 4, 24, 24) ** 3, "onnx"))
    for model, x, target in cases:
        q = qpass.quantize(model, recipe, calibration=[x], target=target)
        seen = qpass.evaluate(q, model, data=[x], layers=True, allow_overlap=True).layers["0"].clip_rate
        assert 0 < seen == pytest.approx(qpass.manifest(q).layers["0"]["clip_rate"], rel=0.2)


def test_what_release_0_5_saved_still_opens():
    folder = Path(__file__).parent
    manifest, (model, q) = (
        qpass.Manifest.load(folder / "manifest_1.json"),
        pickle.loads((folder / "model_0_5.pickle").read_bytes()),
    )
    assert manifest.to_recipe() == qpass.Recipe(fold_scales=True) and manifest.gate["passed"]
    manifest.check(model)
    manifest.attach(q)
    q.load_state_dict(q.state_dict())
    assert qpass.evaluate(q, model, data=[torch.randn(20, 16)], layers=True).layers["1"].sqnr > 30
