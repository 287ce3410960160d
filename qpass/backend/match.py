"""Match trees of ATen operators against a graph whose nodes have `meta["val"]`.

A pattern is a `Capture`, `Op`, `OneOf` or `Through`, `ANY`, or a constant that the argument must equal.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
ANY = object()


@dataclass(frozen=True)
class Capture:
    """Names an argument. Every use of a name must meet the same one. With no `pattern`, it lies outside the match."""

    name: str
    pattern: Any = ANY


class Op:
    """A call of one of `targets`. Arguments go in the schema's order, or by its names.

    Those left out must have their defaults, unless `arguments` ends with `...`.
    """

    def __init__(self, targets: Any, *arguments: Any, commutative: bool = False, **named: Any) -> None:
        self.targets = targets if isinstance(targets, tuple) else (targets,)
        self.open_ended = bool(arguments) and arguments[-1] is ...
        given = arguments[:-1] if self.open_ended else arguments
        self.orders = [given, (given[1], given[0], *given[2:])] if commutative else [given]
        self.named = named


class OneOf:
    """Earlier choices are tried first."""

    def __init__(self, *choices: Any) -> None:
        self.choices = choices


class Through:
    """`pattern`, behind any number of nodes that one of `kinds` accepts, such as `is_cast`. More are tried first."""

    def __init__(self, pattern: Any, *kinds: Callable[[fx.Node], bool]) -> None:
        self.pattern, self.kinds = pattern, kinds


class Match(NamedTuple):
    captures: dict[str, Any]
    nodes: tuple[fx.Node, ...]  # What the pattern covers, each once. The root is first, and outer nodes precede inner.
    leaves: tuple[Any, ...]  # What the captures with no pattern met.

    @property
    def inputs(self) -> set[fx.Node]:
        return {source for node in self.nodes for source in node.all_input_nodes}.difference(self.nodes)


@dataclass(frozen=True)
class Mismatch:
    """Why the attempt that got furthest failed."""

    reason: str

    def __bool__(self) -> bool:
        return False


def match(pattern: Any, root: fx.Node, objection: Callable[[Match], str | None] = lambda _: None) -> Match | Mismatch:
    """The first match whose inner nodes have no other user, and to which `objection` gives no reason against."""
    search, refusal = _Search(), None
    for found in search.matches(pattern, root, Match({}, (), ())):
        reason = _other_use(found) or objection(found)
        if reason is None:
            return found
        refusal = refusal or reason
    return Mismatch(refusal or search.reason)


def value(node: Any) -> Any:
    """A node's fake result. A constant is its own."""
    return node.meta.get("val") if isinstance(node, fx.Node) else node


def same_sizes(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Whether they are equal for every input. Unlike `==`, it adds no guard."""
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in zip(left, right, strict=True))


def is_contiguous(tensor: Tensor) -> bool:
    """For every input, and with no guard."""
    expected: Any = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if not (statically_known_true(size == 1) or statically_known_true(stride == expected)):
            return False
        expected = expected * size
    return True


def is_cast(node: fx.Node) -> bool:
    """From one float dtype to another, on one device."""
    if node.target is not aten._to_copy.default:
        return False
    before, after = value(node.args[0]), value(node)
    return before.is_floating_point() and after.is_floating_point() and before.device == after.device


def is_identity(node: fx.Node) -> bool:
    """A copy, or a view of the whole in the same shape. Dropout in eval mode leaves one of these, or nothing."""
    if node.target in (aten.slice.Tensor, aten.expand.default):
        return same_sizes(value(node).shape, value(node.args[0]).shape)
    return node.target in (aten.clone.default, aten.alias.default, aten.detach.default)


def is_reshape(node: fx.Node) -> bool:
    """The same elements in the same order, in the shape that its second argument lists."""
    return node.target in (aten.view.default, aten._unsafe_view.default)


def _other_use(found: Match) -> str | None:
    for node in found.nodes[1:]:
        if node in found.leaves:
            return f"{node} is both inside the match and an operand of it"
        if outsider := next((user for user in node.users if user not in found.nodes), None):
            return f"{node} is also used by {outsider}"
    return None


def _covering(found: Match, node: fx.Node) -> Match:
    return found if node in found.nodes else found._replace(nodes=(*found.nodes, node))


def _equals(constant: Any, argument: Any) -> bool:
    if isinstance(constant, float) and isinstance(argument, int | float):
        return math.isclose(constant, argument, rel_tol=1e-6)  # Models spell constants to different lengths.
    return not isinstance(argument, fx.Node) and constant == argument


def _pairs(pattern: Op, order: Sequence[Any], node: fx.Node) -> list[tuple[Any, Any]]:
    """What each argument must match, and the argument."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(zip(order, node.args, strict=not pattern.open_ended))
    pairs = []
    for place, formal in enumerate(node.target._schema.arguments):
        given = node.args[place] if place < len(node.args) else node.kwargs.get(formal.name, formal.default_value)
        if place < len(order):
            pairs.append((order[place], given))
        elif formal.name in pattern.named or not pattern.open_ended:
            pairs.append((pattern.named.get(formal.name, formal.default_value), given))
    return pairs


class _Search:
    """Backtracks by generators: each yields every way to extend the match so far."""

    def __init__(self) -> None:
        self._furthest: tuple[int, Any, Any] = (-1, None, None)

    @property
    def reason(self) -> str:
        _, met, wanted = self._furthest
        return f"{met} is not {' or '.join(map(str, wanted.targets)) if isinstance(wanted, Op) else wanted}"

    def _fail(self, found: Match, met: Any, wanted: Any) -> None:
        if len(found.nodes) > self._furthest[0]:
            self._furthest = len(found.nodes), met, wanted

    def matches(self, pattern: Any, argument: Any, found: Match) -> Iterator[Match]:
        if isinstance(pattern, Op):
            if isinstance(argument, fx.Node) and argument.target in pattern.targets:
                for order in pattern.orders:
                    yield from self._all(_pairs(pattern, order, argument), _covering(found, argument))
            else:
                self._fail(found, argument, pattern)
        elif isinstance(pattern, Capture):
            yield from self._capture(pattern, argument, found)
        elif isinstance(pattern, OneOf):
            for choice in pattern.choices:
                yield from self.matches(choice, argument, found)
        elif isinstance(pattern, Through):
            if isinstance(argument, fx.Node) and any(kind(argument) for kind in pattern.kinds):
                yield from self.matches(pattern, argument.args[0], _covering(found, argument))
            yield from self.matches(pattern.pattern, argument, found)
        elif pattern is ANY or _equals(pattern, argument):
            yield found
        else:
            self._fail(found, argument, pattern)

    def _capture(self, pattern: Capture, argument: Any, found: Match) -> Iterator[Match]:
        if found.captures.get(pattern.name, argument) != argument:
            self._fail(found, argument, found.captures[pattern.name])
            return
        leaves = (*found.leaves, argument) if pattern.pattern is ANY else found.leaves
        named = Match({**found.captures, pattern.name: argument}, found.nodes, leaves)
        yield from self.matches(pattern.pattern, argument, named)

    def _all(self, pairs: list[tuple[Any, Any]], found: Match) -> Iterator[Match]:
        if not pairs:
            yield found
            return
        for extended in self.matches(*pairs[0], found):
            yield from self._all(pairs[1:], extended)
