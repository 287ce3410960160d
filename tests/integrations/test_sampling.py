import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import qpass
from qpass.integrations import adapter_for
from tests.models import VOCABULARY, logits, mlp, relative_error, tiny


def chat_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "w7 w8 w9 {% for turn in messages %}{{ turn.content }} w2 {% endfor %}"
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def own_rows(model, tokenizer=None):
    return torch.cat([call.kwargs["input_ids"] for call in adapter_for(model).own_samples(model, tokenizer)])


def test_some_rows_open_a_chat_and_all_run_past_an_end_of_text():
    rows = own_rows(tiny("llama"), chat_tokenizer())
    assert rows.shape == (32, 62) and len(rows.unique(dim=0)) == 32
    assert (rows[:, :3] == torch.tensor([7, 8, 9])).all(1).sum() == 8
    assert (rows[:, :-1] == 2).any() and (rows == 0).float().mean() < 0.05


def test_tokens_follow_the_models_own_distribution_whatever_its_settings():
    model = tiny("llama", initializer_range=0.2)
    model.generation_config.update(do_sample=True, top_k=2, repetition_penalty=1.5)
    rows = own_rows(model)
    logs = logits(model, rows)[:, :-1].log_softmax(-1)
    surprise, entropy = -logs.gather(2, rows[:, 1:, None]).mean(), -(logs.exp() * logs).sum(-1).mean()
    assert surprise.item() == pytest.approx(entropy.item(), abs=0.1)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_own_text_beats_rounding_to_nearest_and_changes_nothing_of_the_callers(family):
    model = tiny(family).train()
    settings, random_state = model.generation_config.to_dict(), torch.get_rng_state()
    q = qpass.quantize(model, "w4a16", calibration="self")
    assert model.generation_config.to_dict() == q.generation_config.to_dict() == settings
    assert model.training and torch.equal(torch.get_rng_state(), random_state)
    nearest = qpass.quantize(model, qpass.Recipe(4, "float", group_size=32, symmetric=False, rounding="nearest"))
    expected = logits(model.eval())
    assert relative_error(logits(q), expected) < 0.9 * relative_error(logits(nearest), expected)


@pytest.mark.parametrize("make", [lambda: mlp(16, 16), lambda: tiny("bert"), lambda: tiny("t5")])
def test_a_model_that_cannot_write_is_refused(make):
    with pytest.raises(ValueError, match="decoder-only language model"):
        qpass.quantize(make(), "w4a16", calibration="self")
