"""Plans, held to eager PyTorch."""

import copy
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import qpass
from qpass.backend import plan
from tests.models import FAMILIES, OwnTransformer, logits, mlp, randomized, relative_error, tiny, tokens

# Activations stay float in these tests' w8a16, so that no rounding turns a last bit into a whole step.
SAME = 1e-5


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Each compiled graph's plans, and the names of the operators left beside them."""
    found, replace = [], plan.replace_with_plans

    def recording(graph):
        plans = replace(graph)
        operators = (node.target for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload))
        found.append((plans, [each._opname for each in operators if not each.is_view]))
        return plans

    monkeypatch.setattr(plan, "replace_with_plans", recording)
    with torch.no_grad():
        yield found


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def compiled(function, **settings):
    return torch.compile(function, backend="qpass", **{"fullgraph": True, **settings})


def generated(q, ids, **options):
    options |= {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(q.generate(ids, do_sample=False, **options).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_eagers_logits(family, graphs):
    q = qpass.quantize(tiny(family, use_cache=family != "t5"), "w8a16")
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    expected = logits(q, attention_mask=mask)
    q.forward = compiled(q.forward)
    assert relative_error(logits(q, attention_mask=mask), expected) < SAME
    ((plans, left),) = graphs
    assert plans and not {"linear", "fused_linear"} & set(left)


def test_a_model_of_ones_own():
    q = qpass.quantize(randomized(OwnTransformer()), "w8a16", example_inputs=tokens())
    assert relative_error(logits(compiled(q)), logits(q)) < SAME


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("preset", ["w8a8", "w4a16", "w4a8"])
def test_it_is_as_far_from_float_as_eager_is(preset, dtype):
    model, ids = tiny("llama", num_hidden_layers=1), tokens(16, 32)
    q, expected = qpass.quantize(model, preset).to(dtype), logits(model, ids).log_softmax(-1)
    eager, fast = (
        F.kl_div(logits(each, ids).float().log_softmax(-1), expected, log_target=True, reduction="sum")
        for each in (q, compiled(q))
    )
    assert abs(fast / eager - 1) < (0.3 if dtype == torch.bfloat16 else 0.1)  # Fusing skips roundings to bfloat16.


def test_a_step_over_a_static_cache_is_one_native_call(graphs):
    q, ids = qpass.quantize(tiny("llama"), "w8a16"), tokens(1)
    expected = generated(q, ids)
    q.forward = compiled(q.forward)
    assert relative_error(generated(q, ids, cache_implementation="static"), expected) < SAME
    plans, left = graphs[-1]
    assert (len(graphs), len(plans), left) == (2, 1, [])


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3"])
def test_generating_from_padded_prompts_with_a_growing_cache(family, graphs):
    q = qpass.quantize(tiny(family, num_hidden_layers=1), "w8a16")
    prompts = [(tokens(2, n), (torch.arange(n) >= torch.tensor([[0], [3]])).long()) for n in (5, 9, 17, 30)]
    expected = [generated(q, ids, attention_mask=mask) for ids, mask in prompts]
    q.forward = compiled(q.forward)
    counts = []
    for (ids, mask), wanted in zip(prompts, expected, strict=True):
        assert relative_error(generated(q, ids, attention_mask=mask), wanted) < SAME
        counts.append(len(graphs))
    assert counts[1] == counts[-1]


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_one_graph_serves_every_shape(family, graphs):
    q = qpass.quantize(tiny(family, num_hidden_layers=1), "w8a16")
    fast = compiled(q, dynamic=True)
    for ids in (tokens(3, 7), tokens(5, 9), tokens(2, 41)):
        assert relative_error(logits(fast, ids), logits(q, ids)) < SAME
    assert len(graphs) == 1 and "_local_scalar_dense" not in graphs[0][1]


def test_a_setting_that_changes_is_followed():
    q = qpass.quantize(tiny("llama", num_hidden_layers=1), "w8a16")
    fast = compiled(q, dynamic=True)
    for q.model.norm.variance_epsilon in (1e-6, 0.5):
        assert relative_error(logits(fast), logits(q)) < SAME


def test_changes_to_a_compiled_model_take_effect():
    torch.manual_seed(1)
    q, other, x = qpass.quantize(mlp(32, 48, 16), "w8a16"), qpass.quantize(mlp(32, 48, 16), "w8a16"), torch.randn(3, 32)
    fast = compiled(q)
    fast(x)
    q.load_state_dict(other.state_dict())
    torch.testing.assert_close(fast(x), other(x))
    for q[2] in (qpass.quantize(mlp(48, 16), "w4a8")[0], qpass.quantize(mlp(48, 40), "w8a8")[0]):
        assert relative_error(fast(x), q(x)) < 1e-3
    store = q[0].weight.store
    store.scale = store.scale.repeat_interleave(2)[::2].contiguous() * 2
    assert relative_error(fast(x), q(x)) < 1e-3
    q.bfloat16()
    assert fast(x.bfloat16()).dtype == torch.bfloat16


def test_results_are_the_callers_own():
    q = qpass.quantize(mlp(32, 48, 16), "w8a16")
    fast, inputs = compiled(q), torch.randn(3, 4, 32)
    torch.testing.assert_close([fast(x) for x in inputs], [q(x) for x in inputs])


@pytest.mark.parametrize("skip", [[], ["lm_head"]])
@pytest.mark.parametrize("token", [-1, 96])
def test_a_token_outside_the_vocabulary_is_an_error(token, skip):
    q = qpass.quantize(tiny("llama", num_hidden_layers=1), "w8a16", skip=skip)
    fast, ids = compiled(q), tokens()
    ids[1, 3] = token
    with pytest.raises(IndexError, match="out of range"):
        fast(ids)
    assert relative_error(logits(fast), logits(q)) < SAME


def test_a_full_static_cache_is_an_error():
    q = qpass.quantize(tiny("llama", num_hidden_layers=1), "w8a16")
    cache = transformers.StaticCache(q.config, max_cache_len=12)
    logits(q, past_key_values=cache)
    with pytest.raises(IndexError, match="out of range"):
        compiled(q)(tokens(length=1), past_key_values=cache)


def test_gradients_and_autocast():
    q, x = qpass.quantize(mlp(32, 48, 16), "w8a16"), torch.randn(3, 32)
    with torch.autocast("cpu"):
        result, expected = compiled(q)(x), q(x)
    assert result.dtype == torch.bfloat16 and relative_error(result, expected) < 0.02
    with torch.enable_grad():
        assert compiled(q)(x).requires_grad == q(x).requires_grad


def test_several_threads_call_one_plan(two_threads):
    q, inputs = qpass.quantize(mlp(256, 512, 256), "w8a8"), list(torch.randn(64, 5, 256))
    fast = torch.no_grad()(compiled(q))
    expected = [fast(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(fast, inputs), expected))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_both_routes(two_threads):
    q, x = qpass.quantize(nn.Sequential(nn.Linear(256, 512)), "w8a8"), torch.randn(5, 256)
    fast = compiled(q)
    expected = fast(x).tolist()

    def check():
        assert fast(x).tolist() == q(x).tolist() == expected

    child = torch.multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def _write_through_view(x, y):
    z = x * 2
    before = z + y
    z[1:].add_(y[:-1])
    return before, z, z[0], z * z + before


def _write_to_input(x, y):
    before = x * 2 + y
    x.mul_(y).add_(1)
    return before - x, x


def _shift_in_place(x, y):
    z = x + y
    z[:, 1:] = z[:, :-1].clone()
    z.t()[0].zero_()
    return z * 2


def _change_shape_in_place(x, y):
    z = (x + y) * 2
    z.t_()
    z.unsqueeze_(0)
    return (z + 1) * z - y.t()


def _integers(x, y):
    places = (x > 0).long() * 3 - torch.arange(x.shape[1])
    return places, torch.where((places < 2) & ~(y >= 0.5), x, 1.5), places.int() * 7, (places * 100).to(torch.uint8)


def _picks(x, y):
    rows = (y[:, 0] > 0).long() - 1
    return x[rows] * 2 + y, torch.cat([x, y[:0], y], 0).index_copy_(0, torch.arange(2) + 1, y[:2])


def _not_finite(x, y):
    z = x / (y * 0)
    return z - z, F.relu(z - z), torch.exp(z), torch.tanh(z), torch.sigmoid(z), (z - z) != z, F.silu(x * 200)


def _norms(x, y):
    return F.layer_norm(x + 50, x.shape[-1:], y[0], y[1]), x.t().mean(-1), F.rms_norm(y, y.shape[-1:])


def _unplanned_between(x, y):
    z = torch.cumsum((x + y) * x - 1, 0).t().softmax(-1)
    return (z * 2 + y.t()) * z - 1, z.sort().values


def _mean_of_picks(x, y):
    places = (y > 0).long() + 2 * (x > 0)
    return x[torch.arange(x.shape[0]), places[:, 0]].mean(-1) * 2 + 1, x * y[0][places].mean(-1, keepdim=True)


def _fraction_of_a_size(x, y):
    kept = int(x.shape[1] * 0.7)
    return (x[:, :kept] * 2 + y[:, :kept]).tanh() - 1, F.interpolate(x[None], scale_factor=1.5) * 2


def _outer_product(x, y):
    return (torch.bmm(x[:, :, None], y[:, None] * 2) + 1).cos(), torch.bmm(x[:, None], y[:, :, None])


def _scalars(x, y):
    return (x[0, 0] * 2 + y[1, 1]) * x[2, 2] + x.shape[0], torch.tensor([1.0, 2.0])[:, None] * x[:2] + x.shape[1] / 2


FUNCTIONS = [value for name, value in list(globals().items()) if name[0] == "_" and name[1] != "_" and callable(value)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__[1:])
def test_views_writes_and_operators(function, dynamic):
    layer = qpass.quantize(nn.Sequential(nn.Linear(16, 16)), "w8a16")

    def whole(x, y):
        return function(x, y), layer(y[:, :16])

    fast = compiled(whole, dynamic=dynamic)
    for shape in [(5, 37), (7, 19)][: 1 + dynamic]:
        x, y = torch.randn(shape), torch.randn(shape[::-1]).t()
        given, twin = x.clone(), x.clone()
        torch.testing.assert_close(fast(given, y), whole(twin, y), equal_nan=True, atol=3e-5, rtol=1e-5)
        torch.testing.assert_close(given, twin)


def test_a_write_that_reads_its_own_target_sees_the_old_values(two_threads):
    layer = qpass.quantize(nn.Sequential(nn.Linear(64, 64)), "w8a16")

    def push(window, x):
        z = layer(x)
        z -= z[:, :1]
        window[:, :-1] = window[:, 1:]
        window[:, -1] = z

    fast = compiled(push)
    for _ in range(5):
        window, x = torch.randn(2, 4096, 64), torch.randn(2, 64)
        expected = torch.cat([window[:, 1:], (layer(x) - layer(x)[:, :1])[:, None]], 1)
        fast(window, x)
        torch.testing.assert_close(window, expected)


def test_inference_mode_inside_the_compiled_function():
    layer, places, x = (
        qpass.quantize(nn.Sequential(nn.Linear(64, 64)), "w8a16"),
        torch.tensor([1, 4]),
        torch.randn(2, 64),
    )

    def step(cache):
        with torch.inference_mode():
            cache[places] = layer(x)
            return cache.sum(0)

    with torch.inference_mode():
        cache, twin = torch.zeros(8, 64), torch.zeros(8, 64)
    torch.testing.assert_close(compiled(step)(cache), step(twin))


def test_a_cast_behind_the_models_back():
    q, x = qpass.quantize(nn.Sequential(nn.Linear(64, 64, bias=False)), "w8a16"), torch.randn(3, 64).bfloat16()
    fast = compiled(q)
    assert fast(x).dtype == torch.float32
    for parameter in q.parameters():
        parameter.data = parameter.data.bfloat16()
    assert fast(x).dtype == torch.bfloat16


def test_a_float_model_that_is_cast_after_compiling():
    model = tiny("llama", num_hidden_layers=1)
    fast = compiled(model)
    logits(fast)
    model.bfloat16()
    assert logits(fast).dtype == torch.bfloat16 and relative_error(logits(fast), logits(model)) < 0.05


def test_a_model_that_is_copied_while_another_thread_compiles():
    q, x, copies = qpass.quantize(mlp(32, 32)), torch.randn(3, 32), []

    def backend(module, inputs):
        with ThreadPoolExecutor(1) as pool:
            copies.append(pool.submit(copy.deepcopy, q).result())
        return module.forward

    torch.compile(lambda x: x + 1, backend=backend)(x)
    assert torch.equal(copies[0](x), q(x))


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, graphs):
    chooser, layer = random.Random(seed), qpass.quantize(nn.Sequential(nn.Linear(24, 24)), "w8a16")
    steps = [
        lambda a, b: a * b,
        lambda a, b: a - b[:1],
        lambda a, b: a.t(),
        lambda a, b: layer(a) + b,
        lambda a, b: layer(F.silu(a) * b),
        lambda a, b: torch.cat([-a[:, 12:], b[:, :12]], -1),
        lambda a, b: a.add_(b.tanh()),
        lambda a, b: a[3].copy_(b[:, 5] / 2) + b,
        lambda a, b: F.layer_norm(a, (24,)),
        lambda a, b: a.flip(0),
        lambda a, b: F.scaled_dot_product_attention(a[None, None], b[None, None], b[None, None], is_causal=True)[0, 0],
    ]
    program = [(chooser.choice(steps), chooser.randrange(n), chooser.randrange(n)) for n in range(2, 22)]

    def run(*values):
        values = [layer(values[0]), values[1]]
        for step, first, second in program:
            values.append(step(values[first], values[second]))
        return values[-4:]

    given = torch.randn(24, 24), torch.randn(24, 24)
    twins = [value.clone() for value in given]
    torch.testing.assert_close((compiled(run)(*given), given), (run(*twins), tuple(twins)), atol=1e-3, rtol=1e-3)
    assert graphs[0][0]
