import copy
import sys
from pathlib import Path

import onnx
import pytest
import torch
import transformers
from torch import nn

import qpass
from qpass.exporters.onnx import files, products
from tests import models
from tests.exporters.runtime import Exported, assert_same_rows
from tests.models import relative_error

PLAIN = {"smoothing": None, "rotation": None}


def quantize_text(model, recipe, target):
    calibration = models.text_batches(2) if recipe == "w8a8-static" else None
    return qpass.quantize(model, recipe, calibration=calibration, target=target)


@pytest.mark.parametrize(
    ("family", "recipe", "target", "sites"),
    [
        ("llama", "w8a8", "onnx", 9),
        ("llama", "w8a8", "torch", 9),
        ("llama", "w8a8-static", "onnx", 9),
        ("llama", "w8a16", "onnx", 9),
        ("gpt2", "w8a8", "onnx", 9),
        ("gpt2", "w8a8-static", "torch", 9),
        ("bert", "w8a8", "torch", 10),
        ("bert", "w8a8-static", "onnx", 10),
    ],
)
def test_text_models_without_a_cache(export, family, recipe, target, sites):
    model = models.tiny(family)
    quantized = quantize_text(model, recipe, target)
    exported = export(quantized, kv_cache=False, standard_only=family != "bert")

    assert exported.is_standard
    assert exported.inputs == {"input_ids": ["batch", "length"], "attention_mask": ["batch", "length"]}
    assert exported.outputs == ["logits"]
    exported.assert_integer_products(0 if recipe == "w8a16" else sites)
    assert exported.report.integer_products == exported.operators["MatMulIntegerToFloat"]
    assert len(exported.code_shapes()) == sites
    tables = [t.data_type for t in exported.graph.initializer if sorted(t.dims) == [64, models.VOCABULARY]]
    assert tables == [onnx.TensorProto.INT8 if target == "onnx" and recipe != "w8a16" else onnx.TensorProto.UINT8]

    tolerance = {"w8a8": 0.04, "w8a8-static": 0.1, "w8a16": 0.02}[recipe]
    padded = torch.ones(4, 19, dtype=torch.int64)
    padded[0, :7] = padded[1, 11:] = 0
    for mask in (padded, torch.ones(5, 1, dtype=torch.int64), torch.ones(1, 5, dtype=torch.int64)):
        ids, real = models.tokens(*mask.shape, seed=1), mask.bool()
        actual = exported(ids, mask)
        assert actual.isfinite().all()
        assert_same_rows(actual[real], models.logits(quantized, ids, attention_mask=mask)[real])
        assert relative_error(actual[real], models.logits(model, ids, attention_mask=mask)[real]) < tolerance


def test_hand_written_transformer_from_an_example_of_one_token(export):
    model = models.randomized(models.OwnTransformer())
    quantized = qpass.quantize(model, calibration=models.text_batches(2), target="onnx")
    exported = export(quantized, models.tokens(1, 1))

    assert exported.inputs == {"ids": ["batch", "length"]}
    exported.assert_integer_products(9)
    ids = models.tokens(5, 9)
    assert_same_rows(exported(ids), models.logits(quantized, ids))
    assert relative_error(exported(ids), models.logits(model, ids)) < 0.05


@pytest.mark.parametrize("recipe", ["w8a8", "w8a8-static", "w8a16"])
def test_sequential_of_odd_widths(export, recipe):
    model = models.mlp(100, 33, 1, 7)
    quantized = qpass.quantize(model, recipe, calibration=[models.uneven_rows(256, 100)])
    exported = export(quantized, models.uneven_rows(1, 100))

    assert exported.inputs == {"input": ["batch", 100]}
    exported.assert_integer_products(0 if recipe == "w8a16" else 3)
    rows = models.uneven_rows(17, 100, seed=1)
    rows[3] = 0
    assert_same_rows(exported(rows), models.logits(quantized, rows))
    assert relative_error(exported(rows), models.logits(model, rows)) < 0.05
    assert exported(rows[:0]).shape == (0, 7)


