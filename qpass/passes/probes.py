"""Run the data through the float graphs, and look at values on the way."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from qpass import progress
from qpass.graph.capture import Trace
from qpass.graph.program import Program
from qpass.graph.replay import Step, ValueOf, float_step, replay

# By the node that they run just before. They can read any value that it or a later node reads.
Probes = dict[fx.Node, list[Callable[[ValueOf], None]]]


def run_probes(program: Program, title: str, probes: Mapping[Trace, Probes]) -> None:
    for trace, call in progress.track(title, program.traced_data):
        if own := probes.get(trace):
            for _ in replay(trace, _probing(float_step(call, program.device), own), end=max(own)):
                pass


def _probing(step: Step, probes: Probes) -> Step:
    def probing(node: fx.Node, value_of: ValueOf) -> Any:
        for probe in probes.get(node, ()):
            probe(value_of)
        return step(node, value_of)

    return probing
