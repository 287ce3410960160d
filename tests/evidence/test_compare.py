import itertools
import json
import math
import weakref

import pytest
import torch
import torch.nn.functional as F

import qpass
from qpass.api import comparing
from qpass.evidence import compare
from qpass.evidence.compare import Comparison, Row, ranked
from qpass.evidence.scores import Interval
from tests.models import logits, mlp, tiny, tokens, uneven_rows


def row(title, kl, margin, speedup):
    return Row(title, kl, Interval(kl - margin, kl + margin), 1000, 8, {"samples": speedup}, speedup)


def order(rows):
    return [(each.title, each.tier) for each in rows]


def batches(first, count=8):
    return [uneven_rows(16, 64, seed) for seed in range(first, first + count)]


@pytest.fixture
def network():
    return mlp(64, 64, 8)


def test_overlapping_intervals_share_a_tier_which_speed_orders():
    rows = [row("rough", 0.5, 0.1, 9), row("fine", 0.010, 0.002, 1), row("quick", 0.013, 0.002, 2)]
    assert order(ranked(rows, None)) == [("quick", 1), ("fine", 1), ("rough", 2)]


def test_a_chain_of_overlaps_does_not_join_its_ends():
    rows = [row("a", 1, 0.6, 1), row("b", 2, 0.6, 2), row("c", 3, 0.6, 3)]
    assert order(ranked(rows, None)) == [("b", 1), ("a", 1), ("c", 2)]


def test_unknown_noise_and_a_broken_model_win_nothing():
    rows = [row("broken", math.nan, 0, 9), row("rough", 0.5, math.inf, 3), row("fine", 0.01, math.inf, 1)]
    assert order(ranked(rows, None)) == [("fine", 1), ("rough", 2), ("broken", 3)]
    assert order(ranked(rows, 0.1)) == [("fine", 1), ("rough", 2), ("broken", 2)]


def test_under_a_limit_speed_decides_and_misses_come_last():
    rows = [row("far", 0.9, 0, 9), row("near", 0.2, 0, 5), row("fine", 0.001, 0, 1), row("enough", 0.09, 0, 2)]
    assert order(ranked(rows, 0.1)) == [("enough", 1), ("fine", 1), ("near", 2), ("far", 2)]
    assert Comparison(ranked(rows, 1e-4), row("float", 0, 0, 1), 1e-4).best is None


def test_rows_hold_each_models_own_figures(network):
    ready, data = qpass.quantize(network, "w4a4"), batches(20)
    recipes = {"eight": "w8a8-static", "ready": ready, "mixed": {"bits": 7, "weight_bits": iter([4, 8])}}
    result = qpass.compare(network, recipes, data=iter(data), calibration={"all": iter(batches(0))}, repeats=1)
    rows = {each.title: each for each in result.rows}
    with torch.no_grad():
        ours, theirs = (model(torch.cat(data)).log_softmax(-1) for model in (ready, network))
    assert rows["ready"].kl == pytest.approx(
        F.kl_div(ours, theirs, log_target=True, reduction="batchmean").item(), rel=1e-3
    )
    assert rows["ready"].bytes == sum(tensor.nbytes for tensor in (*ready.parameters(), *ready.buffers()))
    assert rows["mixed"].bits <= 7 and result.best is result.rows[0] and result.rows[-1].title == "ready"
    assert (result.reference.bits, result.reference.bytes) == (32, 4 * (65 * 64 + 65 * 8))
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["best"] == result.best.title
    assert "samples/s" in str(result) and str(result).splitlines()[-1].startswith("float")


def test_speeds_follow_from_the_clock(network, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr(compare, "_clock", lambda _: next(ticks) / 4)
    model = tiny("llama", num_hidden_layers=1).train()
    before = logits(model)
    result = qpass.compare(model, iter([qpass.Recipe(), "w8a8"]), data=[tokens(2, 10), tokens(2, 60)], repeats=1)
    assert {each.title for each in result.rows} == {"w8a8", "w8a8 (2)"}
    # The prompt leaves room for 16 more tokens in a context of 62.
    assert result.best.speed == result.reference.speed == {"prefill": 46 * 4, "decode": 4} and result.best.speedup == 1
    assert model.training and torch.equal(logits(model), before)
    assert qpass.compare(network, "w8a8", data=batches(0), repeats=1).best.speed == {"samples": 16 * 4}


def test_a_recipe_that_misses_is_raised_without_seeing_the_data(network, monkeypatch):
    calibration, data, built = batches(0, 16), batches(20), []
    limit = qpass.evaluate(qpass.quantize(network, "w4a16", calibration=calibration), network, data=data).kl / 4

    def quantize(model, **arguments):
        assert all(earlier() is None for earlier in built) and "held_out" not in arguments
        built.append(weakref.ref(result := qpass.quantize(model, **arguments)))
        return result

    monkeypatch.setattr(comparing, "quantize", quantize)
    recipes = {"four": "w4a16", "eight": "w8a16", "fixed": qpass.quantize(network, "w4a4")}
    result = qpass.compare(network, recipes, data=data, calibration=iter(calibration), max_kl=limit, repeats=1)
    rows = {each.title: each for each in result.rows}
    assert len(built) == 3 and rows["four"].is_raised and not rows["eight"].is_raised
    assert rows["four"].kl <= limit and result.rows[-1] is rows["fixed"] and "not raised" in rows["fixed"].remarks[0]
    again = qpass.quantize(network, rows["four"].manifest, calibration=calibration)
    assert qpass.evaluate(again, network, data=data).kl == rows["four"].kl


def test_without_calibration_a_miss_says_why_it_stays(network):
    result = qpass.compare(network, ["w4a16"], data=batches(20), max_kl=1e-9, repeats=1)
    assert result.best is None and "pass calibration=" in str(result)


@pytest.mark.parametrize(
    ("recipes", "options", "message"),
    [
        (["w8a8", "w8a8-static"], {}, "'w8a8-static' cannot be compared.*needs data"),
        (["w8a8", "w9"], {}, "Unknown recipe"),
        (["w8a8", "w4a4"], {"target": "onnx"}, "no ONNX form"),
        ([], {}, "no recipes"),
        ([{"bits": 5}], {}, "needs a title"),
        ({"a": "w8a8", "b": {"inplace": True}}, {}, "cannot have"),
        ({"a": "w8a8", "b": {"bits": -1}}, {}, "bits= must be"),
        ({"a": "w8a8", "b": {"max_kl": 0.1}}, {}, "pass calibration="),
        ({"a": "w8a8", "b": {"skip": ["nothing"]}}, {}, "matches no module"),
        ({"a": "w8a8", "b": torch.nn.Linear(64, 8)}, {}, "not a result"),
        (["w8a8"], {"calibration": batches(20)}, "overlaps"),
        (["w8a8"], {"max_kl": 0}, "max_kl= must be"),
        (["w8a8"], {"repeats": 0}, "repeats="),
    ],
)
def test_the_impossible_is_refused_before_anything_is_built(network, monkeypatch, recipes, options, message):
    monkeypatch.setattr(comparing, "quantize", lambda *_, **__: pytest.fail("It began"))
    with pytest.raises((TypeError, ValueError), match=message):
        qpass.compare(network, recipes, data=batches(20), **options)
