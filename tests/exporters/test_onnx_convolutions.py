import onnx
import pytest
import torch
from torch import nn
from transformers import ResNetConfig, ResNetForImageClassification

import qpass
from tests import convnets
from tests.convnets import images, quantize, randomized
from tests.models import relative_error

LAYOUT = {"Transpose", "Reshape", "MaxPool", "NhwcMaxPool"}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def computing(exported):
    return {name: count for name, count in exported.operators.items() if name not in LAYOUT}


def weight_types(exported):
    return {tensor.data_type for tensor in exported.graph.initializer if len(tensor.dims) == 4}


def test_a_resnet_stays_in_integers_at_any_size(export):
    model = convnets.resnet()
    quantized = quantize(model)
    exported = export(quantized)
    assert computing(exported) == {
        **{"QuantizeLinear": 1, "QLinearConv": 6, "QLinearAdd": 2},
        **{"QLinearGlobalAveragePool": 1, "QGemm": 1},
    }
    assert {node.domain for node in exported.graph.node} == {""}
    assert weight_types(exported) == {onnx.TensorProto.INT8}
    for x in (images(1), images(5, (19, 14))):
        assert relative_error(exported(x), model(x)) < 0.02
        assert relative_error(exported(x), quantized(x)) < 0.02


def test_the_resnet_of_transformers(export):
    config = ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], layer_type="bottleneck")
    model, x = randomized(ResNetForImageClassification(config)), images(size=(32, 32))
    exported = export(quantize(model, like=x))
    assert set(computing(exported)) == {
        "QuantizeLinear",
        "QLinearConv",
        "QLinearAdd",
        "QLinearGlobalAveragePool",
        "QGemm",
    }
    assert exported.operators["QuantizeLinear"] == 1
    assert relative_error(exported(x), model(x).logits) < 0.05


def test_relu6_depthwise_and_a_wide_flattening_stay_in_integers(export):
    model, x = randomized(convnets.Mobile()), images()
    model.block[0][1].weight.mul_(4)
    assert (model.block[0](model.stem(x)) == 6).any()
    exported = export(quantize(model))
    integer = {"QLinearConv": 4, "QLinearAdd": 1, "QLinearAveragePool": 1, "QGemm": 1}
    assert computing(exported) == {"QuantizeLinear": 1, **integer}
    assert relative_error(exported(x), model(x)) < 0.05


def test_a_tangled_graph_is_right_and_its_convolutions_are_integer(export):
    model, x = randomized(convnets.Tangle()), images()
    exported = export(quantize(model))
    assert exported.operators["QLinearConv"] == 8
    for actual, expected in zip(exported.run(x), model(x), strict=True):
        assert relative_error(actual, expected) < 0.05


def test_float_layers_among_quantized_ones(export):
    model, x = convnets.resnet(), images()
    exported = export(quantize(model, skip=["2.first", "3.shortcut", "7"]))
    assert exported.operators["QLinearConv"] == 4
    assert relative_error(exported(x), model(x)) < 0.02


class SideBySide(nn.Module):
    """The shapes for which onnxruntime has kernels of their own."""

    def __init__(self):
        super().__init__()
        forms = [(3, 16, 3, 1), (5, 7, 3, 1), (16, 16, 3, 1), (16, 16, 1, 1), (6, 4, 3, 2), (16, 16, 3, 16)]
        forms += [(5, 5, 3, 5), (4, 8, 3, 4), (1, 8, 3, 1)]
        self.layers = nn.ModuleList(nn.Conv2d(*form[:3], groups=form[3]) for form in forms)
        self.line = nn.Conv1d(3, 4, 5, 2, 1, 2)

    def forward(self, x):
        return *(layer(x[:, : layer.in_channels]) for layer in self.layers), self.line(x[:, :3].flatten(2))


@pytest.mark.parametrize("limit_pairs", [True, False])
def test_large_weights_and_inputs_do_not_saturate(export, limit_pairs):
    model = SideBySide()
    for layer in (*model.layers, model.line):
        # Large pairs of neighbours along channels in some filters, and along positions in others.
        layer.weight.uniform_(0.9, 1)
        layer.weight[1::3, 1::2] *= 0.01
        layer.weight[2::3, ..., 1::2] *= 0.01
    x = torch.rand(8, 16, 6, 6) * 0.1 + 0.9
    recipe = qpass.Recipe(activations="static", observer="minmax", smoothing=None, limit_pairs=limit_pairs)
    exported = export(quantize(model, recipe, calibration=[x]))
    assert exported.operators["QLinearConv"] == 10
    assert (onnx.TensorProto.UINT8 in weight_types(exported)) != limit_pairs
    for actual, expected in zip(exported.run(x), model(x), strict=True):
        assert (actual - expected).abs().max() < 0.006 * expected.max()


def test_a_bias_beyond_int32_survives(export):
    model, x = randomized(convnets.unit(3, 8)), images()
    convolution, norm = model
    norm.weight[:2] = torch.tensor([0, 1e-12])
    convolution.weight[2:4] = 0
    norm.bias[:4], norm.running_mean[3] = torch.tensor([2, -2, 1.5, 0]), 0
    exported = export(quantize(model))
    assert exported.operators["QLinearConv"] == 1
    torch.testing.assert_close(exported(x)[:, :4], model(x)[:, :4], atol=0.05, rtol=0)
    assert relative_error(exported(x), model(x)) < 0.03


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv1d(2, 8, 3, padding=1), nn.Conv1d(8, 1, 3, padding=1)

    def forward(self, x):
        return self.last(self.first(x).relu()).squeeze(1)


def test_a_flatten_keeps_a_free_length(export):
    quantized, x = convnets.quantize(Denoiser().eval(), like=torch.empty(1, 2, 16)), torch.randn(3, 2, 32)
    assert relative_error(export(quantized, x[..., :16])(x), quantized(x)) < 0.05


def test_an_example_unlike_the_data_does_not_refuse_a_right_graph(export):
    model, images = nn.Sequential(nn.Conv2d(3, 8, 3)).eval(), 255 * torch.rand(32, 3, 12, 12)
    quantized = qpass.quantize(model, "w8a8-static", calibration=[images], target="onnx")
    exported = export(quantized, torch.zeros_like(images))  # Its result, the bias, is smaller than one step.

    assert "pass a real sample" in exported.report.notes[0]
    assert relative_error(exported(images), model(images)) < 0.02


class FullPrecision(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3)

    def forward(self, x):
        x = self.first(x).relu()
        with torch.autocast("cpu", enabled=False):
            return self.last(x.float())


def test_a_convolution_inside_an_autocast_block(export):
    model, images = FullPrecision().eval(), convnets.images()
    exported = export(convnets.quantize(model), images)
    assert exported.operators["QLinearConv"] == 2 and relative_error(exported(images), model(images)) < 0.05