def test_rows_are_not_coupled_and_an_identity_transform_leaves_no_nodes(export):
    model = models.mlp(100, 24)
    rows = torch.randn(1, 100) * torch.tensor([[1.0], [1000.0], [0.0]])
    exported = export(qpass.quantize(model, qpass.Recipe(**PLAIN)), rows)

    assert torch.equal(exported(rows)[:1], exported(rows[:1]))
    assert torch.equal(exported(rows)[2], model[0].bias)
    assert {node.op_type for node in exported.graph.node if "input" in node.input} == {"Abs", "Div"}


@pytest.mark.parametrize("target", ["torch", "onnx"])
def test_the_largest_codes_do_not_saturate(export, target):
    model = nn.Linear(512, 32, bias=False)
    nn.init.ones_(model.weight)
    rows = torch.ones(17, 512)
    exported = export(qpass.quantize(model, qpass.Recipe(**PLAIN), target=target), rows)

    exported.assert_integer_products(1)
    torch.testing.assert_close(exported(rows), torch.full((17, 32), 512.0))
    torch.testing.assert_close(exported(-rows[:1]), torch.full((1, 32), -512.0))


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_a_bias_beyond_int32_survives(export, activations):
    model, rows = nn.Linear(32, 8), 1e-4 * torch.randn(64, 32)
    model.weight.data *= 1e-4
    quantized = qpass.quantize(model, qpass.Recipe(activations=activations, **PLAIN), calibration=[rows])
    exported = export(quantized, rows)

    exported.assert_integer_products(1)
    torch.testing.assert_close(exported(rows), models.logits(model, rows))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 32, bias=False)

    def forward(self, x, gain=1.0):
        once = self.layer(x) + x
        return {"twice": gain * self.layer(once), "x": once}


