"""Trace the model: leaves the example's graph, and a graph for each batch of data."""

from qpass import progress
from qpass.graph.capture import capture, capture_all
from qpass.graph.program import Program


def capture_example(program: Program) -> None:
    if program.example is not None:
        program.trace = capture(program.model, program.example, program.adapter)
        # The copy's parameters were new, so any version after the first is the model's own doing.
        program.skipped |= {p: "the model writes to it as it runs" for p in program.names if p._version}


def capture_data(program: Program) -> None:
    program.traced_data = capture_all(program.model, progress.track("Tracing", program.data), program.adapter)
