import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qpass
from qpass.kernels import convolution
from qpass.nn import QuantizedFilters, UnsignedStore
from qpass.numerics import int8
from qpass.numerics.patches import Window, as_matrix
from qpass.numerics.unsigned import ChannelPeaks, RangeObserver
from tests import convnets
from tests.convnets import images, quantize, randomized
from tests.models import relative_error

STATIC = {"activations": "static"}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    model = convnets.resnet()
    return model, quantize(model)


def remark(model, layer):
    return qpass.summary(model).layers[layer].remarks[0]


def test_a_resnet_is_quantized_whole_and_left_unchanged():
    model, x = convnets.resnet(), images(size=(17, 14))
    before = copy.deepcopy(model.state_dict())
    quantized = quantize(model.train())
    assert model.training and all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert relative_error(quantized(x), model.eval()(x)) < 0.02
    layers = qpass.summary(quantized).layers
    assert [layer.format for layer in layers.values()] == ["w8a8-static"] * 7
    assert "batch norm folds in on export" in layers["0.0"].rewrites
    assert all(parameter.ndim == 1 for parameter in quantized.parameters())
    assert isinstance(quantized[-1].weight.store, UnsignedStore)


def test_values_joined_by_a_sum_share_a_multiplier(pair):
    stem, block = pair[1][0][0].weight.store, pair[1][2]
    first, second = block.first[0].weight.store, block.second[0].weight.store
    for grid in (first.grid("input"), second.grid("output"), second.grid("sum")):
        assert torch.equal(grid.multiplier, stem.grid("output").multiplier)
    assert first.grid("input").scale == stem.grid("output").scale
    assert first.grid("input").zero_point == 0 < second.grid("output").zero_point
    assert (stem.multiplier == 1).all()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: nn.Conv2d(3, 5, 3), (9, 8)),
        (lambda: nn.Conv2d(4, 5, 2, 2), (9, 8)),
        (lambda: nn.Conv2d(5, 7, (3, 2), (2, 1), (2, 1), (1, 3), bias=False), (9, 8)),
        (lambda: nn.Conv2d(4, 6, (4, 3), padding="same", dilation=(1, 2)), (9, 8)),
        (lambda: nn.Conv2d(4, 6, 3, padding="valid", groups=2), (9, 8)),
        (lambda: nn.Conv2d(4, 8, 3, 2, 1, groups=4), (9, 8)),
        (lambda: nn.Conv2d(4, 4, 3, padding=2, padding_mode="reflect"), (9, 8)),
        (lambda: nn.Conv1d(3, 5, 4, 3, 1), (20,)),
        (lambda: nn.Conv3d(2, 4, (1, 2, 3), padding=1), (4, 5, 6)),
    ],
)
def test_a_lone_convolution_of_any_form(make, size):
    layer = make()
    x = images(3, size, layer.in_channels)
    quantized = quantize(layer, like=x)
    assert isinstance(quantized.weight, QuantizedFilters) and quantized.weight.shape == layer.weight.shape
    assert (qpass.summary(quantized).layers["weight"].kernel == "torch twin") == (layer.groups > 1)
    assert relative_error(quantized(x), layer(x)) < 0.025
    assert relative_error(quantized.weight.dequantize(), layer.weight) < 0.015
    assert torch.equal(quantized(x[0]), quantized(x)[0]) and quantized(x[:0]).shape == layer(x[:0]).shape

    with torch.enable_grad():
        direction = torch.randn_like(layer(x))
        actual, expected = (
            torch.autograd.grad(model(x.requires_grad_()), [x, model.bias][: 1 + (model.bias is not None)], direction)
            for model in (quantized, layer)
        )
    assert all(relative_error(*gradients) < 0.015 for gradients in zip(actual, expected, strict=True))


