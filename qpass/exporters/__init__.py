"""From a quantized model to files that other runtimes read."""
