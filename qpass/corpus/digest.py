"""A hash of content, the same on every device and in every process."""

import dataclasses
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def digest(value: Any) -> str:
    """SHA-256 of nested tensors, strings and numbers. Of any other object, only its class counts."""
    total = hashlib.sha256()
    for part in _parts(value):
        total.update(len(part).to_bytes(8, "little"))
        total.update(part)
    return total.hexdigest()


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        dense = value.detach().cpu().to_dense().flatten().clone(memory_format=torch.contiguous_format)
        yield dense.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic):
        yield from _parts(value.tolist())
    elif dataclasses.is_dataclass(type(value)):
        yield from _parts({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    elif isinstance(value, Mapping):
        yield b"mapping"
        yield from _parts(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"list %d" % len(value)
        for item in value:
            yield from _parts(item)
    elif isinstance(value, str):
        yield b"text " + value.encode(errors="surrogatepass")
    else:
        yield (repr(value) if isinstance(value, int | float | bytes) else type(value).__name__).encode()
