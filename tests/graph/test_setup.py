"""Models that are awkward to copy, and batches that are awkward to read."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import prune

import qpass
from tests.models import logits, mlp, relative_error


def test_a_model_that_rewrites_its_weights_as_it_runs():
    model = hf.RwkvForCausalLM(
        hf.RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=2, rescale_every=1)
    ).eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    q = qpass.quantize(model)
    result = logits(q)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert "writes to it" in qpass.summary(q).layers["rwkv.blocks.1.attention.output"].remarks[0]
    assert relative_error(result, logits(model)) < 0.03


@pytest.mark.parametrize("change", [lambda layer: prune.l1_unstructured(layer, "weight", 0.3), torch.jit.script])
def test_a_pruned_or_scripted_layer_stays_float(change):
    model, x = mlp(32, 32, 32), torch.randn(100, 32)
    model[0] = change(model[0])
    q = qpass.quantize(model, calibration=[x])
    assert [layer.format for layer in qpass.summary(q).layers.values()] == ["float", "w8a8"]
    assert relative_error(q(x), model(x)) < 0.02


@pytest.mark.parametrize("inplace", [False, True])
@torch.inference_mode()
def test_a_model_built_in_inference_mode(inplace):
    model, x = mlp(32, 32, 32), torch.randn(100, 32)
    expected = model(x)
    assert relative_error(qpass.quantize(model, calibration=[x], inplace=inplace)(x), expected) < 0.02


def test_a_model_that_takes_the_whole_batch():
    class Whole(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["x"])

    model, batch = Whole(16, 16), {"x": torch.randn(100, 16)}
    assert relative_error(qpass.quantize(model, "w8a8-static", calibration=[batch])(batch), model(batch)) < 0.02


@pytest.mark.parametrize("mask", [torch.ones(8, 8).tril().bool(), torch.zeros(8, 8), torch.zeros(8, 8).bool()])
def test_other_masks_are_not_taken_for_padding(mask):
    class Masked(nn.Linear):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model = Masked(16, 4)
    assert qpass.evaluate(model, model, data=[(torch.randn(8, 8, 16), mask)]).positions == 64
