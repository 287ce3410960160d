import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from qpass.corpus import Corpus
from qpass.graph.batches import samples_from
from qpass.integrations import adapter_for
from tests.models import mlp, tiny, tokens
from tests.tokenizer import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
LLAMA = tiny("llama")
FEATURES, CLASSES = torch.arange(24.0).view(6, 4), torch.tensor([0, 1, 2, 2, 1, 0])


def samples(data, model=LLAMA):
    return samples_from(data, "data", model, adapter_for(model), TOKENIZER)


def ids(sample):
    return sample.call.kwargs["input_ids"].tolist()


class Masked(nn.Module):
    def forward(self, x, attn_mask=None, is_causal=False): ...


class Flagged(nn.Module):
    def forward(self, x, return_features=False): ...


class Ragged(nn.Module):
    def forward(self, x, lengths=None): ...


class Whole(nn.Module):
    def forward(self, batch): ...


def test_a_file_by_its_path_or_name(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("x" * 70)
    for data in (path, str(path), Corpus(path)):
        assert [len(ids(sample)[0]) for sample in samples(data)] == [62, 8]
    with pytest.raises(TypeError, match=r"not one string.*no such file"):
        samples(str(tmp_path / "b.txt"))


def test_slices_are_told_from_a_batch():
    data = {"text": ["ab"], "ready": [tokens()], "groups": Corpus([{"text": "c", "g": "x"}], slice_by="g")}
    assert [sample.slice for sample in samples(data)] == ["text", "ready", "groups/x"]
    for batch in ({"input_ids": [5, 6, 7]}, {"input_ids": torch.tensor([[5, 6, 7]])}):
        assert [(sample.slice, ids(sample)) for sample in samples(batch)] == [(None, [[5, 6, 7]])]
    with pytest.raises(ValueError, match=r"data\['b'\]= holds no samples"):
        samples({"a": ["ab"], "b": []})


@pytest.mark.parametrize("name", ["label", "labels"])
def test_labels_follow_their_rows_out_of_a_padded_batch(name):
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 1, 1]])
    rows = samples([{"input_ids": torch.arange(9).view(3, 3), "attention_mask": mask, name: torch.tensor([4, 5, 6])}])
    assert [(ids(row), row.labels.tolist()) for row in rows] == [([[0, 1]], [4]), ([[6, 7, 8]], [6])]
    assert name not in rows[0].call.kwargs


def test_labels_of_records_by_number_and_by_name():
    records = [{"text": "ab", "label": 1}, {"text": "c", "label": 0}]
    for data in (records, DataLoader(records, batch_size=2)):
        assert [(ids(each), each.labels.tolist()) for each in samples(data)] == [([[15, 16]], [1]), ([[17]], [0])]
    assert samples([{"text": "ab", "label": "good"}])[0].labels == ["good"]
    assert samples([{"text": "ab", "input_ids": [15, 16], "label": 1}])[0].labels.tolist() == [1]


def test_what_is_not_a_class_is_no_label():
    for batch in (
        {"input_ids": tokens(), "labels": tokens()},
        {"input_ids": [5, 6], "labels": [5, 6]},
        {"input_ids": tokens(), "labels": torch.tensor([0.5, 1.0])},
        {"text": "ab", "label": -1},
    ):
        assert samples([batch])[0].labels is None


@pytest.mark.parametrize("model", [mlp(4, 3), Masked(), Flagged()])
def test_a_loaders_labels_are_not_passed_on(model):
    found = samples(DataLoader(TensorDataset(FEATURES, CLASSES), batch_size=4), model)
    assert [len(sample.call.tensors()) for sample in found] == [1, 1]
    assert torch.equal(torch.cat([sample.labels for sample in found]), CLASSES)


def test_a_loaders_labels_are_not_taken_for_a_mask():
    for inputs in (tokens(6), {"input_ids": tokens(6)}):
        (sample,) = samples([(inputs, CLASSES)])
        assert "attention_mask" not in sample.call.kwargs
        assert torch.equal(sample.labels, CLASSES)


def test_an_integer_vector_that_forward_takes_stays_an_input():
    (sample,) = samples([(FEATURES, CLASSES)], Ragged())
    assert sample.labels is None
    assert sample.call.kwargs["lengths"] is CLASSES
    with pytest.raises(TypeError, match="does not fit"):
        samples([(FEATURES, CLASSES.float())], mlp(4, 3))


def test_a_mappings_labels_go_only_to_a_model_that_takes_them():
    (sample,) = samples({"x": FEATURES, "label": CLASSES}, Ragged())
    assert list(sample.call.kwargs) == ["x"]
    (whole,) = samples({"x": FEATURES, "label": CLASSES}, Whole())
    assert list(whole.call.args[0]) == ["x", "label"]
    assert sample.labels.tolist() == whole.labels.tolist() == CLASSES.tolist()
