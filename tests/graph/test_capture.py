import pytest
import torch
from torch import nn

from qpass.graph.adapter import Adapter, Call
from qpass.graph.capture import capture, capture_all
from qpass.graph.replay import float_step, replay
from tests.models import FAMILIES, logits, tiny, tokens


def replayed(trace, call):
    """The model's first output."""
    results, output = [], trace.graph.output_node()
    with trace.graph.inserting_before(output):
        end = trace.graph.call_function(results.append, (output.args[0][0],))
    with torch.no_grad():
        list(replay(trace, float_step(call, None), end))
    trace.graph.erase_node(end)
    return results[0]


class Running(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_replay_gives_the_models_own_result(family):
    model = tiny(family)
    extra = ("decoder_input_ids",) if family == "t5" else ()
    calls = [Call((ids,), dict.fromkeys(extra, ids)) for ids in (tokens(seed=1), tokens(seed=2))]
    traced = capture_all(model, calls, Adapter())
    for trace, call in traced:
        trace.graph.lint()
        torch.testing.assert_close(replayed(trace, call), logits(model, call.args[0]))


def test_batches_of_one_shape_share_a_trace():
    calls = [Call((ids,), {}) for ids in (tokens(seed=1), tokens(seed=2), tokens(length=5))]
    first, second, shorter = (trace for trace, _ in capture_all(tiny("llama"), calls, Adapter()))
    assert first is second is not shorter


def write_through_a_view(x):
    held = torch.zeros(4)
    held[:2] = x[:2]
    return x if held.sum() > 0 else -x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.max().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x * len(x[x > 0]),
        lambda x: x * len(torch.where(x > 0)[0]),
        lambda x: x * len(x.relu().unique()),
        lambda x: x + torch.tensor([1.0]).add_(1),
        write_through_a_view,
    ],
)
def test_a_trace_is_shared_only_if_it_serves_other_values(function):
    calls = [Call((x,), {}) for x in (torch.tensor([1.0, 2, 3, 4]), torch.tensor([-5.0, -6, 1, -7]))]
    for trace, call in capture_all(Running(function), calls, Adapter()):
        assert torch.equal(replayed(trace, call), function(*call.args))


def test_capturing_leaves_no_hook_behind():
    model = tiny("llama")
    capture(model, Call((tokens(),), {}), Adapter())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
