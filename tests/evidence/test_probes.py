import itertools
import json
import re

import pytest
import torch
from torch import nn

from qpass.evidence.probes import Probe, generation, probes_from, run_probe
from qpass.evidence.probes.probe import KINDS
from qpass.evidence.probes.prompts import trials_of
from tests.models import tiny
from tests.tokenizer import tiny_tokenizer

CHAT, PLAIN = tiny_tokenizer(), tiny_tokenizer(template=None, adds_bos=True)


class Scripted(nn.Module):
    """Continues each prompt as a function of its text says."""

    def __init__(self, reply):
        super().__init__()
        self.reply, self.prompts, self.shapes = reply, [], []

    def generate(self, input_ids, attention_mask, max_new_tokens, **settings):
        assert attention_mask[:, -1].all()
        prompts = [CHAT.decode(row[mask == 1]) for row, mask in zip(input_ids, attention_mask, strict=True)]
        self.prompts += prompts
        self.shapes.append(input_ids.shape)
        replies = [torch.tensor(CHAT(self.reply(prompt) + "</s>")["input_ids"][:max_new_tokens]) for prompt in prompts]
        return torch.cat([input_ids, nn.utils.rnn.pad_sequence(replies, batch_first=True)], 1)


def solve(prompt):
    if found := re.search(r"(\d+) \+ (\d+) =$", prompt):
        return f" {int(found[1]) + int(found[2])}\n\n7"
    if found := re.findall(r"JSON: (\w+) is (\d+) and lives in (\w+)", prompt):
        name, age, city = found[-1]
        return json.dumps({"name": name, "age": int(age), "city": city})[2:]
    found = re.search(r"(?:code of the \w+ is|password is:)( [\w ]+\.)", prompt)
    return found[1] if found else ""


def answers(probe, model):
    return generation.complete(probe, trials_of(probe, PLAIN, None), model, PLAIN)


def test_names_are_distinct_and_parse_back():
    settings = itertools.product((16, 3), (None, 512, 4000), (0, 0.7, 1, 1e-5), (0, 3))
    probes = [*(Probe("retrieval", *own) for own in settings), Probe("json")]
    assert probes_from(probe.name for probe in probes) == probes
    assert Probe("retrieval", length=4000, temperature=0.7).name == "retrieval-4000-sampled"


