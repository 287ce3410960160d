"""Convolutions as QDQ nodes."""

from collections.abc import Callable
from typing import Any

from qpass.exporters.trace import Traced


def rewrite(traced: Traced) -> None:
    pass


def translations(traced: Traced) -> dict[Any, Callable[..., Any]]:
    return {}
