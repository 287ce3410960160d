import json
import random
from collections import Counter

import pytest
import torch

from qpass.corpus import Corpus
from tests.tokenizer import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
EXCHANGE = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
RENDERED = "<s>user\nHi</s><s>assistant\nYes?</s>"


def texts(corpus, context=None, tokenizer=TOKENIZER):
    return [tokenizer.decode(piece.content) for _, piece in corpus.draw(tokenizer, context)]


def sizes(corpus):
    counts = Counter()
    for name, piece in corpus.draw(TOKENIZER):
        counts[name] += len(piece.content)
    return counts


def lines(alphabet, count, length=30):
    generator = random.Random(0)
    return ["".join(generator.choices(alphabet, k=length)) for _ in range(count)]


SLICES = {"letters": lines("abc", 100), "digits": lines("123", 10)}


@pytest.mark.parametrize(
    "item",
    [
        EXCHANGE,
        {"messages": EXCHANGE},
        {"Messages": json.dumps(EXCHANGE)},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]},
        {"prompt": "Hi", "response": "Yes?"},
        {"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]},
        {"instruction": "Hi", "input": "", "output": "Yes?"},
    ],
)
def test_each_form_of_a_conversation_gets_the_template_and_system_prompt(item):
    assert texts(Corpus([item])) == [RENDERED]
    assert texts(Corpus([item], system="Be brief")) == ["<s>system\nBe brief</s>" + RENDERED]


def test_a_conversation_keeps_its_own_system_prompt():
    own = [{"role": "system", "content": "Mine"}, *EXCHANGE]
    assert texts(Corpus([own], system="Other")) == ["<s>system\nMine</s>" + RENDERED]


def test_chat_makes_a_text_a_prompt_with_one_start_token():
    assert texts(Corpus(["Hi"], chat=True), None, tiny_tokenizer(adds_bos=True)) == ["<s>user\nHi</s><s>assistant\n"]


def test_tools_and_their_calls_reach_the_template():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}
    corpus = Corpus([{"messages": [call], "tools": [{"name": "f"}]}])
    assert texts(corpus) == ['<s>tools\n[{"name": "f"}]</s><s>assistant\n{"name": "f", "arguments": {"a": 1}}</s>']
    with pytest.warns(UserWarning, match="leaves out"):
        corpus.draw(tiny_tokenizer("{{ messages[0].role }}"))


def test_conversations_need_a_template():
    with pytest.raises(ValueError, match="no chat template"):
        Corpus([EXCHANGE]).draw(tiny_tokenizer(None))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"weights": {"letters": 3, "digits": 1}, "tokens": 1000}, {"letters": 750, "digits": 250}),
        ({"weights": {"letters": 3, "digits": 1}}, {"letters": 900, "digits": 300}),
        ({"weights": {"letters": 20, "digits": 1}}, {"letters": 3000, "digits": 150}),
        ({"weights": {"letters": 1, "digits": 0}, "tokens": 100}, {"letters": 100}),
        ({"tokens": 400}, {"letters": 200, "digits": 200}),
        ({"tokens": 1000}, {"letters": 700, "digits": 300}),
        ({}, {"letters": 3000, "digits": 300}),
    ],
)
def test_slices_get_their_shares(settings, expected):
    assert sizes(Corpus(SLICES, **settings)) == expected


def test_a_slice_too_small_for_its_share_is_an_error():
    with pytest.raises(ValueError, match=r"'digits' has 300 tokens.*at most tokens=600"):
        Corpus(SLICES, weights={"letters": 1, "digits": 1}, tokens=1000).draw(TOKENIZER)


def test_the_draw_is_seeded():
    first, again, other = (texts(Corpus(SLICES, tokens=300, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_ready_batches_are_mixed_whole():
    source = {"a": list(torch.ones(9, 2, 5, dtype=torch.long)), "b": list(torch.ones(9, 1, 5, dtype=torch.long))}
    drawn = Corpus(source, weights={"a": 1, "b": 1}, tokens=44).draw(None)
    assert Counter(name for name, _ in drawn) == {"a": 2, "b": 4}


def test_a_small_draw_tokenizes_little_of_a_large_text():
    seen = []

    def counting(text, **options):
        seen.append(len(text))
        return TOKENIZER(text, **options)

    whole = "\n".join(lines("abc ", 1000) * 30)
    drawn = Corpus([whole], tokens=200).draw(counting, 50)
    assert sum(seen) < 1000
    assert [len(piece.content) for _, piece in drawn] == [50] * 4
    assert all(TOKENIZER.decode(piece.content) in whole for _, piece in drawn)


def test_length_packs_each_slice_by_itself():
    corpus = Corpus({"a": ["aaaa", "bbb", "cc"], "b": ["1234567890", "x"]}, length=8)
    assert texts(corpus) == ["aaaa\n\nbb", "b\n\ncc", "12345678", "90\n\nx"]


def test_length_goes_past_the_default_window_but_not_the_context():
    assert [len(text) for text in texts(Corpus(["ab" * 2000]))] == [2048, 1952]
    assert [len(text) for text in texts(Corpus(["ab" * 2000], length=3000), 4096)] == [3000, 1000]
    with pytest.raises(ValueError, match="context of 64"):
        Corpus(["ab"], length=65).draw(TOKENIZER, 64)


def test_labelled_records_stay_one_sample_each():
    corpus = Corpus([{"text": "ab", "label": 0}, {"text": "cdefghij", "label": 1}], length=4)
    assert texts(corpus) == ["ab", "cdef"]


def test_slices_from_a_column_and_from_an_inner_corpus_are_described():
    inner = Corpus([{"post": "Hi", "Lang": "en"}, {"post": "Salut", "Lang": "fr"}], text="post", slice_by="lang")
    corpus = Corpus({"posts": inner, "chat": [EXCHANGE]}, tokens=99)
    described = json.loads(json.dumps(corpus.describe()))
    assert described["slices"] == {"posts/en": 1, "posts/fr": 1, "chat": 1}
    assert (described["records"], described["conversations"], described["tokens"]) == (3, 1, 99)
    assert "Salut" not in str(described)


@pytest.mark.parametrize(
    ("source", "settings", "cause"),
    [
        (SLICES, {"weights": {"letters": 1}}, "every slice.*digits"),
        (["a"], {"weights": {"a": 1}}, "no named slices"),
        (SLICES, {"weights": {"letters": 1, "digits": -1}}, "not negative"),
        (SLICES, {"tokens": 0}, "positive whole number"),
        (SLICES, {"tokens": 5, "length": 6}, "too few"),
        (SLICES, {"system": "Be brief"}, "chat=True"),
        (SLICES, {"slice_by": "lang"}, "needs records"),
        ({"a": [" "]}, {}, "'a' holds no samples"),
        ({"a": Corpus(["a"], tokens=1)}, {}, "outer Corpus"),
        ([{"text": "a"}], {"label": "mood"}, "'mood' is not among"),
        ([{"text": "a", "mood": 0.5}], {"label": "mood"}, "neither a class"),
    ],
)
def test_bad_settings_are_named(source, settings, cause):
    with pytest.raises(ValueError, match=cause):
        Corpus(source, **settings)
