import copy
import dataclasses
import gc
import time
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpass
from qpass.backend import codes, guards, watch
from qpass.backend.fuse_sites import LINEAR
from tests.models import OwnTransformer, logits, mlp, randomized, relative_error, text_batches, tiny, tokens

INDUCTOR = qpass.backend.compile_quantized
SAME = 1e-5  # Quantizing moves a result much further.


@pytest.fixture(autouse=True)
def seen(monkeypatch):
    """Runs the graphs without Inductor, and collects what is compiled and what is quantized."""
    seen = SimpleNamespace(graphs=[], options=[], parameters=[], quantized=[])

    def as_it_is(module, inputs, options):
        assert torch._guards.TracingContext.try_get() is not None
        guards.check_every_guarded_tensor()
        seen.graphs.append(module.graph)
        seen.options.append(options)
        seen.parameters.append([value.shape for value in inputs if isinstance(value, nn.Parameter)])
        return module.forward

    def counted(model, *args, **kwargs):
        seen.quantized.append(type(model))
        return qpass.quantize(model, *args, **kwargs)

    monkeypatch.setattr(qpass.backend, "compile_quantized", as_it_is)
    monkeypatch.setattr(codes, "quantize", counted)
    return seen


def compiled(model, **options):
    return torch.compile(model, backend="qpass", options=options)


def reference(model, preset="w8a8", **arguments):
    return qpass.quantize(model, dataclasses.replace(qpass.PRESETS[preset], fold_scales=False), **arguments)


def products(graph):
    return sum(node.target is LINEAR for node in graph.nodes)


@torch.no_grad()
def assert_runs_as_quantized(run, model, x):
    assert relative_error(run(x), reference(model)(x)) < SAME


