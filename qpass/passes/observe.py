"""Insert an observer node before each site, and run the data through the graphs, a block of sites at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor, fx

from qpass import progress
from qpass.graph.capture import Trace
from qpass.graph.nodes import origin
from qpass.graph.products import Product
from qpass.graph.program import Program, Site
from qpass.graph.replay import replay

# The observers of one block take about this much. A model that fits in one block holds no activations at all.
_BLOCK_BYTES = 2**30
_BYTES_A_CHANNEL = 4096
_ROWS_AN_UPDATE = 256


class Observer(Protocol):
    def update(self, rows: Tensor) -> None: ...


O = TypeVar("O", bound=Observer)  # noqa: E741


class _Inbox(Generic[O]):
    """Gathers short batches, such as single sentences, since an update costs nearly as much for one row as for many."""

    def __init__(self, observer: O) -> None:
        self._observer = observer
        self._waiting: list[Tensor] = []

    def add(self, rows: Tensor) -> None:
        self._waiting.append(rows.clone())  # The model may go on to overwrite them.
        if sum(map(len, self._waiting)) >= _ROWS_AN_UPDATE:
            self.flush()

    def flush(self) -> O:
        if self._waiting:
            self._observer.update(torch.cat(self._waiting))
            self._waiting = []
        return self._observer


def observed(program: Program, title: str, make_observer: Callable[[Site], O]) -> Iterator[tuple[Site, O | None]]:
    """Each site with an observer that has seen all of its input, or None if no data reached it."""
    inboxes: dict[Site, _Inbox[O]] = {}

    def feed(site: Site, product: Product, activation: Tensor, experts: int | Tensor | None) -> None:
        rows = activation.movedim(product.input_axis, -1).reshape(-1, site.width).to(site.transform.multiplier)
        if not len(rows):
            return
        if product.weight.ndim == 3:
            site.experts_reached.update(product.experts_used(experts))
        if rows.abs().max().isfinite():
            if site not in inboxes:
                inboxes[site] = _Inbox(make_observer(site))
            inboxes[site].add(rows)
        elif program.has_real_data:
            raise ValueError(f"The calibration data gives NaN or infinity at the input of {site.name}")

    blocks = _blocks(program.sites)
    with _observer_nodes(program, feed) as nodes, progress.bar(title, 2 * len(blocks)) as advance:
        traced = [(trace, call) for trace, call in program.traced_data if nodes[trace]]
        runs = [replay(trace, call, program.device, next(reversed(nodes[trace]))) for trace, call in traced]
        unfed = [dict(nodes[trace]) for trace, _ in traced]
        for block in blocks:
            for run, waiting in zip(runs, unfed, strict=True):
                _run_until_fed(run, waiting, set(block))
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
def _observer_nodes(program: Program, feed: Callable[..., None]) -> Iterator[dict[Trace, dict[fx.Node, Site]]]:
    """One node for each activation of each site, in the order that they run."""
    inserted: dict[Trace, dict[fx.Node, Site]] = {trace: {} for trace, _ in program.traced_data}
    for trace, nodes in inserted.items():
        products = [(product, site) for site in program.sites for product in site.products.get(trace, ())]
        seen = set()
        for product, site in sorted(products, key=lambda pair: pair[0].node.meta["position"]):
            if (key := (origin(product.input), product.experts, site)) not in seen:
                seen.add(key)
                observer, operands = functools.partial(feed, site, product), (product.input, product.experts)
                with trace.graph.inserting_before(product.node):
                    nodes[trace.graph.create_node("call_function", observer, operands, name="observer")] = site
    try:
        yield inserted
    finally:
        for trace, nodes in inserted.items():
            for node in nodes:
                trace.graph.erase_node(node)
