import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpass
from qpass.integrations import logits as streaming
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


def test_slices_and_positions_are_the_scores_of_their_own_data():
    model, other = tiny("llama"), tiny("llama", initializer_range=0.03)
    data = {"short": [tokens(3, 20)], "long": [tokens(2, 60, seed=1)]}
    result = qpass.evaluate(other, reference=model, data=data)
    for name, own in data.items():
        assert result.slices[name].kl == pytest.approx(qpass.evaluate(other, reference=model, data=own).kl)
    ours, theirs = (logits(each, data["long"][0])[:, 32:-1].log_softmax(-1) for each in (other, model))
    late = result.by_position["32-63"]
    assert late.positions == 2 * 27 and sum(band.positions for band in result.by_position.values()) == result.positions
    assert late.kl == pytest.approx((theirs.exp() * (theirs - ours)).sum(-1).mean().item(), rel=1e-4)
    assert "slice long" in str(result) and json.dumps(result.to_dict(), allow_nan=False)


def test_intervals_cover_the_truth_as_often_as_they_say():
    model, other = tiny("llama"), tiny("llama", initializer_range=0.03)
    truth = qpass.evaluate(other, reference=model, data=[tokens(3000, 6, seed=999)]).kl
    intervals = [qpass.evaluate(other, model, data=[tokens(16, 6, seed)]).intervals["kl"] for seed in range(100)]
    assert 88 <= sum(low <= truth <= high for low, high in intervals) <= 99


class Given(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.columns = columns

    def forward(self, x):
        return x[:, self.columns]


def test_a_classifier_has_accuracy_flips_and_calibration():
    # The chance of class 1, by the model and by its reference; then the label.
    cases = torch.tensor([[0.9, 0.9, 1], [0.9, 0.9, 1], [0.9, 0.3, 0], [0.3, 0.9, 1], [0.3, 0.9, 0], [0.3, 0.3, 0]])
    x = torch.stack([1 - cases[:, 0], cases[:, 0], 1 - cases[:, 1], cases[:, 1]], 1).log()
    result = qpass.evaluate(Given([0, 1]), reference=Given([2, 3]), data=[(x, cases[:, 2].long())])
    assert (result.flips, result.right_to_wrong, result.wrong_to_right) == (3, 2, 1)
    assert (result.accuracy, result.reference_accuracy) == pytest.approx((4 / 6, 5 / 6))
    assert result.ece == pytest.approx((abs(0.9 - 2 / 3) + abs(0.7 - 2 / 3)) / 2)
    assert result.reference_ece == pytest.approx((4 * abs(0.9 - 3 / 4) + 2 * abs(0.7 - 1)) / 6)
    assert qpass.evaluate(Given([0, 1]), data=[(x, cases[:, 2].long())]).accuracy == result.accuracy
    with pytest.raises(ValueError, match="label 2"):
        qpass.evaluate(Given([0, 1]), data=[(x, cases[:, 2].long() + 1)])


@pytest.mark.parametrize("columns", [0, [0]])
def test_a_lone_output_is_not_always_perfect(columns):
    x = torch.tensor([[1.0, 3.0], [1.0, -1.0]])
    result = qpass.evaluate(Given(columns), reference=Given([1]), data=[x])
    assert (result.kl, result.top1) == (2, 0.5)


def test_a_metric_is_compared_case_by_case_and_has_the_float_noise():
    model, x = mlp(16, 32, 5), torch.randn(200, 16)
    q = qpass.quantize(model, "w4a16")
    metrics = {"first": lambda each: each(x)[:, 0].numpy(), "constant": lambda each: 3}
    result = qpass.evaluate(q, reference=model, metrics=metrics, noise=True)
    change, score = (logits(q, x) - logits(model, x))[:, 0], result.metrics["first"]
    assert (score.change, score.trials) == (pytest.approx(change.mean().item(), abs=1e-6), 200)
    assert score.interval.high - score.interval.low == pytest.approx(
        2 * 1.97 * change.std().item() / 200**0.5, rel=0.15
    )
    assert result.metrics["constant"].change == 0 and 0 < abs(result.noise.metrics["first"].change) < 1e-2
    with pytest.raises(TypeError, match="'text'"):
        qpass.evaluate(q, metrics={"text": lambda each: "good"})


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_noise_is_that_of_a_bfloat16_checkpoint(family, tmp_path):
    model, data = tiny(family), text_batches(2)
    model.save_pretrained(tmp_path)
    narrow = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    expected = qpass.evaluate(narrow, reference=model, data=data).kl
    assert qpass.evaluate(model, reference=model, data=data, noise=True).noise.kl == pytest.approx(expected, rel=0.05)
    assert model.dtype == torch.float32


@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_long_texts_never_have_all_their_logits_at_once(family, monkeypatch):
    capping = {"final_logit_softcapping": 0.5} if family == "gemma3" else {}
    model, data = tiny(family, **capping), [tokens(10, 50)]
    q = qpass.quantize(model, "w4a8")
    whole = qpass.evaluate(q, reference=model, data=data, isolate=True)
    monkeypatch.setattr(streaming, "_LOGITS_AT_ONCE", 1)
    sizes = []
    with model.lm_head.register_forward_hook(lambda _, __, output: sizes.append(output[..., 0].numel())):
        parted = qpass.evaluate(q, reference=model, data=data, isolate=True)
    assert max(sizes) == 128
    assert (parted.kl, parted.perplexity) == pytest.approx((whole.kl, whole.perplexity), rel=1e-3)
    assert parted.isolation["weights"].kl == pytest.approx(whole.isolation["weights"].kl, rel=1e-3)


def test_overlap_with_calibration_is_refused_unless_allowed():
    model, data = tiny("llama"), text_batches()
    q = qpass.quantize(model, calibration=data)
    with pytest.raises(ValueError, match="overlap"):
        qpass.evaluate(q, reference=model, data=[tokens(), data[2][1:2]])
    assert qpass.evaluate(q, reference=model, data=data, allow_overlap=True).kl < 1e-4


def test_a_withheld_label_leaves_out_its_row_alone():
    x = torch.tensor([[1.0], [1.0], [-1.0], [1.0]])
    for labels, accuracy in (([-1, 1, 0, 0], 2 / 3), ([1.0, 1.0, 0.0, 0.0], 3 / 4)):
        assert qpass.evaluate(Given([0]), data=[(x, torch.tensor(labels))]).accuracy == pytest.approx(accuracy)


class OnAGraph(nn.Linear):
    def forward(self, edges, x):
        return edges @ super().forward(x)


def test_a_shared_graph_or_a_few_like_flags_are_no_overlap():
    graphs = [[(torch.eye(5), torch.randn(4, 5, 16))] for _ in range(2)]
    flags = [[torch.randint(2, (200, 10)).float()] for _ in range(2)]
    for model, (seen, unseen) in ((OnAGraph(16, 8), graphs), (mlp(10, 4), flags)):
        q = qpass.quantize(model, calibration=seen)
        assert qpass.evaluate(q, model, data=unseen).kl < 1e-3
        with pytest.raises(ValueError, match="overlap"):
            qpass.evaluate(q, model, data=seen)
