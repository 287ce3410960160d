"""Tensors as a plan sees them: strided views of buffers, with sizes that may be symbolic."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx

Size = Any  # An int, or a sympy expression of the graph's symbols.


class Declined(Exception):
    """A node that no native step serves, with the reason. It runs as an ordinary operator."""


def size_of(value: Any) -> Size:
    """From an int, a SymInt or an expression."""
    value = value.node.expr if isinstance(value, torch.SymInt) else value
    return int(value) if isinstance(value, sympy.Integer) else value


def same(left: Size, right: Size) -> bool:
    """Whether they are equal whatever the symbols are."""
    return left == right or (not (type(left) is type(right) is int) and sympy.expand(left - right) == 0)


@dataclass(eq=False)
class Buffer:
    """The memory of a node's result, from its first element on. A step's own scratch has no node."""

    node: fx.Node | None
    bytes: Size


class Address(NamedTuple):
    buffer: Buffer
    offset: Size  # In bytes.


@dataclass(frozen=True)
class View:
    """With a tensor's names for things, so that the kernels' own code can describe a job on it."""

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size = 0

    @classmethod
    def of(cls, fake: Tensor, buffer: Buffer, offset: Size = 0) -> "View":
        return cls(buffer, fake.dtype, tuple(map(size_of, fake.shape)), tuple(map(size_of, fake.stride())), offset)

    @classmethod
    def scratch(cls, shape: Sequence[Size], dtype: torch.dtype) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(Buffer(None, math.prod(shape) * dtype.itemsize), dtype, tuple(shape), strides)

    def data_ptr(self) -> Address:
        return Address(self.buffer, self.offset * self.dtype.itemsize)

    def strides_over(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """When it is broadcast to `shape`."""
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(shape) - len(self.shape)) + tuple(own)

    def narrow(self, axis: int, start: Size, size: Size) -> "View":
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def row_stride(self) -> Size | None:
        """As a matrix whose rows are contiguous and evenly spaced; None if it is not one."""
        if self.shape[-1] != 1 and self.strides[-1] != 1:
            return None
        _, (strides,) = merged(self.shape[:-1], [self.strides[:-1]])
        return None if len(strides) > 1 else strides[0] if strides else 0


def merged(shape: Sequence[Size], strides: Sequence[Sequence[Size]]) -> tuple[list[Size], list[list[Size]]]:
    """The fewest dimensions that visit the same elements of each operand, in the same order."""
    sizes: list[Size] = []
    columns: list[Sequence[Size]] = []
    for size, column in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if sizes and all(same(outer, inner * size) for outer, inner in zip(columns[-1], column, strict=True)):
            sizes[-1], columns[-1] = sizes[-1] * size, column
        else:
            sizes.append(size)
            columns.append(column)
    return sizes, [[column[operand] for column in columns] for operand in range(len(strides))]