def test_the_kernel_gives_its_twins_result():
    quantized, x = quantize(nn.Conv2d(3, 20, 3, 2, 1)), images()
    x[0, 1, 0, 0] = torch.inf
    twin = convolution.twin(x, quantized.bias, Window.of((3, 3), 2, 1), quantized.weight.store.operands())
    torch.testing.assert_close(quantized(x), twin, equal_nan=True)
    assert twin.isnan().sum() == 20


def test_a_wrong_input_is_refused(pair):
    with pytest.raises(ValueError, match="takes 3 channels"):
        pair[1](images(channels=4))
    with pytest.raises(ValueError, match="too small"):
        quantize(nn.Conv2d(3, 4, 5))(images(size=(4, 9)))


@pytest.mark.parametrize("make", [convnets.Mobile, convnets.Tangle])
def test_other_structures(make):
    model, x = randomized(make()), images()
    quantized = quantize(model)
    assert all(layer.format == "w8a8-static" for layer in qpass.summary(quantized).layers.values())
    assert relative_error(quantized(x)[0], model(x)[0]) < 0.05


def test_equalizing_saves_small_channels():
    model, x = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8)), images()
    sizes = torch.logspace(0, 2.5, 8).view(-1, 1, 1, 1)
    model[0].weight *= sizes
    model[2].weight /= sizes
    plain = quantize(model, qpass.Recipe(**STATIC, smoothing=None))
    assert relative_error(quantize(model)(x), model(x)) < 0.03 < 0.1 < relative_error(plain(x), model(x))


def test_a_channel_that_seldom_fires_keeps_the_whole_range():
    values = torch.zeros(64, 5, 1)
    values[:, :3], values[:, 0], values[0, 3] = 1, 10, 1
    peaks = ChannelPeaks(5, values.device)
    peaks.update(values)
    loud, steady, _, seldom, never = peaks.reach().tolist()
    assert 1 < steady < 1.5 and loud == seldom == never == 10


def test_gptq_and_the_corrected_offset_lower_the_error_of_weights():
    layer = nn.Conv2d(3, 32, 3, bias=False)
    x = F.interpolate(images(32, (4, 4)), (16, 16), mode="bilinear") + 5
    errors = {}
    for rounding in ("nearest", "gptq"):
        quantized = quantize(layer, qpass.Recipe(**STATIC, rounding=rounding), calibration=[x])
        uncorrected = F.conv2d(x, quantized.weight.dequantize()) - layer(x)
        errors[rounding] = uncorrected.std((0, 2, 3)).norm()
        assert (quantized(x) - layer(x)).mean((0, 2, 3)).norm() < 0.2 * uncorrected.mean((0, 2, 3)).norm()
    assert errors["gptq"] < 0.7 * errors["nearest"]


def test_neighbouring_codes_are_limited_in_the_order_of_a_patch():
    layer = nn.Conv2d(3, 4, 3)
    layer.weight.uniform_(0.8, 1)
    for limit_pairs in (True, False):
        store = quantize(layer, qpass.Recipe(**STATIC, limit_pairs=limit_pairs)).weight.store
        assert int8.never_saturates(as_matrix(convolution.codes(store.operands(), Window.of((3, 3))))) == limit_pairs


def test_copies_casts_and_state_dicts(pair):
    model, quantized = pair
    x = images()
    other = quantize(model, calibration=[images() * 3])
    other.load_state_dict(quantized.state_dict())
    for twin in (copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized)), other):
        assert torch.equal(twin(x), quantized(x))
    halved = copy.deepcopy(quantized).to(torch.bfloat16)
    assert halved[0][0].weight.dtype == halved(x.bfloat16()).dtype == torch.bfloat16
    assert relative_error(halved(x.bfloat16()), model(x)) < 0.05
    for name, held in quantized[0][0].weight_store.named_buffers():
        assert torch.equal(halved[0][0].weight_store.get_buffer(name), held)


def test_a_half_precision_model():
    model, x = convnets.resnet().bfloat16(), images().bfloat16()
    assert relative_error(quantize(model, calibration=[images(32).bfloat16()])(x), model(x)) < 0.05


