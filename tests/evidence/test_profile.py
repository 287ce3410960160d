import json
import random
import string
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from qpass.corpus import Corpus
from qpass.evidence.profile import ANOTHER_KIND, Profile, check_no_overlap, gaps, token_mix_distance
from qpass.graph.adapter import Adapter, Call
from qpass.graph.batches import Sample, samples_from
from tests.models import tokens
from tests.tokenizer import tiny_tokenizer

TOKENIZER = tiny_tokenizer()


class Reader(torch.nn.Module):
    def forward(self, input_ids, attention_mask=None, pixel_values=None): ...


def samples(data):
    return samples_from(data, "data", Reader(), Adapter(), TOKENIZER)


def profile(data):
    """As it comes back from a manifest."""
    return Profile.from_dict(json.loads(json.dumps(Profile.of(samples(data), TOKENIZER).to_dict())))


def check(calibration, data):
    check_no_overlap(profile(calibration), samples(data), "data")


def prose(seed, count=8, length=200, alphabet=string.ascii_lowercase + "eeetta     "):
    generator = random.Random(seed)
    return ["".join(generator.choices(alphabet, k=length)) for _ in range(count)]


def sums(seed, count=8):
    return prose(seed, count, alphabet=string.digits + "+=( )")


def test_the_figures():
    found = profile({"a": ["x" * 10, "y" * 30], "b": Corpus(["Hi"], chat=True), "c": [tokens(2, 5)]})
    chat = len("user\nHi" + "assistant\n") + 3
    assert (found.samples, found.tokens, found.longest, found.chat_share) == (5, 50 + chat, 30, 0.2)
    assert found.slices == {"a": 40, "b": chat, "c": 10}
    assert (found.lengths["min"], found.lengths["p50"]) == (5, 10)


def test_the_hash_is_of_the_content():
    assert profile([tokens()]).hash == profile([tokens().T.contiguous().T]).hash != profile([tokens(seed=1)]).hash


def test_the_size_is_bounded():
    for rows, most in ((8, 50_000), (200, 55_000)):
        ids = torch.randint(50_000, (rows, 2048), generator=torch.Generator().manual_seed(0))
        assert len(json.dumps(Profile.of(samples([ids])).to_dict())) < most


@pytest.mark.parametrize("value", [torch.ones(2, 3, 4, 4).bfloat16(), torch.ones(5), torch.tensor(1.0), "no tensor"])
def test_any_call_has_a_profile(value):
    found = Profile.of([Sample(Call((value,), {}))], TOKENIZER)
    assert (found.tokens, found.longest, found.chat_share) == (None, None, None)
    assert gaps(found, samples(["text"]), TOKENIZER) == []
    assert token_mix_distance(found, {5: 100}) == 0


def test_identical_rows_overlap_however_they_are_batched_and_padded():
    ids = tokens(4, 14)
    padded = F.pad(torch.stack([tokens(1, 14, seed=1)[0], ids[2]]), (3, 0))
    for batch in ({"input_ids": padded, "attention_mask": (padded > 0).long()}, padded):
        with pytest.raises(ValueError, match=r"overlaps .* 1 of its 2 samples; the first is sample 1"):
            check([ids], [batch])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_identical_images_overlap(dtype):
    images = (255 * torch.rand(6, 3, 4, 4, generator=torch.Generator().manual_seed(0))).to(dtype)
    check([images[:3]], [images[3:]])
    with pytest.raises(ValueError, match="1 of its 4 samples"):
        check([images[:3]], images[2:].split(2))


def test_one_prompt_with_other_images_is_no_overlap():
    first, second = ({"input_ids": tokens(1, 80), "pixel_values": torch.eye(4)[None] * each} for each in (1, 2))
    check([first], [second])


@pytest.mark.parametrize("size", [2_000, 60_000])
@pytest.mark.parametrize(("offset", "length"), [(0, 300), (37, 512), (1_000, 2_000)])
def test_the_same_text_cut_elsewhere_overlaps(size, offset, length):
    (text,) = prose(0, 1, size)
    with pytest.raises(ValueError, match=r"overlaps.*the slice 'leak'"):
        check(Corpus([text], length=512), {"new": prose(1), "leak": Corpus([text[offset:2000]], length=length)})


