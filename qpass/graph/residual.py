"""Find a residual stream: what writes to it, which norms read it, and the modules at its two ends."""

from dataclasses import dataclass

from torch import fx

from qpass.graph.capture import ModuleCall, Trace
from qpass.graph.channels import Absorber, ChannelAnalysis, Fold
from qpass.graph.nodes import Declined, describe, keeps_rows, name_of
from qpass.graph.program import Site


@dataclass
class Stream:
    width: int
    entry: ModuleCall  # Its input is the stream's first value.
    exit: ModuleCall  # The last norm.
    writers: list[Absorber]
    readers: list[tuple[Site, Fold]]


def norm_calls(trace: Trace) -> list[ModuleCall]:
    """Calls of modules that have nothing but a gain, and perhaps a bias, for each channel of their input."""
    return [
        call
        for call in trace.calls
        if call.input is not None
        and {parameter.shape for parameter in call.module.parameters()} == {call.input.meta["shape"][-1:]}
        and not any(call.module.children())
    ]


def stream_into(last: ModuleCall, trace: Trace, analysis: ChannelAnalysis, sites: list[Site]) -> Stream:
    """The stream that ends in the norm `last`; raises `Declined` unless only projections and norms meet it."""
    norms = norm_calls(trace)
    assert last.input is not None
    first, nodes, writers = _walk_back(last.input, {call.input for call in norms}, trace, analysis)
    inner = [call for call in norms if call is not last and (call.input in nodes or call.input is first)]
    reads_first = [user for user in first.users if user in nodes or _inside(user, inner)]
    entry = trace.innermost_call(reads_first)
    if entry.input is not first or not entry.name:
        raise Declined("no module takes its first value as an argument")
    if any(sum(other.module is call.module for other in trace.calls) > 1 for call in (entry, last)):
        raise Declined("a module at one of its ends is called more than once")
    for node in (*nodes, first):
        if "watched_by" in node.meta:
            raise Declined(f"it is seen by {node.meta['watched_by']}")
        for user in node.users:
            is_unaffected = user.op == "output" or (node is first and not _inside(user, [entry]))
            if not (is_unaffected or user in nodes or _inside(user, [*inner, last])):
                raise Declined(f"it is also read by {describe(user)}")
    absorbers = [absorber for writer in writers for absorber in analysis.absorbers_of(writer)]
    readers = [_reader(call, trace, analysis, sites) for call in inner]
    return Stream(first.meta["shape"][-1], entry, last, absorbers, readers)


def _inside(node: fx.Node, calls: list[ModuleCall]) -> bool:
    return any(node.meta["position"] in call.span for call in calls)


def _summands(node: fx.Node) -> list[fx.Node]:
    """The operands that this node passes on or adds up; none if it does anything else."""
    name, sources = name_of(node), [source for source in node.args if isinstance(source, fx.Node)]
    if keeps_rows(node) or (name in ("mul", "div") and sources == [node.args[0]]):
        return sources[:1]
    return sources if name == "add" and len(sources) == 2 else []


def _walk_back(
    end: fx.Node, normed: set[fx.Node | None], trace: Trace, analysis: ChannelAnalysis
) -> tuple[fx.Node, set[fx.Node], list[fx.Node]]:
    """The stream's first value, its later ones, and the projections among those."""
    continues: set[fx.Node] = set()
    for node in trace.graph.nodes:
        if any(source in normed or source in continues for source in _summands(node)):
            continues.add(node)
    starts, nodes, writers, waiting = set(), set(), [], [end]
    while waiting:
        node = waiting.pop()
        if node in normed and node not in continues:
            starts.add(node)
        elif node not in nodes:
            nodes.add(node)
            if node in analysis.products:
                writers.append(node)
            elif sources := _summands(node):
                waiting.extend(sources)
            else:
                raise Declined(f"{describe(node)} writes to it, and not a projection")
    if len(starts) != 1 or not writers:
        raise Declined("it does not run from one norm to another")
    return starts.pop(), nodes, writers


def _reader(norm: ModuleCall, trace: Trace, analysis: ChannelAnalysis, sites: list[Site]) -> tuple[Site, Fold]:
    """The site behind a norm, which has to take over the norm's gain."""
    refusal = Declined(f"{norm.name} does not feed quantized layers alone")
    for site in sites:
        products = site.products.get(trace)
        if products and _comes_from(products[0].input, norm):
            fold = analysis.fold_for(site)
            if fold.is_gain and _inside(fold.producer, [norm]) and fold.labels.tolist() == list(range(fold.channels)):
                return site, fold
    raise refusal


def _comes_from(node: fx.Node, call: ModuleCall) -> bool:
    while not _inside(node, [call]) and keeps_rows(node):
        node = node.all_input_nodes[0]
    return _inside(node, [call])