def test_compiling():
    quantized = quantize(randomized(nn.Sequential(convnets.Residual(3, 4), convnets.unit(4, 4, groups=2))))
    torch.compiler.reset()
    compiled = torch.compile(quantized, backend="qpass", fullgraph=True)
    for x in (images(), images(3, (9, 10))):
        assert relative_error(compiled(x), quantized(x)) < 5e-3
    with pytest.raises(Exception, match="quantizes matrices only"):
        options = {"recipe": qpass.Recipe(convolutions=True)}
        torch.compile(nn.Conv2d(3, 3, 1), backend="qpass", options=options)(images())


def test_without_convolutions_only_the_classifier_changes(pair):
    model, data = pair[0], [images(16)]
    quantized = quantize(model, qpass.Recipe(**STATIC, convolutions=False), calibration=data)
    head = quantize(model[-1], calibration=[model[:-1](data[0])])
    expected = {name: value for name, value in model.state_dict().items() if not name.startswith("7.")}
    expected |= {f"7.{name}": value for name, value in head.state_dict().items()}
    torch.testing.assert_close(dict(quantized.state_dict()), expected)
    assert "Recipe(convolutions=True)" in remark(quantized, "0.0")


def test_each_float_convolution_has_its_reason(pair):
    model = pair[0]
    assert "'w8a8-static' with target=\"onnx\"" in remark(qpass.quantize(model), "0.0")
    assert "needs 'w8a8-static'" in remark(quantize(model, "w8a8"), "0.0")
    recipe = qpass.Recipe(**STATIC, convolutions=True, overrides={"2.second": "w8a16"})
    partly = quantize(model, recipe, skip=["3.shortcut"], target="torch")
    assert remark(partly, "3.shortcut.0") == "skipped" and "needs 'w8a8-static'" in remark(partly, "2.second.0")
    assert torch.equal(partly[3].shortcut[0].weight, model[3].shortcut[0].weight)
    assert isinstance(partly[0][0].weight, QuantizedFilters)
    assert relative_error(partly(x := images()), model(x)) < 0.02

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.plain, self.unused, self.read, self.steered = (nn.Conv2d(3, 3, 1) for _ in range(4))
            self.up = nn.ConvTranspose2d(3, 3, 2)

        def forward(self, x):
            x = F.conv2d(self.read(self.plain(x)), self.steered.weight, x.mean((0, 2, 3)))
            return self.up(x) * self.read.weight.sum()

    odd = quantize(Odd())
    reasons = {"unused": "no calibration data", "read": "also read by `sum`", "steered": "bias", "up": "transposed"}
    assert all(reason in remark(odd, name) for name, reason in reasons.items())


def test_a_patch_embedding_stays_float_unless_convolutions_follow():
    tokens = nn.Flatten(2), nn.Linear(9, 4)
    assert "patch embedding" in remark(quantize(nn.Sequential(nn.Conv2d(3, 8, 4, 4), *tokens)), "0")
    followed = quantize(nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 1), *tokens))
    assert isinstance(followed[0].weight, QuantizedFilters)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_bad_calibration_names_the_layer(pair, value):
    bad = images()
    bad[1, 2, 3, 4] = value
    with pytest.raises(ValueError, match=r"NaN or infinity at the input of 0\.0"):
        quantize(pair[0], calibration=[images(), bad])


def test_zeros_in_calibration_give_finite_scales_and_a_remark(pair):
    quantized = quantize(pair[0], calibration=[torch.zeros(2, 3, 12, 12)])
    assert all(value.isfinite().all() for value in quantized.state_dict().values())
    assert quantized(images()).isfinite().all() and "always zero" in remark(quantized, "0.0")


def test_observers_do_not_grow_with_the_data():
    for observer in (ChannelPeaks(3, torch.device("cpu")), RangeObserver(torch.ones(3))):
        sizes = []
        for batches in (1, 20):
            for _ in range(batches):
                observer.update(images())
            sizes.append(len(pickle.dumps(observer)))
        assert sizes[1] < sizes[0] + 100
