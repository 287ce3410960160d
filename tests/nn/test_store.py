"""Copies, casts, moves and state dicts keep codes and scales intact."""

import copy
import dataclasses
import io
import pickle
from pathlib import Path

import pytest
import torch

import qpass
from qpass.nn import PackedStore
from tests.models import logits, mlp, relative_error, text_batches, tiny, tokens


def stored(model):
    return {name: tensor for name, tensor in model.state_dict().items() if "_store." in name and "probe" not in name}


def assert_same(left, right):
    torch.testing.assert_close(stored(left), stored(right), rtol=0, atol=0)


@pytest.fixture(scope="module", params=["llama", "mixtral", "gpt2"])
def family(request):
    return request.param


@pytest.fixture(scope="module")
def q(family):
    return qpass.quantize(tiny(family), "w8a8-static", calibration=text_batches(2), target="onnx")


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_equal_and_independent(q, duplicate):
    expected, twin = logits(q), duplicate(q)
    assert torch.equal(logits(twin), expected)
    assert qpass.summary(twin) == qpass.summary(q)
    for module in twin.modules():
        if isinstance(module, PackedStore):
            module.codes.zero_()
    assert torch.equal(logits(q), expected)
    assert not torch.equal(logits(twin), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_cast_changes_the_dtype_and_not_the_store(q, family, dtype):
    if (family, dtype) == ("mixtral", torch.float64):
        dtype = torch.float32
    cast = copy.deepcopy(q).to(dtype)
    assert_same(cast, q)
    assert cast.dtype == cast.lm_head.weight.dtype == logits(cast).dtype == dtype
    assert relative_error(logits(cast), logits(q)) < 0.06


def test_type_and_memory_format_leave_the_store_alone():
    q = qpass.quantize(mlp(32, 32))
    assert_same(copy.deepcopy(q).type(torch.float16).to(memory_format=torch.channels_last), q)


def test_a_move_lays_the_codes_out_for_the_new_device(q):
    moved = copy.deepcopy(q).to("meta")
    assert moved.lm_head.weight.device.type == "meta"
    assert moved.lm_head.weight.store.codes.ndim == 2
    assert qpass.summary(moved).layers["lm_head"].kernel == "torch twin"
    assert_same(copy.deepcopy(q).to("cpu"), q)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_round_trip_through_the_gpu(q):
    assert_same(copy.deepcopy(q).cuda().cpu(), q)


@pytest.mark.parametrize("assign", [False, True])
def test_state_dict_round_trip(q, family, assign):
    file = io.BytesIO()
    torch.save(q.state_dict(), file)
    file.seek(0)
    other = qpass.quantize(tiny(family), "w8a8-static", calibration=text_batches(1, 1, 30), target="onnx")
    assert not torch.equal(logits(other), logits(q))
    other.load_state_dict(torch.load(file, weights_only=True), assign=assign)
    assert torch.equal(logits(other), logits(q))


def test_state_dict_has_plain_codes_once():
    model = mlp(32, 20)
    state = qpass.quantize(model, qpass.Recipe(rotation=None)).state_dict()
    weight = model[0].weight.detach()
    expected = torch.round(weight / (weight.abs().amax(1, keepdim=True) / 127)).to(torch.int8)
    assert torch.equal(state["0.weight_store.codes"], expected)
    assert [name for name, tensor in state.items() if tensor.ndim > 1] == ["0.weight_store.codes"]


def test_a_state_dict_that_does_not_fit_is_refused():
    model, x = mlp(32, 32), torch.randn(2, 32)
    q = qpass.quantize(model)
    expected = q(x)
    with pytest.raises(TypeError, match="int8"):
        q.load_state_dict({**q.state_dict(), "0.weight_store.codes": torch.zeros(32, 32)})
    with pytest.raises(RuntimeError, match="size mismatch"):
        q.load_state_dict({**q.state_dict(), "0.weight_store.codes": torch.zeros(8, 32, dtype=torch.int8)})
    with pytest.raises(ValueError, match="another recipe"):
        q.load_state_dict(qpass.quantize(model, qpass.Recipe(rotation=None)).state_dict())
    assert torch.equal(q(x), expected)


@pytest.mark.parametrize("preset", ["w8a8", "w8a8-static", "w8a16"])
def test_a_state_dict_of_the_first_release_gives_its_outputs(preset):
    saved = torch.load(Path(__file__).with_name("state_dicts_0_1.pt"), weights_only=True)[preset]
    q = qpass.quantize(tiny("llama", **saved["sizes"]), preset, calibration=[tokens()], target=saved["target"])
    q.load_state_dict(saved["state"])
    torch.testing.assert_close(logits(q, saved["ids"]), saved["logits"], rtol=0, atol=0.01 * saved["logits"].std())


@pytest.mark.parametrize(("preset", "changes"), [("w8a8", {}), ("w4a8", {"rotation": "folded", "step_bits": 4})])
def test_a_state_dict_for_onnx_of_the_third_release_gives_its_outputs(preset, changes):
    saved = torch.load(Path(__file__).with_name("state_dicts_onnx_0_3.pt"), weights_only=True)[preset]
    recipe = dataclasses.replace(qpass.PRESETS[preset], **changes)
    q = qpass.quantize(tiny("llama", **saved["sizes"]), recipe, target="onnx")
    q.load_state_dict(saved["state"])
    torch.testing.assert_close(logits(q), saved["logits"], rtol=0, atol=0.01 * saved["logits"].std())


def test_a_model_pickled_by_the_first_release_gives_its_outputs():
    q, ids, expected = torch.load(Path(__file__).with_name("model_0_1.pickle"), weights_only=False)
    torch.testing.assert_close(logits(q, ids), expected, rtol=0, atol=0.01 * expected.std())
    assert qpass.summary(q).layers["guess"].format == "w8a8" and "residual stream" in qpass.summary(q)
    assert q.state_dict()["guess.weight_store.form"].tolist() == [16, 1]
