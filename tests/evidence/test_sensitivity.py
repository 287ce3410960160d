import pytest
import torch

import qpass
from tests.models import logits, mlp, text_batches, tiny

RECIPE = qpass.Recipe(5, group_size=32, symmetric=False, smoothing=None, rounding="nearest")


def test_the_sweeps_agree_with_models_quantized_one_site_at_a_time():
    model, data = tiny("qwen2", num_hidden_layers=1), text_batches(2)
    q = qpass.quantize(model, RECIPE)
    sites, whole = qpass.sensitivity(q, model, data=data, exact=True).sites, qpass.evaluate(q, model, data=data).kl
    assert [site.alone for site in sites.values()] == sorted((site.alone for site in sites.values()), reverse=True)
    for site in sites.values():
        others = [layer for other in sites.values() if other is not site for layer in other.layers]
        alone, rest = (
            qpass.evaluate(qpass.quantize(model, RECIPE, skip=s), model, data=data).kl for s in (others, site.layers)
        )
        assert (site.alone, site.restored) == pytest.approx((alone, whole - rest), abs=0.002 * whole)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "t5", "mixtral"])
def test_the_estimate_is_near_the_sweep(family):
    model = tiny(family, initializer_range=0.08, **{"num_experts_per_tok": 4} if family == "mixtral" else {})
    result = qpass.sensitivity(qpass.quantize(model, "w4a8"), model, data=text_batches(2, 16, 12), exact="float")
    worst = [result.sites[name] for name in result.worst(6)]
    assert all(0.5 < site.estimate / site.alone < 1.5 and site.restored is None for site in worst)
    assert result.found(5) >= 4 and worst[0].name in str(result).splitlines()[1]


def test_it_leaves_the_model_as_it_was_in_any_grad_mode():
    model, data = mlp(32, 32, 1).train(), [torch.randn(200, 32)]
    q = qpass.quantize(model, "w4a16").train()
    before = logits(q, data[0])
    with torch.inference_mode():
        result = qpass.sensitivity(q, model, data=data, exact="float")
    assert all(site.estimate == pytest.approx(site.alone, rel=0.1) for site in result.sites.values())
    assert q.training and torch.equal(logits(q, data[0]), before)
    assert all(parameter.grad is None for parameter in (*q.parameters(), *model.parameters()))


def test_a_float_model_is_refused():
    with pytest.raises(ValueError, match=r"qpass\.quantize"):
        qpass.sensitivity(tiny("llama"), tiny("llama"), data=text_batches(1))
