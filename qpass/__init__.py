"""qpass: a quantization compiler for PyTorch."""

from qpass.api.comparing import compare
from qpass.api.examining import Gate, evaluate, manifest, sensitivity, summary
from qpass.api.exporting import export_onnx
from qpass.api.monitoring import monitor
from qpass.api.planning import plan
from qpass.api.quantizing import quantize
from qpass.api.reporting import report
from qpass.corpus import Corpus
from qpass.evidence.compare import Comparison
from qpass.evidence.evaluation import Evaluation
from qpass.evidence.gate import Verdict
from qpass.evidence.manifest import Manifest
from qpass.evidence.monitor import Monitor
from qpass.evidence.plan import Plan
from qpass.evidence.probes import Probe
from qpass.evidence.sensitivity import Sensitivity
from qpass.evidence.summary import Summary
from qpass.recipe import PRESETS, Recipe

__all__ = [
    "PRESETS",
    "Comparison",
    "Corpus",
    "Evaluation",
    "Gate",
    "Manifest",
    "Monitor",
    "Plan",
    "Probe",
    "Recipe",
    "Sensitivity",
    "Summary",
    "Verdict",
    "compare",
    "evaluate",
    "export_onnx",
    "manifest",
    "monitor",
    "plan",
    "quantize",
    "report",
    "sensitivity",
    "summary",
]
