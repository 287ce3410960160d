"""Results as plain text, and as JSON."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def with_interval(value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None:
        return ""
    is_known = interval is not None and all(map(math.isfinite, interval))
    return f"{value:.4g}" + (" [{:.4g}, {:.4g}]".format(*interval or ()) if is_known else "")


def json_ready(value: Any) -> Any:
    """JSON has no infinity or NaN, so those become None."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_ready, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
