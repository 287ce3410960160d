"""One HTML file with all that is known of a quantized model. Its charts are plain HTML and SVG, so text stays text."""

from qpass.evidence.report.page import Contents, render

__all__ = ["Contents", "render"]
