import pytest
import torch
import torch.nn.functional as F

import qpass
from tests.models import OwnTransformer, logits, mlp, text_batches, tiny, tokens


def test_figures_agree_with_torch_and_transformers():
    model, ids = tiny("llama"), tokens(30, 20)
    other = tiny("llama", initializer_range=0.03)
    result = qpass.evaluate(other, reference=model, data=ids.split(17))
    ours, theirs = (logits(each, ids)[:, :-1].flatten(0, 1).log_softmax(-1) for each in (other, model))
    assert result.positions == 30 * 19
    assert result.perplexity == pytest.approx(other(ids, labels=ids).loss.exp().item(), rel=1e-5)
    assert result.reference_perplexity == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=1e-5)
    assert result.kl == pytest.approx(F.kl_div(ours, theirs, reduction="batchmean", log_target=True).item(), rel=1e-3)
    assert result.top1 == pytest.approx((ours.argmax(-1) == theirs.argmax(-1)).float().mean().item())


def test_a_model_against_itself_loses_nothing_and_keeps_its_mode():
    model = tiny("gpt2").train()
    result = qpass.evaluate(model, reference=model, data=text_batches(1))
    assert (result.kl, result.top1, model.training) == (0, 1, True)


def test_padding_is_not_scored():
    model, ids = tiny("gpt2"), tokens(2, 10)
    mask = (torch.arange(10) >= torch.tensor([[0], [4]])).long()
    padded = qpass.evaluate(model, data=[{"input_ids": ids, "attention_mask": mask}])
    assert padded == qpass.evaluate(model, data=[ids[:1], ids[1:, 4:]])


def test_an_encoder_decoder_is_scored_on_its_labels():
    model, batch = tiny("t5"), {"input_ids": tokens(2, 9), "labels": tokens(2, 6, seed=1)}
    batch["labels"][1, 4:] = -100
    assert qpass.evaluate(model, data=[batch]).perplexity == pytest.approx(model(**batch).loss.exp().item(), rel=1e-4)


def test_a_plain_language_model_has_a_perplexity():
    model, ids = OwnTransformer(), tokens()
    expected = F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp().item()
    assert qpass.evaluate(model, data=[ids]).perplexity == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("model", "batch"), [(mlp(16, 5), torch.randn(24, 16)), (tiny("bert"), tokens())])
def test_other_models_have_no_perplexity(model, batch):
    result = qpass.evaluate(qpass.quantize(model), reference=model, data=[batch])
    assert result.perplexity is None and result.positions == 24 and 0 <= result.kl < 1e-3
    with pytest.raises(ValueError, match="reference="):
        qpass.evaluate(model, data=[batch])
