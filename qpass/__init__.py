"""qpass: a quantization compiler for PyTorch."""

from qpass.api import evaluate, quantize, summary
from qpass.evidence.evaluate import Evaluation
from qpass.evidence.summary import Summary
from qpass.recipe import PRESETS, Recipe

__all__ = ["PRESETS", "Evaluation", "Recipe", "Summary", "evaluate", "quantize", "summary"]