def test_texts_packed_in_another_order_overlap():
    texts = prose(0, 40, 100)
    with pytest.raises(ValueError, match="overlap"):
        check(Corpus(texts, length=2000), Corpus(texts[::-1], length=2000))


@pytest.mark.parametrize(("ours", "theirs"), [(1, 1), (1, 20), (20, 1), (20, 20)])
def test_boilerplate_is_no_overlap(ours, theirs):
    (header,) = prose(9, 1, 900)
    first, second = prose(0, ours, 20), prose(1, theirs, 20)
    check(Corpus(first, chat=True, system=header), Corpus(second, chat=True, system=header))
    check([header + text for text in first], [header + text for text in second])
    check([text + header for text in first], [text + header for text in second])
    with pytest.raises(ValueError, match="overlap"):
        check(Corpus(first, chat=True, system=header), Corpus([*second, first[0]], chat=True, system=header))


def test_a_system_prompt_longer_than_a_window_is_no_overlap():
    (system,) = prose(9, 1, 5000)
    check(Corpus(prose(0), chat=True, system=system), Corpus(prose(1), chat=True, system=system))


def test_a_short_duplicate_is_no_overlap_but_a_set_of_them_is():
    check([*prose(0), "Thanks."], [*prose(1), "Thanks."])
    check(
        Corpus([*prose(0), "Hi"], chat=True, system="Be brief"), Corpus([*prose(1), "Hi"], chat=True, system="Be brief")
    )
    with pytest.raises(ValueError, match="3 of its 3"):
        check([tokens(3, 7)], [tokens(3, 7)])


def test_a_text_that_calibration_has_twice_still_overlaps():
    (twice,) = prose(2, 1, 50)
    with pytest.raises(ValueError, match="overlap"):
        check([*prose(0), twice, twice], [*prose(1), twice])


@pytest.mark.parametrize("count", [1, 4, 50])
def test_the_distance_parts_like_text_from_other_text_at_any_size(count):
    known = profile(prose(0, 20))
    like, other = (TOKENIZER("".join(texts)).input_ids for texts in (prose(1, count), sums(1, count)))
    assert token_mix_distance(known, Counter(like)) < 0.1
    assert ANOTHER_KIND < token_mix_distance(known, Counter(other)) < 1
    dense = torch.bincount(torch.tensor(other))
    assert token_mix_distance(known, dense) == pytest.approx(token_mix_distance(known, Counter(other)))
    assert token_mix_distance(known, Counter()) == 0


def causes(calibration, data):
    return [(each.cause, each.slice) for each in gaps(profile(calibration), samples(data), TOKENIZER)]


def test_another_kind_of_text_is_named_unless_the_mix_covers_it():
    data = {"prose": prose(1), "sums": sums(1)}
    assert causes(prose(0), data) == [("calibration text", "sums")]
    assert causes({"much": prose(0, 200), "little": sums(0, 4)}, data) == []
    assert causes(prose(0) + sums(0), data) == []


def test_a_missing_template_is_named_also_for_ready_tokens():
    chats = Corpus(prose(1), chat=True)
    ready = [sample.call.args[0] for sample in samples(chats)]
    assert causes(prose(0), chats) == causes(prose(0), ready) == [("chat template", None)]
    assert causes(Corpus(prose(0), chat=True), chats) == []
    assert causes(prose(0), [f"<s>{text}</s>" for text in prose(1)]) == []
    assert Profile.of(samples(chats), tiny_tokenizer(None)).chat_share is None


def test_short_calibration_is_named():
    (finding,) = gaps(profile(prose(0, 20, 100)), samples(prose(1, 2, 900)), TOKENIZER)
    assert finding.cause == "calibration length"
    assert "900 tokens" in finding.message
    assert "had 100" in finding.message
    assert causes(prose(0, 20, 100), prose(1, 2, 200)) == []
