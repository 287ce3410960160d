import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
USE = """
import sys, torch, qpass
assert qpass.__file__.startswith(sys.argv[1]), qpass.__file__
assert "transformers" not in sys.modules and "onnx" not in sys.modules
model, x = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8)), torch.randn(4, 64)
q = qpass.quantize(model, calibration=[torch.randn(200, 64)])
assert 0 < (q(x) - model(x)).norm() < 0.02 * model(x).norm()
assert torch._dynamo.lookup_backend("qpass").__module__ == "qpass.backend"
"""


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_when_installed_outside_the_checkout(source, tmp_path):
    pip = sys.executable, "-m", "pip", "--quiet"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("torch_qpass-*.whl")
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, requirement)
    run(sys.executable, "-c", USE, site, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})


def test_imports_point_down():
    run(Path(sys.executable).with_name("lint-imports"), "--no-cache", cwd=ROOT)