def test_a_layer_called_twice_into_a_residual_add(export):
    rows = torch.randn(64, 32)
    quantized = qpass.quantize(Residual(), qpass.Recipe(activations="static", **PLAIN), calibration=[rows])
    exported = export(quantized, {"x": rows, "gain": 3.0})

    assert (list(exported.inputs), exported.outputs) == (["x"], ["twice", "output_x"])
    assert exported.code_shapes() == [(32, 32)]
    exported.assert_integer_products(2)
    assert_same_rows(exported(rows), quantized(rows, 3.0)["twice"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_exports_in_float32_and_the_model_is_unchanged(export, dtype):
    model = nn.Sequential(nn.LayerNorm(48), nn.Dropout(), *models.mlp(48, 32, 8)).to(dtype)
    quantized = qpass.quantize(model).train()
    before = copy.deepcopy(quantized.state_dict())
    rows = torch.randn(9, 48)
    exported = export(quantized, rows.to(dtype))

    assert quantized.training
    torch.testing.assert_close(quantized.state_dict(), before, rtol=0, atol=0)
    assert_same_rows(exported(rows), models.logits(quantized.float().eval(), rows))


def test_remembered_inputs_hold_no_values(export):
    rows = torch.randn(3, 16)
    quantized = qpass.quantize(models.mlp(16, 4), calibration=[rows])

    assert [tensor.is_meta for tensor in quantized._qpass_inputs.tensors()] == [True]
    assert_same_rows(export(copy.deepcopy(quantized))(rows), models.logits(quantized, rows))


def test_a_large_model_has_external_data_and_a_failure_keeps_the_earlier_files(path, monkeypatch):
    monkeypatch.setattr(files, "LARGEST_INLINE_BYTES", 1000)
    first, second, rows = qpass.quantize(models.mlp(64, 64)), qpass.quantize(models.mlp(64, 32)), torch.randn(4, 64)
    qpass.export_onnx(first, path, rows)
    earlier = {file.name: file.read_bytes() for file in path.parent.iterdir()}
    assert earlier.keys() == {"model.onnx", "model.onnx.data"}
    assert len(earlier["model.onnx.data"]) >= 64 * 64
    assert __file__.encode() not in earlier["model.onnx"] and b"site-packages" not in earlier["model.onnx"]

    def failing_at_the_last_step(source, destination, replace=Path.replace):
        if destination == path:
            raise OSError("The disk is full")
        return replace(source, destination)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk is full"):
        patch.setattr(Path, "replace", failing_at_the_last_step)
        qpass.export_onnx(second, path, rows)
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == earlier

    qpass.export_onnx(second, path, rows)
    assert_same_rows(Exported(path)(rows), models.logits(second, rows))


class Spectrum(nn.Linear):
    def forward(self, x):
        return torch.linalg.eigvalsh(super().forward(x))


def test_a_recipe_with_no_onnx_form_is_refused_before_calibration():
    with pytest.raises(ValueError, match="w4a4 recipe has no ONNX form"):
        qpass.quantize(models.mlp(16, 4), "w4a4", target="onnx", calibration=[None])


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else -super().forward(x)


@pytest.mark.parametrize(
    ("make", "example", "message"),
    [
        (lambda: models.mlp(16, 4), torch.ones(2, 16), "no quantized layer"),
        (lambda: qpass.quantize(models.mlp(16, 4), qpass.Recipe(weight_bits=None)), torch.ones(2, 16), "weight_bits"),
        (lambda: qpass.quantize(models.tiny("mixtral")), None, r"layers\.0\..*stack of experts"),
        (lambda: qpass.quantize(models.mlp(16, 4)), None, "pass example_inputs="),
        (lambda: qpass.quantize(models.mlp(16, 4)), torch.ones(2, 5), "does not run on example_inputs=.*16 input"),
        (lambda: qpass.quantize(Branching(16, 4), example_inputs=torch.ones(2, 16)), torch.ones(2, 16), "one graph"),
        (lambda: qpass.quantize(Spectrum(4, 4), example_inputs=torch.eye(4)), torch.eye(4), "no ONNX form.*eig"),
        (lambda: qpass.quantize(models.mlp(16, 4), "w4a4"), torch.ones(2, 16), "under 8 bits have no ONNX form"),
        (lambda: qpass.quantize(models.mlp(16, 4), qpass.Recipe(6)), torch.ones(2, 16), "8-bit steps"),
    ],
    ids=[
        "float",
        "unrounded",
        "experts",
        "no example",
        "wrong example",
        "branching",
        "unknown operator",
        "a4",
        "steps",
    ],
)
def test_refusals_name_the_cause_and_write_nothing(path, make, example, message):
    model = make()
    with pytest.raises(ValueError, match=message):
        qpass.export_onnx(model, path, example)
    assert not list(path.parent.iterdir())


def test_a_bad_path_is_refused(tmp_path):
    quantized = qpass.quantize(models.mlp(16, 4))
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        qpass.export_onnx(quantized, tmp_path / "missing" / "model.onnx")


def test_a_missing_library_names_the_extra(path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("qpass.exporters.onnx")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx_ir", None)
    with pytest.raises(ModuleNotFoundError, match="needs onnx_ir: install qpass with its 'onnx' extra"):
        qpass.export_onnx(qpass.quantize(models.mlp(16, 4)), path)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 96)

    def forward(self, x, allowed):
        query, key, value = self.project(x).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(query, key, value, allowed[:, None], scale=0.7)


def test_attention_gives_zeros_to_a_token_that_may_see_none(export):
    quantized, x, allowed = qpass.quantize(Attention(), "w8a16"), torch.randn(3, 5, 32), torch.rand(3, 5, 5) < 0.6
    allowed[1, 2] = False
    exported = export(quantized, (x, allowed))

    assert not exported.operators["IsNaN"]
    torch.testing.assert_close(exported(x, allowed), quantized(x, allowed), atol=1e-5, rtol=1e-4)


def test_a_vision_transformer(export):
    config = transformers.ViTConfig(
        hidden_size=64, num_hidden_layers=1, num_attention_heads=2, image_size=32, patch_size=8
    )
    model, images = models.randomized(transformers.ViTForImageClassification(config)), torch.randn(24, 3, 32, 32)
    exported = export(qpass.quantize(model, "w8a8-static", calibration=images[:19].split(4), target="onnx"))

    assert exported.is_standard and exported.inputs["pixel_values"][0] == "batch"
    exported.assert_integer_products(5)
    assert relative_error(exported(images[19:]), models.logits(model, images[19:])) < 0.05
    (patches,) = (product for product in exported.report.float_products if "Conv" in product.operator)
    assert patches.layer.endswith("patch_embeddings.projection") and "`quantize` left it" in patches.reason


def test_the_report_names_each_float_product_and_why(export):
    recipe = qpass.Recipe(overrides={"2": "w8a16"})
    exported = export(qpass.quantize(models.mlp(32, 32, 32, 8), recipe, skip=["4"], target="onnx"), torch.randn(2, 32))

    report = exported.report
    assert report.integer_products == 1 and report.error < 1e-3
    assert len(report.float_products) == sum(exported.operators[kind] for kind in ("MatMul", "Gemm", "FusedGemm")) == 4
    reasons = [(product.layer, product.reason) for product in report.float_products]
    for (layer, reason), wanted in zip(
        reasons, [("0", "rotation"), ("2", "rotation"), ("2", "once"), ("4", "skipped")], strict=True
    ):
        assert layer == wanted[0] and wanted[1] in reason
    assert "1 products in integers, 4 in float" in str(report)


def test_a_weight_that_is_decoded_on_every_run_is_warned_of(path, monkeypatch):
    def unfusable(x, rank, step, row_scale, codes, scale, style):
        weight = products.op.DequantizeLinear(products.constant(codes), products.constant(scale), axis=1)
        return products.op.Mul(products.op.MatMul(x, products.op.Neg(products.op.Neg(weight))), row_scale)

    monkeypatch.setattr(products, "_integer_product", unfusable)
    with pytest.warns(UserWarning, match="decode these weights on every run"):
        report = qpass.export_onnx(
            qpass.quantize(models.mlp(32, 8), qpass.Recipe(**PLAIN), target="onnx"), path, torch.randn(2, 32)
        )
    assert report.integer_products == 0 and [product.is_slow for product in report.float_products] == [True]


def test_a_graph_that_computes_something_else_is_not_written(path, monkeypatch):
    monkeypatch.setattr(products, "_addend", lambda *_: None)
    with pytest.raises(ValueError, match="from the PyTorch model's"):
        qpass.export_onnx(qpass.quantize(models.mlp(32, 8)), path, torch.randn(2, 32))
    assert not list(path.parent.iterdir())


def test_a_model_whose_head_was_removed_still_exports(export):
    quantized, rows = qpass.quantize(models.mlp(32, 32, 8), target="onnx"), torch.randn(5, 32)
    quantized[2] = nn.Identity()
    assert_same_rows(export(quantized, rows)(rows), quantized(rows))


class Tapped(nn.Module):
    """The residual sum has a reader before its norm."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Linear(32, 32), nn.Linear(32, 32), nn.Parameter(torch.rand(32) + 0.5)

    def forward(self, x):
        h = self.second(x) + self.first(x)
        tap = h.mean(1)
        return self.second(self.gain * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6))), tap


def test_a_sum_that_is_read_before_its_norm(export):
    quantized, x = qpass.quantize(Tapped(), "w8a16"), torch.randn(2, 5, 32)
    exported = export(quantized, x)
    assert exported.operators["SkipSimplifiedLayerNormalization"] == 1
    torch.testing.assert_close(exported.run(x), list(quantized(x)), atol=1e-4, rtol=1e-4)


class Choosing(nn.Linear):
    def forward(self, x, mask):
        return {"choice": super().forward(x).flip(1)[:, :].argmax(-1), "mask": mask}


def test_whole_outputs_are_not_compared_and_an_input_among_them_keeps_its_name(export):
    inputs = torch.randn(3, 32), torch.arange(3)
    quantized = qpass.quantize(Choosing(32, 8), "w8a16", example_inputs=inputs)
    exported = export(quantized, inputs)

    assert list(exported.inputs) == ["x", "mask"] and exported.report.error is None
    torch.testing.assert_close(exported.run(*inputs), list(quantized(*inputs).values()))


def test_float_activations_do_not_pay_for_pair_limits():
    model, recipe = models.mlp(256, 64), qpass.Recipe(activations="float", **PLAIN)
    codes = [qpass.quantize(model, recipe, target=target)[0].weight.store.codes for target in ("torch", "onnx")]
    assert torch.equal(*codes)
