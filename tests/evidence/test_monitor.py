import copy
import dataclasses
import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from scipy import stats
from torch import nn

import qpass
from qpass.evidence.monitor import clipping
from qpass.evidence.monitor import monitor as monitoring
from qpass.integrations.calls import cache_argument
from tests.models import OwnTransformer, logits, mlp, randomized, text_batches, tiny, tokens

PLAIN_STATIC = qpass.Recipe(activations="static", smoothing=None, rotation=None, centring=False, observer="minmax")


@pytest.fixture(scope="module")
def made():
    # Calibration has the lower half of the vocabulary only.
    calibration = [low(batch) for batch in text_batches(8, 8, 12)]
    return qpass.quantize(tiny("llama", num_hidden_layers=1), "w8a8-static", calibration=calibration)


@pytest.fixture
def llama(made):
    return copy.deepcopy(made)


@pytest.fixture
def network():
    return qpass.quantize(mlp(32, 32, 8), PLAIN_STATIC, calibration=[rows(512)])


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield
    torch.compiler.reset()


def low(ids):
    return ids % 45 + 3


def rows(count, seed=0):
    return torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))


def causes(watch):
    return [alert.cause for alert in watch.status().alerts]


def generate(model, ids, count, **options):
    return model.generate(ids, do_sample=False, min_new_tokens=count, max_new_tokens=count, **options)


def left_padded():
    ids, mask = low(tokens(2, 8)), torch.ones(2, 8, dtype=torch.long)
    ids[0, :5] = mask[0, :5] = 0
    return ids, mask


def test_the_clipping_rate_is_the_share_beyond_calibrations_peak(network):
    loud = 3 * rows(200, seed=1)
    with qpass.monitor(network, budget=None) as watch:
        network(rows(200, seed=2))
        assert causes(watch) == []
        watch.reset()
        network(loud)
    steps = loud / (rows(512).abs().max() / 127)
    site = watch.status().clipping["0"]
    assert site.rate == pytest.approx(((steps > 127.5) | (steps < -128.5)).float().mean().item(), abs=4e-4)
    assert (site.rows, site.calibration, site.has_drifted) == (200, 0, True)
    assert causes(watch) == ["clipping"]
    assert watch.status().lengths == {} and watch.status().token_mix is None


def test_a_convolution_is_watched():
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
    images = torch.randn(4, 16, 8, 8)
    q = qpass.quantize(model, "w8a8-static", calibration=[images], target="onnx")
    with qpass.monitor(q, budget=None) as watch:
        q(100 * images)
    assert watch.status().clipping["0"].rate > 0.9 and watch.status().clipping["0"].rows == 4 * 8 * 8


def test_like_traffic_raises_no_alert_and_other_traffic_names_its_cause(llama):
    with qpass.monitor(llama, budget=None, window=4) as watch:
        for expected, batches in [
            ([], [low(tokens(8, 12, seed)) for seed in range(4)]),
            (["calibration text"], [low(tokens(8, 12, seed)) % 8 + 80 for seed in range(4)]),
            (["calibration length"], [low(tokens(2, 40, seed)) for seed in range(4)]),
            ([], [low(tokens(8, 12, seed)) for seed in range(4)]),
        ]:
            for batch in batches:
                llama(batch)
            assert [cause for cause in causes(watch) if cause != "clipping" or not expected] == expected
    status = watch.status()
    assert (status.calls, status.tokens) == (16, 4 * 8 * 12)
    assert {site.rows for site in status.clipping.values()} == {4 * 8 * 12}
    assert json.loads(json.dumps(status.to_dict(), allow_nan=False))["calibration_lengths"]["max"] == 12
    assert "No alerts" in str(status)
    with pytest.raises(dataclasses.FrozenInstanceError):
        status.calls = 0


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_context_counts_the_cache_and_not_the_padding(llama, cache):
    ids, mask = left_padded()
    with qpass.monitor(llama, budget=None) as watch:
        generate(llama, ids, 5, attention_mask=mask, cache_implementation=cache, suppress_tokens=[0])
    status = watch.status()
    assert (status.lengths["min"], status.lengths["max"], status.tokens) == (3, 8 + 4, 3 + 8 + 2 * 4)
    assert status.clipping["model.layers.0.mlp.down_proj"].rows == status.tokens


