"""A convolution as a matrix product. A row runs over kernel positions, and within each over channels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Window(NamedTuple):
    """How a kernel moves over its input. Each sequence has an entry for each spatial axis."""

    kernel: Sequence[int]
    stride: Sequence[int]
    before: Sequence[int]  # The padding at the start of the axis.
    after: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @classmethod
    def of(
        cls, kernel: Sequence[int], stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> "Window":
        """From the arguments of torch's convolutions."""

        def each(value: Any) -> list[int]:
            values = list(value) if isinstance(value, list | tuple) else [value]
            return values * len(kernel) if len(values) == 1 else values

        if not isinstance(padding, str):
            before = after = each(padding)
        elif padding == "valid":
            before = after = each(0)
        elif padding == "same" and each(stride) == each(1):
            totals = [gap * (size - 1) for size, gap in zip(kernel, each(dilation), strict=True)]
            before, after = [total // 2 for total in totals], [total - total // 2 for total in totals]
        else:
            raise ValueError(f"A convolution's padding is sizes, 'valid', or 'same' at a stride of 1, not {padding!r}")
        return cls(list(kernel), each(stride), before, after, each(dilation), groups)

    @property
    def spans(self) -> list[int]:
        return [gap * (size - 1) + 1 for size, gap in zip(self.kernel, self.dilation, strict=True)]

    def output_sizes(self, sizes: Sequence[int]) -> list[int]:
        axes = zip(sizes, self.before, self.after, self.spans, self.stride, strict=True)
        return [(size + before + after - span) // stride + 1 for size, before, after, span, stride in axes]

    def padded(self, x: Tensor) -> Tensor:
        ends = zip(reversed(self.before), reversed(self.after), strict=True)
        return F.pad(x, [end for pair in ends for end in pair])

    def patches(self, x: Tensor) -> Tensor:
        """From [batch, channels, *sizes], a view of shape [batch, *output sizes, *kernel, channels]."""
        view = self.padded(x).movedim(1, -1).contiguous()
        for axis, (span, stride, gap) in enumerate(zip(self.spans, self.stride, self.dilation, strict=True)):
            view = view.unfold(axis + 1, span, stride)[..., ::gap]
        return view.movedim(len(self.kernel) + 1, -1)


def as_matrix(weight: Tensor) -> Tensor:
    """From [outputs, channels of a group, *kernel]."""
    return weight.movedim(1, -1).flatten(1)


def as_filters(matrix: Tensor, kernel: Sequence[int], channels: int) -> Tensor:
    """The inverse of `as_matrix`, for groups of so many channels. It drops any padding of the rows."""
    positions = 1
    for size in kernel:
        positions *= size
    return matrix[:, : positions * channels].unflatten(1, (*kernel, channels)).movedim(-1, 1)


def for_each_weight(values: Tensor, outputs: int, groups: int) -> Tensor:
    """From values of [*kernel, input channels], the one that each weight meets, in the shape of the weights."""
    return values.movedim(-1, 0).unflatten(0, (groups, -1)).repeat_interleave(outputs // groups, 0)
