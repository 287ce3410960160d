"""The steps of a plan: native jobs, and the elementwise assignments that become jobs once they are fused."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from qpass.backend.plan.views import Address, Buffer, Size, View, merged
from qpass.kernels.cpu import loops
from qpass.kernels.cpu.formulas import Formula


class Job(NamedTuple):
    worker: int  # Its address.
    words: tuple[Any, ...]  # All but `claimed` and `threads`. Each is a `Size` or an `Address`.
    work: Size  # Roughly, the elements or multiplications that it goes through.
    name: str

    def buffers(self) -> list[Buffer]:
        return [word.buffer for word in self.words if isinstance(word, Address)]


@dataclass(frozen=True)
class Count:
    """Integers that are in no buffer: `first`, and more by `step` along the last axis."""

    first: Size
    step: int = 0


@dataclass(frozen=True)
class Index:
    """What picks the place along a dimension that is `size` long and has `stride`."""

    indices: View
    size: Size
    stride: Size
    wraps: bool = False


@dataclass(frozen=True)
class Indexed:
    """A view, further moved by indices. All of them broadcast to the step's shape."""

    view: View
    by: tuple[Index, ...]


Source = View | Indexed | Count


def read(source: Source) -> Formula:
    """A formula has its sources in place of operands' numbers, until it becomes a job."""
    dtype = torch.int64 if isinstance(source, Count) else _view_of(source).dtype
    return Formula("read", dtype, (source,))


def substituted(formula: Formula, change: Callable[[Any], Formula]) -> Formula:
    """With each "read" replaced by what `change` makes of its source."""
    if formula.operation == "read":
        return change(formula.arguments[0])
    if formula.operation == "constant":
        return formula
    return formula._replace(arguments=tuple(substituted(part, change) for part in formula.arguments))


@dataclass
class Assignment:
    """`target = formula` over `shape`; or, where it `sums`, the sum of that over the last axis."""

    target: View | Indexed
    formula: Formula
    shape: tuple[Size, ...]
    name: str
    sums: bool = False
    overwrites: bool = False  # Whether the target had values before.

    def sources(self) -> list[Source]:
        found: dict[Source, None] = {}
        substituted(self.formula, lambda source: found.setdefault(source) or self.formula)
        return list(found)

    def written(self) -> Buffer:
        return _view_of(self.target).buffer

    def views_read(self) -> Iterator[View]:
        yield from (_view_of(source) for source in self.sources() if not isinstance(source, Count))
        yield from (index.indices for source in (self.target, *self.sources()) for index in _indices(source))

    def in_place(self) -> list["Assignment"]:
        """As a write to a tensor that has values. One that reads its own target elsewhere goes by way of a copy."""
        if all(view.buffer is not self.written() or view == self.target for view in self.views_read()):
            return [replace(self, overwrites=True)]
        copy = View.scratch(self.shape, self.formula.dtype)
        return [replace(self, target=copy), replace(self, formula=read(copy), overwrites=True)]

    def job(self) -> Job:
        sources = [self.target, *self.sources()]
        indices = [index.indices for source in sources for index in _indices(source)]
        operands = [*sources, *indices]
        shape, strides = self._dimensions(operands, len(indices))

        words, forms, number = list(shape), [], len(sources)
        for operand, steps in zip(operands, strides, strict=True):
            dtype = None if isinstance(operand, Count) else _view_of(operand).dtype
            words += [operand.first if isinstance(operand, Count) else _view_of(operand).data_ptr(), *steps]
            lookups = []
            for index in _indices(operand):
                words += [index.size, index.stride]
                lookups.append(loops.Lookup(number, index.wraps))
                number += 1
            forms.append(loops.Operand(dtype, int(steps[-1]) if steps[-1] in (0, 1) else None, (*lookups,)))
        formula = substituted(self.formula, lambda source: read(source)._replace(arguments=(sources.index(source, 1),)))
        loop = loops.Loop(formula, tuple(forms), len(shape), self.sums)
        return Job(loops.worker(loop).address, tuple(words), math.prod(shape), self.name)

    def _dimensions(self, operands: list[Source], indices: int) -> tuple[list[Size], list[list[Size]]]:
        """As few as can be, and the last is a row."""
        strides = [_strides_over(operand, self.shape) for operand in operands]
        if self.sums:
            shape, outer = merged(self.shape[:-1], [each[:-1] for each in strides])
            return [*shape, self.shape[-1]], [[*first, each[-1]] for first, each in zip(outer, strides, strict=True)]
        # Rows follow the target's memory, as when it is channels-last.
        order = sorted(range(len(self.shape)), key=lambda axis: strides[0][axis] == 1)
        shape, steps = merged([self.shape[axis] for axis in order], [[each[i] for i in order] for each in strides])
        if not shape or any(each[-1] != 0 for each in steps[len(steps) - indices :]):
            return [*shape, 1], [[*each, 0] for each in steps]
        return shape, steps


def _view_of(source: View | Indexed) -> View:
    return source.view if isinstance(source, Indexed) else source


def _indices(source: Source) -> tuple[Index, ...]:
    return source.by if isinstance(source, Indexed) else ()


def _strides_over(source: Source, shape: tuple[Size, ...]) -> tuple[Size, ...]:
    if isinstance(source, Count):
        return (*[0] * (len(shape) - 1), source.step) if shape else ()
    return _view_of(source).strides_over(shape)


def fused(steps: list[Assignment | Job], kept: set[Buffer]) -> list[Assignment | Job]:
    """A result that only one later assignment reads, element for element, is computed inside that one."""
    uses: dict[Buffer, int] = {}
    for step in steps:
        mentioned = step.buffers() if isinstance(step, Job) else [view.buffer for view in step.views_read()]
        for buffer in [*mentioned, *([step.written()] if isinstance(step, Assignment) else [])]:
            uses[buffer] = uses.get(buffer, 0) + 1

    waiting: dict[Source, Assignment] = {}
    absorbed: set[int] = set()
    for step in steps:
        if isinstance(step, Job):
            continue
        if step.overwrites:
            waiting.clear()  # What they read may change here.
            continue

        def inlined(source: Source, reader: Assignment = step) -> Formula:
            if (writer := waiting.get(source)) is None or writer.shape != reader.shape:
                return read(source)
            if reader.sums and any(map(_indices, writer.sources())):  # A loop reads an index once for each row.
                return read(source)
            absorbed.add(id(writer))
            return writer.formula

        step.formula = substituted(step.formula, inlined)
        target = _view_of(step.target)
        if not step.sums and uses[target.buffer] == 2 and target.buffer not in kept and _is_small(step.formula):
            waiting[target] = step
    return [step for step in steps if id(step) not in absorbed]


def _is_small(formula: Formula, most: int = 200) -> bool:
    """A formula that uses a value twice has it twice, so a chain of those would grow exponentially."""
    pending = [formula]
    while pending and (most := most - 1):
        pending += [part for part in pending.pop().arguments if isinstance(part, Formula)]
    return most > 0