class Broken(nn.Module):
    """Its blocks share one graph."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(32, 32)

        def forward(self, x):
            return self.layer(x).tanh()

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            torch._dynamo.graph_break()
            x = block(x)
        return x


@pytest.mark.parametrize(
    ("family", "preset"), [("llama", "w4a8"), ("gpt2", "w8a8"), ("mixtral", "w8a8"), ("t5", "w8a16")]
)
def test_it_gives_what_quantize_gives_and_leaves_the_model(family, preset, seen):
    model = tiny(family, use_cache=False, num_hidden_layers=1)
    before = copy.deepcopy(model.state_dict())
    result = logits(compiled(model, recipe=preset))
    assert relative_error(result, logits(reference(model, preset))) < SAME
    assert relative_error(result, logits(model)) > 10 * SAME
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_generation_quantizes_once_and_passes_on_no_float_matrix(seen):
    model = tiny("llama", num_hidden_layers=1)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(reference(model).generate(tokens(), **options).logits)
    model.forward = torch.compile(model.forward, backend="qpass", fullgraph=True)
    assert relative_error(torch.stack(model.generate(tokens(), **options).logits), expected) < SAME
    assert len(seen.graphs) > 1 and seen.quantized == [type(model)]
    assert all(len(shape) == 1 for shapes in seen.parameters for shape in shapes)
    for graph in seen.graphs:
        (look_up,) = graph.find_nodes(op="call_function", target=torch.ops.qpass.weight_rows.default)
        head = graph.find_nodes(op="call_function", target=LINEAR)[-1]
        assert products(graph) == 8 and look_up.args[3] is head.args[4]


def test_skip_and_calibration():
    model, arguments = randomized(OwnTransformer()), {"skip": ["guess"], "calibration": text_batches(2)}
    expected = logits(reference(model, "w8a8-static", **arguments))
    assert relative_error(logits(compiled(model, recipe="w8a8-static", **arguments)), expected) < SAME


def test_the_call_is_the_example_that_shows_bare_parameters(seen):
    model = randomized(OwnTransformer())
    assert relative_error(logits(compiled(model)), logits(reference(model, example_inputs=tokens()))) < SAME
    assert products(seen.graphs[0]) == 13


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", ["attention", "post_norm", "pre_norm"])
def test_the_attention_layers_of_torch(kind, grad):
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    if kind == "attention":
        model, args = nn.MultiheadAttention(32, 4, batch_first=True), (x, x, x, padding)
    else:
        model = nn.TransformerEncoderLayer(32, 4, 64, 0.1, "gelu", batch_first=True, norm_first=kind == "pre_norm")
        args = (x, torch.ones(5, 5, dtype=torch.bool).triu(1), padding)
    randomized(model)
    with torch.set_grad_enabled(grad):
        torch.testing.assert_close(compiled(model)(*args), reference(model)(*args), rtol=0, atol=1e-4)


def test_autocast():
    model, x = mlp(32, 32, 8), torch.randn(3, 32)
    with torch.autocast("cpu"), torch.no_grad():
        torch.testing.assert_close(compiled(model)(x), reference(model)(x), rtol=0, atol=0)


def test_a_function_over_loose_parameters():
    model, x = mlp(32, 16), torch.randn(3, 32)
    weight, bias = (nn.Parameter(parameter.detach().clone()) for parameter in model.parameters())
    assert_runs_as_quantized(torch.compile(lambda x: x @ weight.T + bias, backend="qpass", dynamic=True), model, x)


def test_a_function_that_calls_a_model(seen):
    model, x = Broken(), torch.randn(3, 32)
    assert_runs_as_quantized(compiled(lambda x: model(x)), model, x)
    assert seen.quantized == [Broken]


def test_a_decorated_forward():
    class Decorated(nn.Linear):
        @torch.compile(backend="qpass")
        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    model, plain = Decorated(32, 8), nn.Linear(32, 8)
    plain.load_state_dict(model.state_dict())
    assert_runs_as_quantized(model, plain, torch.randn(3, 32))


def test_models_and_blocks_that_share_a_graph_run_their_own_weights(seen):
    models, x = [Broken(), Broken()], torch.randn(3, 32)
    for model in models * 2:
        assert_runs_as_quantized(compiled(model), model, x)
    assert len(seen.graphs) == 1 and seen.quantized == [Broken] * 2


@pytest.mark.parametrize("skip", ["blocks.0", "blocks.1"])
def test_a_shared_graph_serves_a_skipped_block_too(skip):
    model = Broken()
    run, expected = compiled(model, skip=skip), reference(model, skip=skip)
    for rows in (3, 4, 5):
        x = torch.randn(rows, 32)
        assert relative_error(run(x), expected(x)) < SAME


def test_two_recipes_of_one_model():
    model, x = mlp(32, 32), torch.randn(3, 32)
    for preset in ("w8a8", "w4a8", "w8a8"):
        assert relative_error(compiled(model, recipe=preset)(x), reference(model, preset)(x)) < SAME


def step(model, **kind):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    model[0].weight.grad[3, 5] = 1
    torch.optim.Adam(model.parameters(), lr=1, **kind).step()


WRITES = {
    "load": lambda model: model.load_state_dict(mlp(32, 32, 8).state_dict()),
    "assign": lambda model: model.load_state_dict(mlp(32, 32, 8).state_dict(), assign=True),
    "one element": lambda model: model[0].weight.detach()[3, 5].add_(1),
    "through data": lambda model: model[0].weight.data.mul_(2),
    "new data": lambda model: setattr(model[0].weight, "data", torch.randn(32, 32)),
    "foreach": lambda model: step(model, foreach=True),
    "fused": lambda model: step(model, fused=True),
}


@pytest.mark.parametrize("write", WRITES)
def test_changed_weights_are_quantized_again(write, seen):
    model, x = mlp(32, 32, 8), torch.randn(3, 32)
    run = compiled(model)
    assert_runs_as_quantized(run, model, x)
    WRITES[write](model)
    for _ in range(2):
        assert_runs_as_quantized(run, model, x)
    assert len(seen.quantized) == 2 and len(seen.graphs) == 1


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model, x = mlp(32, 32, 8), torch.randn(3, 32)
        run = compiled(model)
        for _ in range(2):
            assert_runs_as_quantized(run, model, x)
            model[0].weight.mul_(2)


def test_values_on_a_device_are_sampled_too():
    tensors = [torch.randn(64, 32), torch.randn(8, 32, dtype=torch.bfloat16).T, torch.tensor(1.0)]
    read = watch._on_device(tensors)
    for tensor in tensors:
        before = read()
        assert read() == before
        tensor.data.mul_(2)
        assert read() != before


def test_the_check_for_changes_is_quick():
    parameters = [nn.Parameter(torch.randn(16, 16)) for _ in range(270)]
    watching, times = watch.Watch(parameters), []
    for _ in range(200):
        start = time.perf_counter()
        assert not watching.has_changed(parameters)
        times.append(time.perf_counter() - start)
    assert min(times) < 200e-6


def test_codes_are_freed_with_their_model():
    model = mlp(32, 32)
    compiled(model)(torch.randn(3, 32))
    (weight,) = codes._LIVE[-1].weights.values()
    references = [weakref.ref(value) for value in (model, model[0].weight, weight.store.codes)]
    del model, weight
    for _ in range(2):  # The model is in a cycle.
        gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_quantized_model_is_not_quantized_further(seen):
    model, x = Broken(), torch.randn(3, 32)
    compiled(model)(x)  # Leaves a graph that the skipped block reuses.
    q = copy.deepcopy(qpass.quantize(model, skip=["blocks.1"]))
    assert torch.equal(compiled(q)(x), q(x))
    assert seen.quantized == [Broken]


@pytest.mark.parametrize("part", [lambda q: q.blocks[1], lambda q: lambda x: q(x)])
def test_nor_is_a_part_of_one(part, seen):
    q, x = qpass.quantize(Broken(), skip=["blocks.1"]), torch.randn(3, 32)
    assert torch.equal(compiled(part(q))(x), part(q)(x))
    assert not seen.quantized


@pytest.mark.parametrize("skip", [[], ["blocks.0"]])
def test_a_recipe_for_a_quantized_model_is_refused(skip):
    with pytest.raises(Exception, match="quantized already, so the option 'recipe'"):
        compiled(qpass.quantize(Broken(), skip=skip), recipe="w8a8")(torch.randn(3, 32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "w9a9"}, "Unknown recipe 'w9a9'.*w8a8"),
        ({"recipe": qpass.Recipe(rotation="full")}, "rotation='full'"),
        ({"recipe": qpass.Recipe(fold_scales=True)}, "fold_scales=True"),
        ({"recipe": "w8a8-static"}, "needs data"),
        ({"calibration": iter([])}, "not an iterator"),
        ({"skip": "nothing"}, "matches no module"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        compiled(mlp(32, 32), **options)(torch.randn(3, 32))


@pytest.mark.parametrize("view", [lambda weight: weight[:10], torch.t])
def test_a_weight_that_becomes_a_view_of_itself(view):
    model, x = nn.Sequential(nn.Linear(32, 32, bias=False)), torch.randn(3, 32)
    run = compiled(model)
    assert_runs_as_quantized(run, model, x)
    model[0].weight.data = view(model[0].weight.data)
    assert_runs_as_quantized(run, model, x)


def test_a_model_that_reads_its_weights_data():
    class Model(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight.data) + self.weight.data.new_ones(16)

    model, x = Model(32, 16), torch.randn(3, 32)
    with torch.no_grad():
        assert SAME < relative_error(compiled(model)(x), model(x)) < 0.02


def test_no_recipe_is_float_and_other_options_are_passed_on(seen):
    model, x = mlp(32, 32), torch.randn(3, 32)
    assert torch.equal(compiled(model, recipe=None, cpp_wrapper=False)(x), model(x))
    assert seen.options == [{"cpp_wrapper": False}]


def test_training_through_inductor(monkeypatch):
    monkeypatch.setattr(qpass.backend, "compile_quantized", INDUCTOR)
    model, x, target = mlp(32, 8), torch.randn(16, 32), torch.randn(16, 8)
    run, optimizer = compiled(model), torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        expected = torch.autograd.grad(F.mse_loss(model(x), target), list(model.parameters()))
        result = run(x)
        assert relative_error(result, reference(model)(x)) < SAME
        optimizer.zero_grad()
        F.mse_loss(result, target).backward()
        for parameter, gradient in zip(model.parameters(), expected, strict=True):
            assert relative_error(parameter.grad, gradient) < 0.05
        optimizer.step()
