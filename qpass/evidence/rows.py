"""Samples as single rows, so that it does not matter how they were batched."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qpass.corpus.pieces import are_tokens
from qpass.graph.adapter import Call, tensors_in
from qpass.graph.batches import Sample


class Row(NamedTuple):
    sample: int  # Its index.
    slice: str | None
    tokens: np.ndarray | None
    values: list[Tensor]  # All its inputs, if it is more than text: an image, features, a prompt with an image.


def rows_of(samples: list[Sample]) -> list[Row]:
    return [Row(index, sample.slice, *row) for index, sample in enumerate(samples) for row in _split(sample.call)]


def _split(call: Call) -> list[tuple[np.ndarray | None, list[Tensor]]]:
    # Masks and targets say nothing about what a row is.
    names = [name for name in sorted(call.kwargs) if not name.endswith(("mask", "label", "labels"))]
    names.sort(key=lambda name: (name != "input_ids", name.startswith("decoder_")))
    inputs = [each.detach().cpu() for each in tensors_in([call.args, [call.kwargs[name] for name in names]])]
    inputs = [each for each in inputs if each.ndim and each.numel()]
    if not inputs:
        return []
    if inputs[0].ndim == 1:
        inputs = [each[None] for each in inputs]
    count = len(inputs[0])
    tokens = inputs[0].to(torch.int64).numpy() if are_tokens(inputs[0]) else None
    is_text = tokens is not None and not any(each.is_floating_point() for each in inputs)
    if tokens is None and any(len(each) != count for each in inputs):
        return [(None, inputs)]  # Such as a graph's edges and its features: the first axis is no batch.
    values = [] if is_text else [each for each in inputs if len(each) == count]
    return [(None if tokens is None else tokens[row], [each[row] for each in values]) for row in range(count)]
