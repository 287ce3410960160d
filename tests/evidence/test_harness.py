import json
import re

import pytest
import torch

import qpass
from tests.models import tiny
from tests.tokenizer import tiny_tokenizer

pytest.importorskip("lm_eval")

import datasets
from lm_eval.tasks import TaskManager

from examples import harness

TOKENIZER = tiny_tokenizer()
SUMS = [(a, b) for a in (1, 2, 3) for b in (1, 2, 3, 4)]
DOCUMENTS = [{"question": f"{a}+{b}=", "choices": [f"{a + b}", f"{a + b + 1}"], "right": 0} for a, b in SUMS]
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "right"},
    "finish": {"output_type": "loglikelihood", "doc_to_target": "{{' ' + choices[right]}}"},
}


@pytest.fixture
def task_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It lists every package, slowly.
    (tmp_path / "sums.json").write_text(json.dumps(DOCUMENTS))
    files = {"data_files": {"test": str(tmp_path / "sums.json")}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))
    return tmp_path


@torch.no_grad()
def log_likelihoods(model):
    """`[documents, choices]`. Each choice is a space and a digit."""
    texts = [f"{document['question']} {choice}" for document in DOCUMENTS for choice in document["choices"]]
    ids = torch.tensor(TOKENIZER(texts)["input_ids"])
    return model(ids).logits[:, -3:-1].log_softmax(-1).gather(-1, ids[:, -2:, None]).view(len(DOCUMENTS), 2, 2).sum(-1)


@pytest.mark.parametrize("family", ["qwen2", "llama"])
def test_the_metric_gives_each_documents_score(family, task_folder):
    manager = TaskManager(include_path=task_folder, include_defaults=False)
    # The harness files a document's log-likelihood under the name of what it later makes of them all.
    likelihood = harness.task_metric("finish", TOKENIZER, "perplexity", task_manager=manager)
    accuracy = harness.task_metric("pick", TOKENIZER, task_manager=manager)
    model = tiny(family, initializer_range=0.1)
    quantized = qpass.quantize(model)
    expected = {own: log_likelihoods(own) for own in (model, quantized)}
    assert (expected[model] - expected[quantized]).abs().max() > 1e-2
    for own, scores in expected.items():
        assert likelihood(own) == pytest.approx(scores[:, 0].tolist(), abs=1e-3)
        assert accuracy(own) == (scores.argmax(1) == 0).tolist()


def test_the_script_reports_both_models(task_folder, capsys):
    model = tiny("llama", initializer_range=0.1, tie_word_embeddings=False)
    for part in (model, TOKENIZER):
        part.save_pretrained(task_folder / "model")
    harness.main([str(task_folder / "model"), "finish", "--score", "perplexity", "--task-folder", str(task_folder)])
    line = capsys.readouterr().out.splitlines()[-1]
    before, after, change, low, high = map(float, re.findall(r"[-+]?\d+\.\d+", line))
    expected = [log_likelihoods(own)[:, 0].mean().item() for own in (model, qpass.quantize(model))]
    assert [before, after] == pytest.approx(expected, abs=3e-4)
    assert low < change < high
