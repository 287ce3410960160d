import operator

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.models.gemma3.modeling_gemma3 import Gemma3RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import qpass
from qpass.backend.aten import traced
from qpass.backend.fuse import fuse
from qpass.backend.fuse_sites import fuse_sites
from qpass.backend.match import Capture, Op, aten, match
from tests.models import FAMILIES, OwnNorm, logits, randomized, relative_error, tiny, tokens

WIDTH = 32


class Checked(fx.Interpreter):
    """Holds each node's `meta["val"]` to its real result."""

    def run_node(self, node):
        result, fake = super().run_node(node), node.meta.get("val")
        if isinstance(result, torch.Tensor):
            assert (fake.dtype, fake.ndim) == (result.dtype, result.ndim), node
            for axis, size in enumerate(fake.shape):
                if isinstance(size, int) and isinstance(fake.stride(axis), int):
                    assert size == result.shape[axis] and (size == 1 or fake.stride(axis) == result.stride(axis)), node
        return result


def unused(graph):
    return {node for node in graph.nodes if node.op == "call_function" and not node.users}


def compiled(function, **settings):
    """`function` with the patterns applied and without Inductor, and the list that collects each graph's matches."""
    counts = []

    def backend(module, inputs):
        fuse_sites(module.graph)
        module.recompile()
        module = traced(module, inputs)
        shapes = torch._guards.TracingContext.get().fake_mode.shape_env
        guards, unused_before = len(shapes.guards), unused(module.graph)
        counts.append(dict(fuse(module.graph)))
        module.graph.lint()
        assert len(shapes.guards) == guards
        assert unused(module.graph) <= unused_before
        return lambda *arguments: Checked(module).run(*arguments)

    return torch.compile(function, backend=backend, fullgraph=True, **settings), counts


@torch.no_grad()
def matches(body, dtype=torch.float32, **settings):
    """Runs `body(layer, x, y)` with and without fusion, compares results and inputs, and returns the matches."""
    # Float activations, so that no rounding hides a small mistake or magnifies a last bit.
    layer = qpass.quantize(nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False)).to(dtype), "w8a16")
    inputs = [(2 * torch.randn(3, 5, WIDTH) + 0.5).to(dtype) for _ in range(2)]
    copies = [tensor.clone() for tensor in inputs]
    function, counts = compiled(lambda x, y: body(layer, x, y), **settings)
    actual, expected = function(*inputs), body(layer, *copies)
    assert (actual.shape, actual.dtype, actual.stride()) == (expected.shape, expected.dtype, expected.stride())
    assert relative_error(actual, expected) < (0.01 if dtype == torch.bfloat16 else 2e-6)
    assert all(map(torch.equal, inputs, copies))
    return counts[0]


