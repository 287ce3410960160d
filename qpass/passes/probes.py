"""Run the data through the float graphs, and look at values on the way."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from qpass import progress
from qpass.graph.capture import Trace
from qpass.graph.program import Program
from qpass.graph.replay import Step, ValueOf, float_step, replay

# By the node that they run just before. They can read the value before it, and any that are still to be read.
Probes = dict[fx.Node, list[Callable[[ValueOf], None]]]


def run_probes(program: Program, title: str, probes: Mapping[Trace, Probes]) -> None:
    for trace, call in progress.track(title, program.traced_data):
        if own := probes.get(trace):
            for _ in replay(trace, _probing(float_step(call, program.device), own), end=max(own)):
                pass


def _probing(step: Step, probes: Probes) -> Step:
    latest = None  # A replay does not keep a value that nothing reads.

    def probing(node: fx.Node, value_of: ValueOf) -> Any:
        nonlocal latest
        for probe in probes.get(node, ()):
            probe(lambda source: latest if source is node.prev else value_of(source))
        latest = step(node, value_of)
        return latest

    return probing