def test_a_cache_counts_without_a_mask_and_an_ended_sequence_does_not(llama):
    name = cache_argument(llama)
    cache = llama(low(tokens(2, 9)), use_cache=True)[name]
    with qpass.monitor(llama) as watch:
        llama(torch.tensor([[7], [0]]), **{name: cache})
    assert (watch.status().lengths["max"], watch.status().tokens) == (10, 1)


def test_an_encoder_decoder_has_its_sources_lengths():
    q, (ids, mask) = qpass.quantize(tiny("t5", num_hidden_layers=1, num_decoder_layers=1)), left_padded()
    with qpass.monitor(q) as watch:
        generate(q, ids, 2, attention_mask=mask)
    assert (watch.status().lengths["min"], watch.status().lengths["max"], causes(watch)) == (3, 8, [])


def test_a_model_without_data_has_figures_and_nothing_to_compare():
    q = qpass.quantize(randomized(OwnTransformer()))
    with qpass.monitor(q) as watch:
        q(tokens(3, 20))
    status = watch.status()
    assert (status.lengths["p50"], status.tokens, status.sampled_calls) == (20, 60, 0)
    assert (status.token_mix, status.clipping, status.calibration_lengths, status.alerts) == (None, {}, {}, ())


def test_results_and_random_numbers_are_unchanged(llama):
    def sampled():
        torch.manual_seed(1)
        return llama.generate(tokens(), do_sample=True, max_new_tokens=4), logits(llama), torch.rand(1)

    expected = sampled()
    with qpass.monitor(llama, budget=None):
        assert all(map(torch.equal, sampled(), expected))


def test_a_float_layers_fast_path_is_kept():
    model = nn.Sequential(nn.Linear(32, 32), nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)).eval()
    batch = rows(24).view(2, 12, 32)
    q = qpass.quantize(model, "w8a8-static", calibration=[batch], skip=["1"])
    expected = q(batch)
    with qpass.monitor(q) as watch:
        assert torch.equal(q(batch), expected)
    assert watch.status().clipping["0"].rows == 24


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(32, 32), mlp(32, 32, 8)

    def forward(self, x):
        return self.layers(self.first(x).tanh())


def compiled_as(way, model, backend):
    """What to monitor, and what to call."""
    if way == "forward":
        model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    elif way == "method":
        model.compile(backend=backend, fullgraph=True)
    elif way == "block":
        model.layers = torch.compile(model.layers, backend=backend, fullgraph=True)
    else:
        wrapper = torch.compile(model, backend=backend, fullgraph=True)
        return wrapper if way == "wrapper" else model, wrapper
    return model, model


@pytest.mark.parametrize("way", ["forward", "method", "wrapper", "inside a wrapper", "block"])
def test_a_compiled_model_keeps_its_one_graph(way):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *values: runs.append(1) or graph(*values)

    watched, called = compiled_as(way, qpass.quantize(Wrapped(), PLAIN_STATIC, calibration=[rows(64)]), backend)
    expected = called(rows(24))
    with qpass.monitor(watched, budget=None) as watch:
        assert torch.equal(called(rows(24)), expected)
    assert torch.equal(called(rows(24)), expected)
    assert (len(graphs), len(runs), watch.status().calls) == (1, 3, 1)
    assert watch.status().clipping["first"].rows == 24 and "monitor" not in causes(watch)


def test_a_compiled_sequential_is_watched(network):
    fast = torch.compile(network, backend="eager", fullgraph=True)
    with qpass.monitor(fast) as watch:
        fast(rows(5))
    assert (watch.status().calls, watch.status().clipping["0"].rows) == (1, 5)


