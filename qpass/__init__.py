"""qpass: a quantization compiler for PyTorch."""

from qpass.api import evaluate, export_onnx, quantize, summary
from qpass.evidence.evaluate import Evaluation
from qpass.evidence.summary import Summary
from qpass.recipe import PRESETS, Recipe

__all__ = ["PRESETS", "Evaluation", "Recipe", "Summary", "evaluate", "export_onnx", "quantize", "summary"]