def test_true_is_every_kind_greedy_and_sampled():
    assert [probe.name for probe in probes_from(True)] == [kind + end for kind in KINDS for end in ("", "-sampled")]
    assert probes_from(["json", Probe("json")]) == probes_from("json") == [Probe("json")]
    assert probes_from(False) == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: probes_from("maths"), "Unknown probe 'maths'.*arithmetic"),
        (lambda: probes_from([3]), "not 3"),
        (lambda: probes_from("json-100"), "length is for retrieval and copying"),
        (lambda: Probe("maths"), "kind must be one of"),
        (lambda: Probe("json", trials=0), "trials must be a whole number of at least 1"),
        (lambda: Probe("json", temperature=float("nan")), "temperature must be a number"),
        (lambda: run_probe(Probe("json"), tiny("bert"), CHAT, None), "generates text, not a BertForMaskedLM"),
        (lambda: run_probe(Probe("json"), nn.Linear(2, 2), CHAT, None), "generates text, not a Linear"),
        (lambda: run_probe(Probe("json"), Scripted(solve), None, None), "pass tokenizer="),
        (lambda: run_probe(Probe("json"), Scripted(solve), CHAT, 64), "more than the model's context of 64"),
        (lambda: run_probe(Probe("copying", length=600), Scripted(solve), CHAT, 512), "context of 512"),
        (lambda: run_probe(Probe("copying", length=20), Scripted(solve), CHAT, 512), "more than its length"),
        (lambda: run_probe(Probe("json"), tiny("llama", vocab_size=32), CHAT, None), "another model's"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize("tokenizer", [CHAT, PLAIN], ids=["chat", "plain"])
@pytest.mark.parametrize("kind", KINDS)
def test_right_answers_score_one_and_others_nothing(kind, tokenizer):
    solver = Scripted(solve)
    assert run_probe(Probe(kind), solver, tokenizer, None) == [1] * 16
    assert len(set(solver.prompts)) == 16
    assert all(("<s>assistant\n" in prompt) == (tokenizer is CHAT) for prompt in solver.prompts)
    assert all(prompt.startswith("<s>") and not prompt.startswith("<s><s>") for prompt in solver.prompts)
    for reply in ("", " 1 apple"):
        assert run_probe(Probe(kind), Scripted(lambda _, reply=reply: reply), tokenizer, None) == [0] * 16


@pytest.mark.parametrize(
    ("kind", "pattern", "replacement", "score"),
    [
        ("retrieval", r"\.", "0.", 0),
        ("arithmetic", r"\n", ".5", 0),
        ("arithmetic", " ", " -", 0),
        ("copying", r"^(( \w+){3}) ", r"\1 x", 3 / 12),
        ("copying", r" \w+\.", "", 11 / 12),
        ("json", "}", "", 0),
        ("json", r"\d+", "1", 2 / 3),
        ("json", r"(\d+)", r'"\1"', 2 / 3),
        ("json", "}", ',"a":1}', 3 / 4),
        ("json", "^", '{"', 1),
        ("json", ", ", ",\n ", 1),
    ],
)
def test_a_changed_answer_gets_its_share(kind, pattern, replacement, score):
    model = Scripted(lambda prompt: re.sub(pattern, replacement, solve(prompt)))
    assert run_probe(Probe(kind, trials=2), model, CHAT, None) == [score] * 2


def test_a_short_memory_finds_only_the_late_needles():
    model = Scripted(lambda prompt: solve(prompt[-2000:]))
    assert run_probe(Probe("retrieval", trials=8, length=4000), model, PLAIN, None) == [0] * 4 + [1] * 4
    assert all(rows == 1 and 3900 < length < 4000 for rows, length in model.shapes)


def test_default_lengths_shrink_to_the_context():
    for context, length in [(None, 512), (10_000, 512), (300, 300)]:
        assert all(length - 70 < trial.length <= length for trial in trials_of(Probe("retrieval"), CHAT, context))


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_answers_do_not_depend_on_batching(family, monkeypatch):
    model = tiny(family, **{"n_positions": 256} if family == "gpt2" else {})
    probe = Probe("retrieval", trials=3, length=250, temperature=0.7)
    together = answers(probe, model)
    monkeypatch.setattr(generation, "_TOKENS_AT_ONCE", 1)
    assert answers(probe, model) == together
    assert len(set(together)) == 3


def test_greedy_answers_are_the_likeliest_tokens():
    model, probe = tiny("qwen2"), Probe("arithmetic", trials=1)
    [trial] = trials_of(probe, PLAIN, None)
    ids = list(trial.prompt)
    for _ in range(trial.answer_length):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    assert answers(probe, model) == [PLAIN.decode(ids[len(trial.prompt) :])]


def test_samples_follow_the_softmax_at_the_temperature():
    logits = torch.tensor([0.0, 1.0, 2.0])
    sampler = generation._sampler(Probe("json", temperature=2), range(100))
    draws = torch.cat([sampler(None, logits.expand(100, 3)).argmax(1) for _ in range(40)])
    torch.testing.assert_close(draws.bincount() / len(draws), (logits / 2).softmax(0), atol=0.02, rtol=0)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_the_model_and_its_settings_neither_matter_nor_change(temperature):
    model, probe = tiny("qwen2", attention_dropout=0.5), Probe("arithmetic", trials=2, temperature=temperature)
    expected = answers(probe, model)
    sampling = {"do_sample": True, "temperature": 3.0, "top_k": 2, "num_beams": 2, "num_return_sequences": 2}
    penalties = {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "suppress_tokens": list(range(3, 60))}
    model.generation_config.update(**sampling, **penalties, max_length=5, return_dict_in_generate=True)
    model.train().lm_head.eval()
    settings, state = model.generation_config.to_dict(), torch.get_rng_state()
    assert answers(probe, model) == expected
    assert model.generation_config.to_dict() == settings
    assert torch.equal(torch.get_rng_state(), state)
    assert model.model.training and not model.lm_head.training
