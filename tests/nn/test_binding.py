"""Quantized weights inside code that was written for float ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qpass
from tests.models import logits, mlp, randomized, relative_error, text_batches, tiny, tokens


class OperatorCalls(TorchDispatchMode):
    """Counts qpass's operators. A `weight_rows` call that is no embedding lookup means a weight was made float."""

    def __enter__(self):
        self.names = []
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "qpass":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def operators_of(run):
    with torch.no_grad(), OperatorCalls() as calls:
        run()
    return {name: calls.names.count(name) for name in calls.names}


def test_t5_reads_its_weights_dtype_and_generates():
    model = tiny("t5")
    q = qpass.quantize(model)
    assert q.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert operators_of(lambda: logits(q)) == {"linear": 33, "weight_rows": 2}
    assert q.generate(tokens(), max_new_tokens=4, min_new_tokens=4).shape == (2, 5)
    assert relative_error(logits(q.bfloat16()), logits(model)) < 0.08


def test_a_layer_kept_in_float32_in_a_half_model_still_gives_float32():
    q = qpass.quantize(nn.Linear(32, 32))
    assert q(torch.full((1, 32), 60_000.0).half()).dtype == torch.float32


@pytest.mark.parametrize("with_example", [False, True])
@pytest.mark.parametrize(("width", "kdim"), [(64, None), (100, None), (64, 48)])
def test_multihead_attention_runs_on_codes(width, kdim, with_example):
    model = randomized(nn.MultiheadAttention(width, 4, kdim=kdim, vdim=kdim, batch_first=True))
    x, memory, other = torch.randn(2, 5, width), torch.randn(2, 7, kdim or width), torch.randn(2, 7, kdim or width)
    q = qpass.quantize(model, example_inputs=(x, memory, memory) if with_example else None)
    assert all(parameter.ndim == 1 for parameter in q.parameters())
    for inputs in [(x, memory, memory), (x, memory, other), *([] if kdim else [(x, x, x)])]:
        assert set(operators_of(lambda inputs=inputs: q(*inputs))) == {"linear"}
        with torch.no_grad():
            assert relative_error(q(*inputs)[0], model(*inputs)[0]) < 0.02


def test_torchs_transformer_encoder_leaves_its_float_fast_path():
    model = randomized(nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2))
    x = torch.randn(2, 9, 64)
    q = qpass.quantize(model, calibration=[torch.randn(8, 20, 64)])
    assert operators_of(lambda: q(x)) == {"linear": 8}
    with torch.no_grad():
        assert relative_error(q(x), model(x)) < 0.02


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("quantized_as", ["eager", "grouped_mm", "batched_mm"])
def test_stacked_experts_run_on_codes(quantized_as, implementation):
    model = tiny("mixtral", experts_implementation=quantized_as)
    q = qpass.quantize(model, calibration=text_batches(2))
    q.set_experts_implementation(implementation)
    layers = qpass.summary(q).layers
    assert layers["model.layers.0.mlp.experts.gate_up_proj"].format == "w8a8"
    assert "router" in layers["model.layers.0.mlp.gate"].remarks[0]
    assert "weight_rows" not in operators_of(lambda: logits(q))
    assert relative_error(logits(q), logits(model)) < 0.04


def test_each_expert_gets_its_own_matrix():
    experts = tiny("mixtral").model.layers[0].mlp.experts
    q = qpass.quantize(tiny("mixtral")).model.layers[0].mlp.experts
    inputs = torch.randn(9, 64), torch.randint(4, (9, 1)), torch.ones(9, 1)
    with torch.no_grad():
        assert relative_error(q(*inputs), experts(*inputs)) < 0.03


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: F.linear(x, w),
        lambda w, x: x @ w.T,
        lambda w, x: torch.matmul(x, w.t()),
        lambda w, x: w @ x.T,
        lambda w, x: F.linear(x, w[5:21]),
        lambda w, x: F.linear(x, w.chunk(3)[2]),
        lambda w, x: F.linear(x.float(), w.float()),
        lambda w, x: F.linear(x, w.to(x.dtype).contiguous().detach()),
        lambda w, x: torch.addmm(torch.ones(4, 40), x, w.transpose(0, 1)),
    ],
)
def test_ways_to_spell_a_product(use):
    model, x = nn.Linear(32, 40), torch.randn(4, 32)
    weight = qpass.quantize(model).weight
    assert operators_of(lambda: use(weight, x)) == {"linear": 1}
    assert relative_error(use(weight, x), use(model.weight, x)) < 0.02


