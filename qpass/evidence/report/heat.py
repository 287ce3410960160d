"""Layers laid out by block and kind, which are read from the numbers in their names."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from qpass.evidence.report.axes import finite

SHADES = 8
_MOST_COLUMNS = 40


class Grid(NamedTuple):
    stack: str  # What the names have before their block's number.
    blocks: list[str]
    rows: dict[str, list[str | None]]  # By kind, each block's layer.


class Shading(NamedTuple):
    """A lower figure is darker."""

    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float | None], least_span: float) -> "Shading":
        """`least_span` keeps small differences from looking large. A few very high figures do not set the scale."""
        known = sorted(finite(values)) or [0]
        low = math.floor(known[0])
        return cls(low, max(math.ceil(known[len(known) * 19 // 20]), low + least_span))

    def shade(self, value: float) -> int:
        share = 1 if math.isnan(value) else (self.high - value) / (self.high - self.low)
        return int(min(max(share * SHADES, 0), SHADES - 1))


def layout(names: Iterable[str]) -> tuple[list[Grid], list[str]]:
    """The grids, and the layers whose names have no number."""
    stacks, loose = defaultdict(list), []
    for name in names:
        parts = name.split(".")
        if places := _numbered(parts):
            stacks[".".join(parts[: places[0]])].append(name)
        else:
            loose.append(name)
    return [grid for stack, own in stacks.items() for grid in _wrapped(stack, _cells(own))], loose


def _numbered(parts: list[str]) -> list[int]:
    return [place for place, part in enumerate(parts) if part.isdecimal()]


def _cells(names: list[str]) -> dict[tuple[str, str], str]:
    """A block may have several numbers, as in stages of blocks. It gets as many as make the grid smallest."""
    most = max(len(_numbered(name.split("."))) for name in names)
    choices = [{_block_and_kind(name, depth): name for name in names} for depth in range(1, most + 1)]
    return min(choices, key=lambda cells: sum(len(set(side)) for side in zip(*cells, strict=True)))


def _block_and_kind(name: str, depth: int) -> tuple[str, str]:
    parts = name.split(".")
    places = _numbered(parts)[:depth]
    rest = [part for place, part in enumerate(parts) if place > places[0] and place not in places]
    return ".".join(parts[place] for place in places), ".".join(rest)


def _wrapped(stack: str, cells: Mapping[tuple[str, str], str]) -> list[Grid]:
    blocks = sorted({block for block, _ in cells}, key=lambda block: list(map(int, block.split("."))))
    width, grids = math.ceil(len(blocks) / math.ceil(len(blocks) / _MOST_COLUMNS)), []
    for start in range(0, len(blocks), width):
        own = blocks[start : start + width]
        kinds = dict.fromkeys(kind for block, kind in cells if block in own)
        grids.append(Grid(stack, own, {kind: [cells.get((block, kind)) for block in own] for kind in kinds}))
    return grids
