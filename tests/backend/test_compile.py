import pytest
import torch
from torch import nn

import qpass
from qpass.backend.fuse_sites import LINEAR, fuse_sites
from tests.models import FAMILIES, OwnTransformer, logits, mlp, randomized, relative_error, tiny, tokens


def fused(q):
    """Compiles with the fusion alone, without Inductor. Returns the list that collects each graph's product count."""
    products = []

    def backend(module, inputs):
        fuse_sites(module.graph)
        module.recompile()
        products.append(sum(node.target is LINEAR for node in module.graph.nodes))
        return module

    q.forward = torch.compile(q.forward, backend=backend, fullgraph=True)
    return products


# Four a layer, and the head. BERT and OPT-350m have more around those; experts have an operator of their own.
PRODUCTS = {**dict.fromkeys(FAMILIES, 9), "phi": 7, "bert": 10, "opt_post_norm": 11, "mixtral": 5, "t5": 22}


@pytest.mark.parametrize("family", FAMILIES)
def test_one_graph_with_one_product_a_site(family):
    # Under torch 2.11, building T5's cache breaks the float model's graph too.
    q = qpass.quantize(tiny(family, use_cache=family != "t5"))
    expected, products = logits(q), fused(q)
    assert relative_error(logits(q), expected) < 1e-6
    assert products == [PRODUCTS[family]]


@pytest.mark.parametrize("preset", ["w4a16", "w4a8", "w4a4"])
def test_packed_codes_fuse_too(preset):
    q = qpass.quantize(tiny("llama"), preset)
    expected, products = logits(q), fused(q)
    assert relative_error(logits(q), expected) < 1e-6
    assert products == [9]


def test_bare_parameters_and_multihead_attention_do_not_break_the_graph():
    q = qpass.quantize(randomized(OwnTransformer()), example_inputs=tokens())
    expected, products = logits(q), fused(q)
    assert torch.equal(logits(q), expected)
    assert products == [9]

    q, x = qpass.quantize(nn.TransformerDecoderLayer(64, 4, 128)), torch.randn(5, 2, 64)
    expected, products = q(x, 2 * x), fused(q)
    assert relative_error(q(x, 2 * x), expected) < 1e-6
    assert products == [7]


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 20, bias=False), nn.Linear(32, 12)

    def forward(self, x, overwrite=False):
        x = x.clone()
        first = self.a(x)
        if overwrite:
            nn.functional.leaky_relu(x[:, :16], 0.1, True)
        return torch.cat([first.view(-1), self.b(x).view(-1)])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("overwrite", "count"), [(False, 1), (True, 2)])
def test_layers_fuse_unless_their_input_changes_between_them(overwrite, count, mode):
    x = torch.randn(3, 32)
    q = qpass.quantize(Pair(), example_inputs=x)
    expected, products = q(x, overwrite), fused(q)
    with mode():
        assert torch.equal(q(x, overwrite), expected)
    assert products == [count]


def test_a_layer_under_no_grad_keeps_it_to_itself():
    class Half(Pair):
        def forward(self, x):
            with torch.no_grad():
                first = self.a(x)
            return first, self.b(x)

    x = torch.randn(3, 32, requires_grad=True)
    q = qpass.quantize(Half(), example_inputs=x)
    fused(q)
    assert [result.requires_grad for result in q(x)] == [False, True]


def test_the_backend_generates_what_eager_does():
    q = qpass.quantize(tiny("llama", num_hidden_layers=1))
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = torch.stack(q.generate(tokens(), **options).logits)
    q.forward = torch.compile(q.forward, backend="qpass", fullgraph=True)
    assert relative_error(torch.stack(q.generate(tokens(), **options).logits), expected) < 0.01


def test_a_model_with_nothing_to_quantize_compiles_with_a_warning():
    model, x = nn.Embedding(16, 16), torch.arange(4)
    with pytest.warns(UserWarning, match="compiled in float"), torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend="qpass")(x), model(x))


@pytest.mark.parametrize("how", ["forward", "method", "wrapper"])
def test_a_compiled_float_model_quantizes_to_a_copy_that_runs_its_own_weights(how):
    model = tiny("llama")
    expected = logits(qpass.quantize(model))
    if how == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    elif how == "method":
        model.compile(backend="eager")
    else:
        model = torch.compile(model, backend="eager")
    assert torch.equal(logits(qpass.quantize(model)), expected)


def test_a_forward_bound_to_the_original_is_refused():
    model = mlp(16, 16, 16)
    original = model[0].forward
    model[0].forward = lambda x: original(x)
    with pytest.raises(ValueError, match="own weights"):
        qpass.quantize(model, example_inputs=torch.randn(2, 16))
