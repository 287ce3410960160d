import dataclasses

import onnx
import pytest
import torch

import qpass
from tests import models
from tests.exporters.runtime import Exported, assert_same_rows
from tests.models import relative_error

W4A8, W4A16 = qpass.PRESETS["w4a8"], qpass.PRESETS["w4a16"]
ROWS = models.uneven_rows(9, 200, seed=1)


def quantize(recipe, target="onnx", **changes):
    model = models.mlp(200, 75, 7)  # No block divides these, and an odd count of codes leaves half a byte.
    return qpass.quantize(
        model, dataclasses.replace(recipe, **changes), calibration=[models.uneven_rows(256, 200)], target=target
    )


@pytest.mark.parametrize(
    ("changes", "block", "has_zero_points"),
    [
        ({}, 32, True),
        ({"signed_steps": True}, 32, False),
        ({"symmetric": True, "group_size": 64}, 64, False),
        ({"group_size": 96, "rotation": "online"}, 32, True),
        ({"weight_bits": 3, "group_size": "channel"}, 32, False),
    ],
    ids=["preset", "signed steps", "symmetric", "groups of 96", "three bits"],
)
@pytest.mark.parametrize("standard_only", [False, True])
def test_packed_weights_give_the_torch_models_result(path, changes, block, has_zero_points, standard_only):
    quantized = quantize(W4A16, **changes)
    report = qpass.export_onnx(quantized, path, standard_only=standard_only)
    # Only onnxruntime's own operator can say that activations stay float.
    exported = Exported(path, **({"qdq_matmulnbits_accuracy_level": "1"} if standard_only else {}))

    assert exported.is_standard == standard_only == any("accuracy_level" in note for note in report.notes)
    assert exported.attributes("MatMulNBits", "accuracy_level") == [1, 1]
    assert exported.attributes("MatMulNBits", "block_size")[0] == block
    first = next(node for node in exported.optimized.node if node.op_type == "MatMulNBits")
    assert any(first.input[3:4]) == has_zero_points
    assert_same_rows(exported(ROWS), models.logits(quantized, ROWS))


@pytest.mark.parametrize("standard_only", [False, True])
def test_w4a8_runs_in_integers_from_half_a_byte_a_weight(export, standard_only):
    quantized = quantize(W4A8)
    exported = export(quantized, standard_only=standard_only)

    assert exported.attributes("MatMulNBits", "accuracy_level") == [4, 4]
    assert exported.report.integer_products == 2 and not exported.report.float_products
    kind = onnx.TensorProto.INT4 if standard_only else onnx.TensorProto.UINT8
    assert sum(len(t.raw_data) for t in exported.graph.initializer if t.data_type == kind) < 0.6 * (200 + 7) * 75
    assert relative_error(exported(ROWS), models.logits(quantized, ROWS)) < 0.04
    assert torch.equal(exported(ROWS[:2] * torch.tensor([[1], [1000]]))[0], exported(ROWS[:2])[0])


@pytest.mark.parametrize(
    ("recipe", "target", "changes"),
    [(W4A8, "torch", {}), (W4A16, "torch", {}), (W4A8, "onnx", {"activations": "static"})],
)
def test_weights_that_cannot_stay_packed_export_as_their_levels(export, recipe, target, changes):
    quantized = quantize(recipe, target, **changes)
    exported = export(quantized)

    assert "2 weights take a byte for each code" in str(exported.report)
    assert_same_rows(exported(ROWS), models.logits(quantized, ROWS))


@pytest.mark.parametrize("changes", [{"weight_bits": 6}, {"weight_bits": 8}, {"activations": "static", "step_bits": 8}])
def test_groups_with_no_fast_kernel_are_refused_before_calibration(changes):
    with pytest.raises(ValueError, match=r"no ONNX form\. The nearest are 'w4a8' and 'w8a8'"):
        qpass.quantize(models.mlp(32, 4), dataclasses.replace(W4A8, **changes), target="onnx", calibration=[None])
