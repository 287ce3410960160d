"""The main job, on a small pretrained chat model."""

import gc

import pytest
import torch
import transformers as hf

import qpass
from qpass.demo import MODEL, TEXT
from qpass.evidence.summary import stored_bytes

pytestmark = pytest.mark.xdist_group("real model")
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def tokenizer():
    return hf.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def model():
    return hf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


@pytest.fixture(scope="module")
def q(model):
    return qpass.quantize(model)


def reachable_bytes(root):
    """Every tensor that the object keeps alive, whether or not it is registered."""
    storages, seen, waiting = {}, set(), [root]
    while waiting:
        value = waiting.pop()
        if id(value) not in seen and not isinstance(value, type | type(gc) | type(reachable_bytes)):
            seen.add(id(value))
            if isinstance(value, torch.Tensor) and not value.is_meta:
                storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
            waiting += gc.get_referents(value)
    return sum(storages.values())


def test_no_float_or_second_copy_is_kept(model, q):
    q(torch.tensor([[5, 6]]))
    folds = reachable_bytes(q._qpass_provenance)  # A few vectors for each site.
    assert reachable_bytes(q) - folds == stored_bytes(q) <= 0.28 * stored_bytes(model) - folds
    assert folds < 0.005 * stored_bytes(q)
    assert sum(tensor.nbytes for tensor in q.state_dict().values()) <= 0.28 * stored_bytes(model)


def test_little_is_lost(model, q, tokenizer):
    result = qpass.evaluate(q, reference=model, data=[TEXT], tokenizer=tokenizer)
    assert result.kl < 0.0032 and result.top1 > 0.93


def test_the_pipeline_answers(q, tokenizer):
    answer = hf.pipeline("text-generation", model=q, tokenizer=tokenizer)(QUESTION, max_new_tokens=12, do_sample=False)
    assert "Paris" in answer[0]["generated_text"][-1]["content"]


def test_hidden_states_are_the_float_models(model, q, tokenizer):
    inputs = tokenizer("The hidden states keep their basis.", return_tensors="pt")
    ours, theirs = (torch.stack(each(**inputs, output_hidden_states=True).hidden_states) for each in (q, model))
    assert torch.cosine_similarity(ours, theirs, dim=-1).min() > 0.99


def test_static_scales_from_text_and_a_conversation(model, tokenizer):
    first, second = TEXT.strip().split("\n\n", 1)
    q = qpass.quantize(model, "w8a8-static", calibration=[second, "", QUESTION], tokenizer=tokenizer)
    assert qpass.evaluate(q, reference=model, data=[first], tokenizer=tokenizer).kl < 0.035


def test_the_manifest_leads_back_to_the_float_model(q):
    manifest = qpass.manifest(q)
    assert manifest.source["name"] == MODEL and len(manifest.source["revision"]) == 40
    manifest.check(hf.AutoModelForCausalLM.from_pretrained(MODEL, revision=manifest.source["revision"]))
