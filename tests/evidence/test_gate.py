"""Six staged failures before one gate, which a sound model passes; then the gate's own rules."""

import copy
import random
import string
from dataclasses import replace

import pytest
import torch

import qpass
from qpass.evidence.scores import Interval, Score, Scores
from tests.models import logits, mlp, relative_error, text_batches, tiny, tokens
from tests.tokenizer import tiny_tokenizer

GATE = qpass.Gate(kl=0.00025)
TOKENIZER = tiny_tokenizer()
STATIC = replace(qpass.PRESETS["w8a8-static"], rounding="nearest")


def texts(alphabet, count, seed, length=120):
    draw = random.Random(seed)
    return ["".join(draw.choices(alphabet + " ", k=length)) for _ in range(count)]


def kinds(seed, length=120, count=8):
    turns = zip(*(texts(string.ascii_lowercase, count, seed + side, length // 4) for side in (1, 2)), strict=True)
    return {
        "prose": texts(string.ascii_lowercase, count, seed, length),
        "sums": texts(string.digits, count, seed, length),
        "chat": [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in turns],
    }


@pytest.fixture(scope="module")
def model():
    """As in a trained model, some channels wake only for digits, for the template's tokens, or late in a text."""
    model = tiny("gpt2", n_positions=128, initializer_range=0.05, tie_word_embeddings=False)
    words, places = model.transformer.wte.weight.data, model.transformer.wpe.weight.data
    model.lm_head.weight.data *= 5
    words[:, :3], places[:, :3] = 0.01 * words[:, :3], 0.01 * places[:, :3]
    words[TOKENIZER.convert_tokens_to_ids(list(string.digits)), 0] = words[:3, 1] = 10
    places[64:, 2] = 2.5
    return model


def verdict_after(model, calibration, data=None):
    q = qpass.quantize(model, STATIC, calibration=calibration, tokenizer=TOKENIZER)
    return GATE.check(q, model, data=data or kinds(100), tokenizer=TOKENIZER)


def without(name, data):
    return {key: value for key, value in data.items() if key != name}


def failed(verdict):
    return {check.name for check in verdict.checks if not check.passed}


def test_a_sound_model_passes(model):
    verdict = verdict_after(model, kinds(0))
    assert verdict and not verdict.reasons and not verdict.warnings and str(verdict).startswith("Passed")


def test_calibration_on_the_wrong_kind_of_text(model):
    verdict = verdict_after(model, without("sums", kinds(0)))
    assert not verdict and verdict.causes[0] == "calibration text" and failed(verdict) & kinds(0).keys() == {"sums"}


def test_a_missing_chat_template(model):
    verdict = verdict_after(model, without("chat", kinds(0)))
    assert not verdict and verdict.causes[0] == "chat template" and failed(verdict) & kinds(0).keys() == {"chat"}


def test_short_calibration_for_long_prompts(model):
    verdict = verdict_after(model, kinds(0, length=32, count=32))
    assert not verdict and verdict.causes[0] == "calibration length"
    assert "64-127" in failed(verdict) and "0-31" not in failed(verdict)


def test_a_broken_task_under_an_unchanged_average(model):
    data = {"prose": [TOKENIZER(kinds(100, count=300)["prose"], return_tensors="pt")], "sums": kinds(100)["sums"][:2]}
    verdict = verdict_after(model, without("sums", kinds(0)), data)
    assert not verdict and failed(verdict) == {"sums"} and "broken task" in verdict.causes


def test_stale_scales_after_a_fine_tune(model):
    q, tuned = qpass.quantize(model, STATIC, calibration=kinds(0), tokenizer=TOKENIZER), copy.deepcopy(model)
    tuned(tokens(), labels=tokens()).loss.backward()
    torch.optim.SGD(tuned.parameters(), lr=1e-6).step()
    verdict = GATE.check(q, tuned, data=kinds(100), tokenizer=TOKENIZER)
    assert not verdict and not failed(verdict) and verdict.causes == ("stale scales",)
    with pytest.warns(UserWarning, match="stale scales"):
        qpass.evaluate(q, tuned, data=[tokens()])

    before, scales = logits(q), {name: value for name, value in q.state_dict().items() if name.endswith("scale")}
    for state in (tuned.state_dict(), scales):
        with pytest.raises(ValueError, match="stale"):
            q.load_state_dict(state, strict=False)
    assert torch.equal(logits(q), before)
    q.transformer.ln_f.weight.data += 1e-4  # Training what is left in float.
    assert GATE.check(q, model, data=kinds(100), tokenizer=TOKENIZER).causes == ("stale scales",)


@pytest.mark.parametrize("overrides", [{}, {"k_proj": {"observer": "entropy"}}])
def test_a_fused_projection_cannot_have_unequal_scales(overrides):
    model = tiny("llama")
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.data *= 30
    recipe = replace(STATIC, observer="minmax", overrides=overrides)
    q = qpass.quantize(model, recipe, calibration=text_batches())
    query, key, value = (getattr(q.model.layers[0].self_attn, f"{name}_proj").weight.store for name in "qkv")
    # The scale is the store's, and only the views of one store are fused.
    assert query is value and (key is query) == (not overrides) and query.input_scale.shape == (1,)
    eager = logits(q)
    q.forward = torch.compile(q.forward, backend="qpass")
    assert (logits(q) - eager).norm() < 0.02 * eager.norm() and GATE.check(q, model, data=[tokens(8, 24)])


def test_another_template_fails_whatever_the_figures(model):
    q, other = qpass.quantize(model, tokenizer=TOKENIZER), tiny_tokenizer()
    other.chat_template = other.chat_template.replace("\n", ": ")
    verdict = GATE.check(q, model, data=kinds(100), tokenizer=other)
    assert not verdict and verdict.causes == ("chat template",) and not qpass.manifest(q).gate["passed"]


def test_a_gap_that_does_no_harm_is_a_warning(model):
    q = qpass.quantize(model, calibration=kinds(0)["prose"], tokenizer=TOKENIZER)
    verdict = qpass.Gate().check(q, model, data=kinds(100), tokenizer=TOKENIZER)
    assert verdict and {warning.partition(":")[0] for warning in verdict.warnings} == {
        "calibration text",
        "chat template",
    }
    strict = qpass.Gate(strict=True).judge(verdict.evaluation)
    assert not strict and set(strict.causes) == {"calibration text", "chat template"}


def test_but_with_static_scales_it_fails(model):
    evaluation = verdict_after(model, without("chat", kinds(0))).evaluation
    assert qpass.Gate(strict=False).judge(evaluation) and qpass.Gate().judge(evaluation).causes == ("chat template",)


def test_a_gate_runs_its_probes_and_the_users_metrics():
    model = tiny("llama", max_position_embeddings=512)
    q, probe = qpass.quantize(model), qpass.Probe("arithmetic", trials=2)
    gate = qpass.Gate(kl=None, probes={probe: 0.1}, metrics={"is float": 0.5})
    verdict = gate.check(q, model, tokenizer=TOKENIZER, metrics={"is float": lambda each: each is not q})
    assert [(check.name, check.passed) for check in verdict.checks] == [("is float", False)]
    assert verdict.evaluation.probes[probe.name].trials == 2 and "checks nothing" in verdict.warnings[0]
    assert qpass.Gate(**qpass.manifest(q).gate["thresholds"]) == gate


def test_a_gate_never_passes_what_it_did_not_measure():
    model, data, metrics = mlp(16, 4), [torch.randn(20, 16)], {"one": lambda each: 1}
    q = qpass.quantize(model)
    for gate, reference, given, cause in [
        (qpass.Gate(), model, {"metrics": metrics}, "pass data="),
        (qpass.Gate(accuracy=0), model, {"data": data}, "no such figure"),
        (qpass.Gate(), copy.deepcopy(q), {"data": data}, "float model"),
    ]:
        with pytest.raises(ValueError, match=cause):
            gate.check(q, reference, **given)
    assert qpass.manifest(q).gate is None


@pytest.mark.parametrize(
    ("ours", "passes"), [([0] * 3 + [1] * 5, False), ([-1000] + [1] * 99, False), ([0] + [1] * 7, True)]
)
def test_a_wide_interval_excuses_one_case_at_most(ours, passes):
    metrics = {"task": Score.of(torch.tensor(ours).double(), torch.ones(len(ours)).double())}
    assert qpass.Gate(metrics={"task": 0}).judge(qpass.Evaluation(metrics=metrics)).passed == passes


@pytest.mark.parametrize("outputs", [1, 64])
def test_small_outputs_that_are_far_off_fail(outputs):
    model, data = mlp(64, 64, outputs), [torch.randn(200, 64)]
    model[-1].bias.data *= 0
    for recipe, passes in (("w8a8", True), (qpass.Recipe(2, group_size=64), False)):
        q = qpass.quantize(model, recipe)
        verdict = qpass.Gate().check(q, model, data=data)
        assert verdict.passed == passes and verdict.evaluation.kl < 0.05
        assert verdict.evaluation.nrmse == pytest.approx(
            relative_error(logits(q, *data), logits(model, *data)), rel=1e-4
        )


def test_running_statistics_count_as_weights():
    model, x = torch.nn.Sequential(torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 4)).eval(), torch.randn(20, 16)
    q = qpass.quantize(model)
    assert qpass.Gate().check(q, model, data=[x])
    for each in (q, model):
        each.train()(x + 30)
    assert not qpass.manifest(q).gate["is_current"]
    with pytest.raises(ValueError, match="stale"):
        qpass.manifest(q).check(model)


def scores(kl, margin=0.0):
    return {"kl": kl, "positions": 100, "intervals": {"kl": Interval(kl - margin, kl + margin)}}


@pytest.mark.parametrize(
    ("kl", "margin", "own", "noise", "passes"),
    [
        (0.010, 0, 0, 1, True),
        (0.012, 0, 0, 1, False),
        (0.012, 0.003, 0, 1, True),
        (0.012, 0, 0.003, 1, True),
        (0.012, 0.003, 0.003, 0, False),
        (0.018, 0, 0.003, 3, True),
        (5.0, 6.0, 0, 1, False),
        (float("nan"), 0, 0, 1, False),
    ],
)
def test_a_limit_allows_for_noise(kl, margin, own, noise, passes):
    evaluation = qpass.Evaluation(**scores(kl, margin), noise=qpass.Evaluation(**scores(own)))
    assert qpass.Gate(kl=0.01, noise=noise).judge(evaluation).passed == passes


def test_slices_and_probes_have_limits_of_their_own():
    slices = {"code": Scores(**scores(0.03)), "safety": Scores(**scores(0.003))}
    probes = {"json": Score(0.7, 0.9, -0.2, Interval(-0.25, -0.15), 100)}
    evaluation = qpass.Evaluation(**scores(0.005), slices=slices, probes=probes)
    assert failed(qpass.Gate(kl=0.01).judge(evaluation)) == {"code", "json"}
    own = qpass.Gate(kl=0.01, slices={"code": 0.05, "safety": {"kl": 0.001}}, probes={"json": 0.2})
    assert failed(own.judge(evaluation)) == {"safety"}
    for gate in (qpass.Gate(slices={"cod": 0.1}), qpass.Gate(slices={"code": {"accuracy": 0}})):
        with pytest.raises(ValueError, match="slice"):
            gate.judge(evaluation)
    with pytest.raises(ValueError, match="No threshold"):
        qpass.Gate(kl=None, score=None).judge(evaluation)


@pytest.mark.parametrize("fields", [{"kl": -1}, {"top1": 95}, {"slices": {"a": {"KL": 1}}}, {"probes": ["jason"]}])
def test_a_bad_threshold_is_refused(fields):
    with pytest.raises(ValueError, match=r"kl|top1|jason"):
        qpass.Gate(**fields)
