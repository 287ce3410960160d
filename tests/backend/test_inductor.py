import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import compile_fx
from torch._inductor.utils import get_first_incompatible_cudagraph_node, run_and_get_code

import qpass
from qpass.backend.fuse_sites import fuse_sites
from qpass.backend.guards import fix_float_settings
from qpass.backend.inductor import with_inductor
from qpass.backend.patterns import FUSED_LINEAR
from tests.models import logits, relative_error, tiny, tokens

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def compiled(function, fuses=True, options=None, **settings):
    def backend(module, inputs):
        fix_float_settings(module.graph)
        fuse_sites(module.graph)
        module.recompile()
        return with_inductor(module, inputs, options or {}, fuses)

    return torch.compile(function, backend=backend, **{"fullgraph": True, **settings})


@pytest.fixture
def handed(monkeypatch):
    """Stops short of generating code. Collects each graph that Inductor would lower, with its settings."""
    graphs = []

    def keep(module, inputs, **settings):
        graphs.append((module, settings))
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    whole, ours = compile_fx.compile_fx, {"inner_compile": keep}
    monkeypatch.setattr(compile_fx, "compile_fx", lambda *given, **named: whole(*given, **ours | named))
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield graphs


def fused_products(module):
    return len(module.graph.find_nodes(op="call_function", target=FUSED_LINEAR))


def layer():
    return qpass.quantize(nn.Sequential(nn.Linear(32, 32)), "w8a16")


def decoding(q, device="cpu"):
    """A step over a static cache that holds a prompt."""
    cache = transformers.StaticCache(q.config, max_cache_len=24)
    logits(q, tokens().to(device), past_key_values=cache)
    return lambda ids: q(ids, past_key_values=cache).logits


@torch.no_grad()
def test_weights_and_a_static_cache_stay_static_inputs(handed):
    q, ids = qpass.quantize(tiny("llama", num_hidden_layers=1), "w8a16"), tokens(length=1)
    for fuses in (False, True):
        torch.compiler.reset()
        step, eager = compiled(decoding(q), fuses, {"triton.cudagraphs": True}), decoding(q)
        for _ in range(2):
            assert relative_error(step(ids), eager(ids)) < 1e-5
    (_, plain), (module, fused) = handed
    assert fused_products(module) == 5
    assert fused["cudagraphs"] and get_first_incompatible_cudagraph_node(module) is None
    assert fused["static_input_idxs"] == plain["static_input_idxs"]
    assert len(fused["static_input_idxs"]) == len(module.graph.find_nodes(op="placeholder")) - 1  # All but `ids`.


def test_experts_are_kept_out_of_cuda_graphs(handed):
    q = qpass.quantize(tiny("mixtral", num_hidden_layers=1))
    q.forward = compiled(q.forward)
    logits(q)
    unsafe = torch._inductor.utils.is_cudagraph_unsafe_fx_node
    ours = {node.target.name(): unsafe(node) for node in handed[0][0].graph.nodes if "qpass" in str(node.target)}
    assert ours.pop("qpass::expert_linear") and not any(ours.values())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_one_graph_serves_every_shape(handed, family):
    q, batches = qpass.quantize(tiny(family, num_hidden_layers=1), "w8a16"), [tokens(3, 7), tokens(5, 9)]
    expected = [logits(q, ids) for ids in batches]
    q.forward = compiled(q.forward, dynamic=True)
    for ids, wanted in zip(batches, expected, strict=True):
        assert relative_error(logits(q, ids), wanted) < 1e-5
    assert [fused_products(module) for module, _ in handed] == [5]


def test_regions_without_gradients_or_autocast_stay_so(handed):
    first, weight, x = layer(), nn.Parameter(torch.randn(32, 32)), torch.randn(4, 32).bfloat16()

    @torch.no_grad()
    def function(x):
        hidden = first(F.relu(x))
        with torch.autocast("cpu", enabled=False):
            return hidden.float() @ weight

    with torch.autocast("cpu"):
        result, expected = compiled(function)(x), function(x)
    assert (result.dtype, result.requires_grad, fused_products(handed[0][0])) == (torch.float32, False, 1)
    assert relative_error(result, expected) < 1e-5


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Inductor itself loses the switch in torch 2.11")
def test_a_graph_that_leaves_gradients_off_still_does(handed):
    first = layer()

    def function(x):
        torch.set_grad_enabled(False)
        return first(x) + x

    with torch.enable_grad():
        compiled(function)(torch.randn(4, 32))
        assert not torch.is_grad_enabled()


@torch.no_grad()
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_branches_and_sizes_that_depend_on_values(handed):
    first = layer()

    def function(x):
        x = torch.cond(x.sum() > 0, lambda x: x * torch.tensor(2.0), torch.cos, (x,))
        chosen = x[x[:, 0] > 0]
        return first(F.silu(chosen)) + chosen

    fast = compiled(function)
    for x in (torch.randn(9, 32) + 1, torch.randn(9, 32) - 1):
        torch.testing.assert_close(fast(x), function(x))
    assert [fused_products(module) for module, _ in handed] == [1]


@torch.no_grad()
def test_generated_code_copies_no_half_and_is_cached_with_its_constants():
    first = layer()

    def function(x, constant):
        gate, up = x.chunk(2, -1)
        return first(F.silu(gate.contiguous()) * up.contiguous()), torch.tensor([constant, 1.0])

    x = torch.randn(4, 64)
    for constant in (2.0, 3.0):
        torch.compiler.reset()
        result, (code,) = run_and_get_code(compiled(function), x, constant)
        torch.testing.assert_close(result, function(x, constant))
        assert "reinterpret_tensor(arg0_1, (4, 32), (64, 1), 32)" in code


@needs_gpu
@torch.no_grad()
@pytest.mark.parametrize("preset", ["w8a8", "w4a16"])
def test_decoding_replays_a_cuda_graph(preset):
    q = qpass.quantize(tiny("llama"), preset).cuda()
    skips = counters["inductor"]["cudagraph_skips"]
    step, eager = compiled(decoding(q, "cuda"), options={"triton.cudagraphs": True}), decoding(q, "cuda")
    for ids in tokens(length=6, seed=1).cuda().split(1, -1):
        assert relative_error(step(ids.contiguous()), eager(ids)) < 0.02
    assert counters["inductor"]["cudagraph_skips"] == skips
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).roots