def test_sampling_compiled_decoding_leaves_the_cache_alone(llama):
    llama.forward = torch.compile(llama.forward, backend="qpass", fullgraph=True)
    options = {"cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
    with qpass.monitor(llama, budget=None) as watch:
        watched = generate(llama, low(tokens(1, 6)), 4, suppress_tokens=[0], **options)
    with torch.compiler.set_stance("fail_on_recompile"):
        plain = generate(llama, low(tokens(1, 6)), 4, suppress_tokens=[0], **options)
    assert all(map(torch.equal, watched.logits, plain.logits))
    assert watch.status().clipping["model.layers.0.mlp.down_proj"].rows == 6 + 3


def test_copies_are_not_watched_and_closing_leaves_no_trace(llama):
    before, environment = dict(vars(llama)), qpass.evidence.manifest.environment
    with qpass.monitor(llama) as watch:
        for twin in (copy.deepcopy(llama), pickle.loads(pickle.dumps(llama))):
            assert vars(twin).keys() == before.keys()
            logits(twin)
        assert "eager" in environment(llama)["kernels"]
        with pytest.raises(ValueError, match="has a monitor already"):
            qpass.monitor(llama)
    watch.close()
    logits(llama)
    assert vars(llama) == before and watch.status().calls == 0


def test_a_trace_is_not_traffic(network):
    with qpass.monitor(network) as watch:
        torch.export.export(network, (rows(4),))
    assert (watch.status().calls, causes(watch)) == (0, [])


def test_it_says_when_it_has_been_replaced(network):
    with qpass.monitor(network) as watch:
        network.compile(backend="eager")
        assert "model.compile()" in watch.status().alerts[0].message
    assert network._compiled_call_impl is not None


def test_the_models_errors_pass_and_its_own_become_alerts(network, monkeypatch):
    with qpass.monitor(network, budget=None) as watch:
        with pytest.raises((RuntimeError, ValueError)):
            network(torch.zeros(2, 5))
        assert (watch.status().calls, causes(watch)) == (0, [])
        monkeypatch.setattr(clipping.Counter, "_rates_of", lambda *_: 1 / 0)
        assert network(rows(3)).shape == (3, 8)
    assert "ZeroDivisionError" in watch.status().alerts[0].message


def test_threads_lose_no_call(network):
    batches = [rows(4, seed) for seed in range(60)]
    expected = list(map(network, batches))

    def serve(batch):
        watch.record("escalated", False)
        watch.status()
        return network(batch)

    with qpass.monitor(network, budget=None) as watch, ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(serve, batches), expected))
    status = watch.status()
    assert (status.calls, status.clipping["0"].rows, status.rates["escalated"].count) == (60, 240, 60)


def test_sampling_keeps_to_the_budget_by_a_made_up_clock(network, monkeypatch):
    now = [0.0]

    def taking(seconds, function=lambda *_: None):
        def slow(*arguments):
            now[0] += seconds
            return function(*arguments)

        return slow

    monkeypatch.setattr(monitoring, "perf_counter", lambda: now[0])
    monkeypatch.setattr(clipping.Counter, "seconds", lambda _: 0)
    monkeypatch.setattr(clipping.Counter, "sums", taking(0.05, clipping.Counter.sums))
    network.register_forward_hook(taking(0.1))
    with qpass.monitor(network, window=100) as watch:
        network(rows(1))
        assert watch.status().sampled_calls == 1
        for _ in range(999):
            network(rows(1))
    status = watch.status()
    assert status.sampled_calls in (20, 21) and status.overhead == pytest.approx(0.01, abs=6e-4)
    assert status.clipping["0"].rows == 8


def test_a_rate_drifts_only_when_its_interval_excludes_the_baseline(network):
    baselines = {"repaired": 0.01, "escalated": iter([True, False, False, False])}
    with qpass.monitor(network, baselines=baselines, window=200) as watch:
        for index in range(200):
            watch.record("repaired", index < 4)
            watch.record("escalated", torch.tensor(index % 4 == 0))
            watch.record("other", True)
        assert causes(watch) == [] and watch.status().rates["escalated"].baseline == 0.25
        for happened in itertools.repeat(True, 20):
            watch.record("repaired", happened)
    rate = watch.status().rates["repaired"]
    assert (rate.rate, rate.count, causes(watch)) == (0.1, 200, ["repaired"])
    assert rate.interval == pytest.approx(tuple(stats.binomtest(20, 200).proportion_ci(0.999)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0}, "budget="),
        ({"window": 0}, "window="),
        ({"baselines": [0.1]}, "baselines="),
        ({"baselines": {"repaired": 5}}, "baseline of 'repaired'"),
        ({"baselines": {"repaired": []}}, "baseline of 'repaired'"),
        ({"baselines": {"repaired": [0.3]}}, "True or False"),
    ],
)
def test_bad_options_are_refused(network, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qpass.monitor(network, **options)
    assert network._compiled_call_impl is None


def test_a_float_model_and_a_bad_record_are_refused(network):
    with pytest.raises(ValueError, match=r"not a result of qpass\.quantize"):
        qpass.monitor(mlp(32, 8))
    with qpass.monitor(network) as watch, pytest.raises(ValueError, match="True or False"):
        watch.record("repaired", "yes")