NORMS = {
    "llama": (lambda: LlamaRMSNorm(WIDTH, 0.1), "rms_norm"),
    "t5": (lambda: T5LayerNorm(WIDTH, 0.1), "rms_norm"),
    "gemma": (lambda: Gemma3RMSNorm(WIDTH, 0.1), "rms_norm"),
    "torch_rms": (lambda: nn.RMSNorm(WIDTH), "rms_norm"),
    "bare_rms": (lambda: nn.RMSNorm(WIDTH, 0.1, elementwise_affine=False), "rms_norm"),
    "layer": (lambda: nn.LayerNorm(WIDTH, 0.1), "layer_norm"),
    "bare_layer": (lambda: nn.LayerNorm(WIDTH, elementwise_affine=False), "layer_norm"),
    "written_out_layer": (lambda: OwnNorm(WIDTH), "layer_norm"),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", NORMS)
def test_norms(kind, dtype):
    make, name = NORMS[kind]
    norm = randomized(make()).to(dtype)
    assert matches(lambda layer, x, y: layer(norm(x)), dtype) == {name: 1}


ACTIVATIONS = {
    "silu": F.silu,
    "written_out_silu": lambda x: x * x.sigmoid(),
    "gelu": F.gelu,
    "gelu_tanh": nn.GELU("tanh"),
    "gelu_new": NewGELUActivation(),
    "gelu_fast": FastGELUActivation(),
    "relu": F.relu,
}


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(kind):
    def body(layer, x, y):
        gate, up = torch.cat([layer(ACTIVATIONS[kind](x)), y], -1).chunk(2, -1)
        return layer(up.contiguous() * ACTIVATIONS[kind](gate.contiguous()))

    assert matches(body) == {"activation": 1, "gated_activation": 1}


def flat(layer, x):
    """As GPT-2 calls a layer."""
    return F.dropout(layer(x.view(-1, x.shape[-1])).view(*x.shape[:-1], -1), 0.5, training=False)


ROW = torch.linspace(-1, 2, WIDTH)
FUSING = {
    "bias": (lambda f, x, y: f(x) + ROW, ["bias"]),
    "residual": (lambda f, x, y: y + f(x), ["residual"]),
    "strided_residual": (lambda f, x, y: f(x) + y[:1].expand_as(y), ["residual"]),
    "one_residual_of_two": (lambda f, x, y: f(x) + y + x, ["residual"]),
    "in_place": (lambda f, x, y: f(F.relu(x * 2, inplace=True)).add_(y), ["activation", "residual"]),
    "all": (lambda f, x, y: x + (f(F.silu(x) * y) + ROW), ["gated_activation", "bias", "residual"]),
    "views": (lambda f, x, y: flat(f, x) + y, ["residual"]),
    "views_and_norm": (lambda f, x, y: flat(f, F.layer_norm(x, [WIDTH], ROW, ROW)) + y, ["layer_norm", "residual"]),
    "views_and_gate": (
        lambda f, x, y: f(F.silu(x) * y).view(-1, WIDTH) + y.view(-1, WIDTH),
        ["gated_activation", "residual"],
    ),
    "a_write_elsewhere": (lambda f, x, y: [f(x), (y * 2).add_(1)][0] + y, ["residual"]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("case", FUSING)
def test_what_surrounds_a_product(case, dynamic):
    body, names = FUSING[case]
    torch._dynamo.mark_static(ROW)
    assert matches(body, dynamic=dynamic) == dict.fromkeys(names, 1)


def rms(x, axis=-1, power=2, epsilon=0.1, of=None):
    return x * torch.rsqrt((x if of is None else of).pow(power).mean(axis, keepdim=True) + epsilon)


def used_twice(layer, x, y):
    normed = rms(x)
    return layer(normed) * normed


def written_between(first, second):
    def body(layer, x, y):
        x = x * 2
        early = first(layer, x)
        x[0].add_(1)
        return second(layer, early, y)

    return body


NEAR_MISSES = {
    "another_axis": lambda f, x, y: f(rms(x, axis=1)),
    "another_power": lambda f, x, y: f(rms(x, power=4)),
    "another_tensors_size": lambda f, x, y: f(rms(x, of=y)),
    "tensor_epsilon": lambda f, x, y: f(rms(x, epsilon=y.abs())),
    "norm_of_each_head": lambda f, x, y: f(rms(x.view(3, 5, 2, -1)).view(3, 5, -1)),
    "norm_of_two_axes": lambda f, x, y: f(F.layer_norm(x, x.shape[1:])),
    "gain_for_each_row": lambda f, x, y: f(rms(x) * y[..., :1]),
    "norm_used_twice": used_twice,
    "statistics_used": lambda f, x, y: f((parts := torch.native_layer_norm(x, [WIDTH], None, None, 0.1))[0]) * parts[1],
    "coarser_cast": lambda f, x, y: f(rms(x).bfloat16().float()),
    "wider_input": lambda f, x, y: f(rms(x.double()).float()),
    "broadcast_gate": lambda f, x, y: f(F.silu(x) * y[:1]),
    "squared_activation": lambda f, x, y: f((active := F.relu(x)) * active),
    "another_gelu": lambda f, x, y: f(0.5 * x * (1 + torch.tanh(0.8 * (x + 0.044715 * x.pow(3))))),
    "activation_of_the_callers_tensor": lambda f, x, y: f(x.relu_()),
    "activation_of_a_view": lambda f, x, y: f((both := x * 2)[0].relu_()) * both,
    "gate_written_by_activation": lambda f, x, y: f((both := x * 2).relu_() * both),
    "write_before_product": written_between(lambda f, x: F.silu(x), lambda f, early, y: f(early)),
    "write_before_sum": written_between(lambda f, x: f(x), lambda f, early, y: early + y),
    "broadcast_residual": lambda f, x, y: f(x) + y[0],
    "broadcast_product": lambda f, x, y: f(x[:1]) + y,
    "scaled_residual": lambda f, x, y: torch.add(f(x), y, alpha=2),
    "wider_residual": lambda f, x, y: f(x) + y.double(),
    "transposed_sum": lambda f, x, y: y.mT.contiguous().mT + f(x),
    "sum_into_the_callers_tensor": lambda f, x, y: y.add_(f(x)),
    "product_used_twice": lambda f, x, y: ((product := f(x)) + y) * product,
    "scalar": lambda f, x, y: f(x) + 1,
}


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_near_misses(case):
    assert matches(NEAR_MISSES[case]) == {}


GATED = {"rms_norm": 5, "gated_activation": 2, "residual": 4}
PLAIN = {"layer_norm": 5, "activation": 2, "residual": 4}
COUNTS = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "phi3"], GATED),
    **dict.fromkeys(["gpt2", "opt"], PLAIN),
    # Their norms follow the products.
    "gemma3": {"rms_norm": 5, "gated_activation": 2},
    "olmo2": {"rms_norm": 1, "gated_activation": 2},
    "bert": {"layer_norm": 2, "activation": 2, "residual": 4},
    "opt_post_norm": {"layer_norm": 1, "activation": 2, "residual": 5},
    # Attention and the MLP are parallel, so one sum has two products.
    "gpt_neox": {"layer_norm": 5, "activation": 2, "residual": 2},
    "phi": {"layer_norm": 3, "activation": 2, "residual": 2},
    "mixtral": {"rms_norm": 3, "residual": 2},
    "t5": {"rms_norm": 10, "activation": 4, "residual": 10},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family):
    q = qpass.quantize(tiny(family, use_cache=family != "t5"), "w8a16")
    expected = logits(q)
    q.forward, counts = compiled(q.forward)
    assert relative_error(logits(q), expected) < 1e-5
    assert counts == [COUNTS[family]]


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32)])
def test_one_graph_serves_every_shape(family, dtype):
    q = qpass.quantize(tiny(family).to(dtype))
    batches = [tokens(3, 7), tokens(5, 9)]
    expected = [logits(q, ids) for ids in batches]
    q.forward, counts = compiled(q.forward)
    torch._dynamo.mark_dynamic(batches[0], (0, 1))
    for ids, wanted in zip(batches, expected, strict=True):
        assert relative_error(logits(q, ids), wanted) < 0.03
    assert counts == [COUNTS[family]]


def test_a_mismatch_says_why():
    graph = fx.Graph()
    x, y = graph.placeholder("x"), graph.placeholder("y")
    relu = graph.call_function(aten.relu.default, (x,))
    total = graph.call_function(aten.add.Tensor, (y, relu))
    pattern = Op(aten.add.Tensor, Op(aten.relu.default, Capture("a")), Capture("b"), commutative=True)
    assert match(pattern, total).captures == {"a": x, "b": y}
    assert match(pattern, total, lambda found: "no").reason == "no"
    assert match(pattern, relu).reason == "relu_default is not aten.add.Tensor"
    graph.call_function(operator.neg, (relu,))
    assert match(pattern, total).reason == "relu_default is also used by neg"
