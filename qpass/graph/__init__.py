"""Capturing a model as graphs, running them block by block, and reading their structure."""
