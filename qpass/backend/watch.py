"""Notice that parameters have been written to, quickly enough to ask on every decoding step."""

import ctypes
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_RUN_BYTES = 32
_SAMPLES = 16
_version = operator.attrgetter("_version")


class Watch:
    """Version counters show torch's writes, and addresses show `.data = ...`.

    A write through `.data` or NumPy shows in neither, so a few values of each tensor are compared too.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._has_version = [not tensor.is_inference() for tensor in tensors]
        self._addresses = list(map(Tensor.data_ptr, tensors))
        self._versions = self._read_versions(tensors)
        by_device = defaultdict(list)
        for tensor in filter(Tensor.numel, tensors):
            by_device[tensor.device].append(tensor)
        readers = [(_in_memory if device.type == "cpu" else _on_device)(group) for device, group in by_device.items()]
        self._samples = [(read, read()) for read in readers]

    def has_changed(self, tensors: Sequence[Tensor]) -> bool:
        """Takes the same tensors again, as holding them would keep their model alive."""
        # Addresses come first: the samples may be read only while the memory is still the tensors'.
        return (
            list(map(Tensor.data_ptr, tensors)) != self._addresses
            or self._read_versions(tensors) != self._versions
            or any(read() != sample for read, sample in self._samples)
        )

    def _read_versions(self, tensors: Sequence[Tensor]) -> list[int]:
        return list(map(_version, itertools.compress(tensors, self._has_version)))


def _in_memory(tensors: list[Tensor]) -> Callable[[], bytes]:
    """The first, middle and last bytes of each, by address: a torch call for each would take a millisecond in all."""
    runs = []
    for tensor in tensors:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        extent = (last + 1) * tensor.element_size()
        run = ctypes.c_char * min(_RUN_BYTES, extent)
        room = extent - ctypes.sizeof(run)
        runs += [memoryview(run.from_address(tensor.data_ptr() + offset)) for offset in {0, room // 2, room}]
    return functools.partial(b"".join, runs)


def _on_device(tensors: list[Tensor]) -> Callable[[], bytes]:
    """Evenly spaced values of each, fetched together."""
    views = []
    for tensor in tensors:
        # `.data`, since any other view would keep the parameter alive.
        values = tensor.data.view(-1) if tensor.is_contiguous() else tensor.data[(0,) * (tensor.ndim - 1)]
        views.append(values[:: max(1, len(values) // _SAMPLES) | 1])
    sample = b""

    def read() -> bytes:
        nonlocal sample
        if not (views[0].is_cuda and torch.cuda.is_current_stream_capturing()):  # A capture forbids the wait.
            sample = torch.cat(views).cpu().view(torch.uint8).numpy().tobytes()
        return sample

    return read