@pytest.mark.parametrize(
    "use",
    [lambda w: w.norm(dim=1), lambda w: 2 * w + 1, lambda w: torch.cat([w, w]), lambda w: w[:, 3], lambda w: w.data[2]],
)
def test_any_other_use_sees_the_float_values(use):
    model = nn.Linear(32, 40)
    assert relative_error(use(qpass.quantize(model).weight), use(model.weight)) < 0.02


def test_writing_to_a_weight_fails_loudly():
    layer = qpass.quantize(nn.Linear(32, 32))
    with pytest.raises(AttributeError, match="in place"):
        layer.weight.data.mul_(2)
    with pytest.raises(AttributeError):
        layer.weight.data += 1
    with pytest.raises(TypeError, match="in place"):
        torch.relu_(layer.weight)


def test_a_wrong_input_is_refused_before_the_kernel_reads_it():
    q = qpass.quantize(mlp(32, 16))
    with pytest.raises(ValueError, match="32 input channels"):
        q(torch.randn(2, 31))
    with pytest.raises(TypeError, match="floating-point"):
        q(torch.ones(2, 32, dtype=torch.long))
    with pytest.raises(IndexError):
        qpass.quantize(tiny("llama"))(torch.tensor([[96]]))


def test_gradients_reach_the_input_and_the_bias():
    model = nn.Linear(48, 32)
    q = qpass.quantize(model)
    x = torch.randn(5, 48, requires_grad=True)
    ours, theirs = (torch.autograd.grad(m(x).square().sum(), (x, m.bias)) for m in (q, model))
    assert all(relative_error(*pair) < 0.03 for pair in zip(ours, theirs, strict=True))


def test_operators_pass_torchs_own_checks():
    weight = qpass.quantize(nn.Linear(40, 24)).weight
    site = 0, 24, *weight.store.operands()
    torch.library.opcheck(torch.ops.qpass.linear, (torch.randn(3, 40, requires_grad=True), torch.randn(24), *site))
    torch.library.opcheck(torch.ops.qpass.weight_rows, (torch.tensor([[1, 5]]), *site))
    torch.library.opcheck(torch.ops.qpass.expert_linear, (torch.randn(3, 40), torch.tensor([1, 0, 1]), 12, *site))


def test_autocast_gives_its_dtype():
    model = tiny("llama")
    q = qpass.quantize(model)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        ours, theirs = logits(q), logits(model)
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert relative_error(ours, theirs) < 0.03


def test_experts_are_indexed_as_a_tensor_is():
    experts = qpass.quantize(tiny("mixtral")).model.layers[0].mlp.experts.down_proj
    x, chosen = torch.randn(2, 128, 3), torch.tensor([-1, 1])
    assert relative_error(torch.bmm(experts[chosen], x), experts.dequantize()[chosen] @ x) < 0.02
    with pytest.raises(IndexError):
        torch.bmm(experts[chosen + 3], x)


def test_an_encoder_with_a_float_first_layer_takes_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 9, 64), torch.arange(9) >= torch.tensor([[6], [9]])
    with torch.no_grad():
        results = [each(x, src_key_padding_mask=padding) for each in (qpass.quantize(model, skip=["layers.0"]), model)]
    assert relative_error(results[0][~padding], results[1][~padding]) < 0.02
