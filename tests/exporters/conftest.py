import pytest

import qpass
from tests.exporters.runtime import Exported


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.fixture
def export(path):
    def run(model, example_inputs=None, **options):
        report = qpass.export_onnx(model, path, example_inputs, **options)
        exported = Exported(path)
        exported.report = report
        return exported

    return run
