"""Insert an observer node before each site, and run the data through the graphs, a block of sites at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, fx

from qpass import progress
from qpass.graph.capture import Trace
from qpass.graph.products import Product, stream_joined
from qpass.graph.program import Program, Site
from qpass.graph.replay import Pair, Step, ValueOf, float_step, paired_step, replay
from qpass.graph.rounded import RoundedProducts

# The observers of one block take about this much. A model that fits in one block holds no activations at all.
_BLOCK_BYTES = 2**30
_BYTES_A_CHANNEL = 4096
_ROWS_AN_UPDATE = 256


class Reading(NamedTuple):
    """Rows of a site's input. The other fields have an entry for each row, where they are known."""

    rows: Tensor
    sensitivity: Tensor | None = None  # How much the model's output feels an error in this row's product.
    exact: Tensor | None = None  # What the float model has in place of `rows`.
    stream_error: Tensor | None = None  # What the stream that the product joins lacks, beside the float model's.


class Observer(Protocol):
    def update(self, reading: Reading) -> None: ...


O = TypeVar("O", bound=Observer)  # noqa: E741


class _Inbox(Generic[O]):
    """Gathers short batches, such as single sentences, since an update costs nearly as much for one row as for many."""

    def __init__(self, observer: O) -> None:
        self._observer = observer
        self._waiting: list[Reading] = []

    def add(self, reading: Reading) -> None:
        if len(reading.rows) >= _ROWS_AN_UPDATE:
            self._observer.update(reading)
            return
        if self._waiting and [part is None for part in reading] != [part is None for part in self._waiting[0]]:
            self.flush()
        # Copies, as the model may go on to overwrite them.
        self._waiting.append(Reading._make(None if part is None else part.clone() for part in reading))
        if sum(len(waiting.rows) for waiting in self._waiting) >= _ROWS_AN_UPDATE:
            self.flush()

    def flush(self) -> O:
        if self._waiting:
            fields = zip(*self._waiting, strict=True)
            self._observer.update(Reading._make(None if parts[0] is None else torch.cat(parts) for parts in fields))
            self._waiting = []
        return self._observer


def observed(
    program: Program, title: str, sites: list[Site], make_observer: Callable[[Site], O], in_turn: bool = False
) -> Iterator[tuple[Site, O | None]]:
    """Each site with an observer that has seen all of its input, or None if no data reached it.

    With `in_turn`, a site is observed only once the caller is done with the one before, and reads what the sites
    rounded by then compute.
    """
    inboxes: dict[Site, _Inbox[O]] = {}
    rounded = RoundedProducts(program)

    def feed(site: Site, product: Product, batch: int, activation: Pair, experts: Pair, stream: Pair) -> None:
        like = site.transform.multiplier
        if not len(rows := product.rows_of(activation.changed).to(like)):
            return
        if product.weight.ndim == 3:
            site.experts_reached.update(product.experts_used(experts.exact))
        if all(end.isfinite() for end in rows.aminmax()):
            if site not in inboxes:
                inboxes[site] = _Inbox(make_observer(site))
            exact = product.rows_of(activation.exact).to(like) if in_turn else None
            lack = None if stream.exact is None else product.rows_of(stream.exact.to(like) - stream.changed.to(like))
            inboxes[site].add(Reading(rows, site.sensitivity(product.node, batch), exact, lack))
        elif program.has_real_data:
            raise ValueError(f"The calibration data gives NaN or infinity at the input of {site.name}")

    def with_observers(step: Step, observers: dict[fx.Node, Site], batch: int) -> Step:
        def pair_of(argument: Any, value_of: ValueOf) -> Pair:
            if not isinstance(argument, fx.Node):
                return Pair(argument, argument)
            return value_of(argument) if in_turn else Pair(value_of(argument), value_of(argument))

        def observing(node: fx.Node, value_of: ValueOf) -> Any:
            if node not in observers:
                return step(node, value_of)
            return node.target(batch, *(pair_of(argument, value_of) for argument in node.args))  # type: ignore[operator]

        return observing

    blocks = [[site] for site in sites] if in_turn else _blocks(sites)
    with _observer_nodes(program, sites, feed, in_turn) as nodes, progress.bar(title, 2 * len(blocks)) as advance:
        runs = []
        for batch, (trace, call) in enumerate(program.traced_data):
            if observers := nodes[trace]:
                step = float_step(call, program.device)
                step = with_observers(paired_step(step, rounded.around(step)) if in_turn else step, observers, batch)
                runs.append((replay(trace, step, next(reversed(observers))), dict(observers)))
        for block in blocks:
            for run, unfed in runs:
                _run_until_fed(run, unfed, set(block))
                advance(1 / len(runs))
            for site in block:
                yield site, inboxes.pop(site).flush() if site in inboxes else None
                advance(1 / len(block))


def _run_until_fed(run: Iterator[fx.Node], unfed: dict[fx.Node, Site], block: set[Site]) -> None:
    last = next((node for node, site in reversed(unfed.items()) if site in block), None)
    if last is None:
        return
    for node in run:
        unfed.pop(node, None)
        if node is last:
            return
    unfed.clear()


def _blocks(sites: list[Site]) -> list[list[Site]]:
    blocks: list[list[Site]] = [[]]
    size = 0
    for site in sites:
        needs = site.width * (torch.float32.itemsize * site.width + _BYTES_A_CHANNEL)
        if blocks[-1] and size + needs > _BLOCK_BYTES:
            blocks.append([])
            size = 0
        blocks[-1].append(site)
        size += needs
    return blocks


@contextlib.contextmanager
def _observer_nodes(
    program: Program, sites: list[Site], feed: Callable[..., None], with_streams: bool
) -> Iterator[dict[Trace, dict[fx.Node, Site]]]:
    """One node for each activation of each site, in the order that they run."""
    inserted: dict[Trace, dict[fx.Node, Site]] = {trace: {} for trace, _ in program.traced_data}
    for trace, nodes in inserted.items():
        readers = [(products[0], site) for site in sites for products in site.by_activation(trace)]
        for product, site in sorted(readers, key=lambda pair: pair[0].node.meta["position"]):
            stream = stream_joined(product) if with_streams and len(site.weights) == 1 else None
            observer, operands = functools.partial(feed, site, product), (product.input, product.experts, stream)
            with trace.graph.inserting_before(product.node):
                nodes[trace.graph.create_node("call_function", observer, operands, name="observer")] = site
    try:
        yield inserted
    finally:
        for trace, nodes in inserted.items():
            for node in nodes:
                trace.graph.erase_node(node)
