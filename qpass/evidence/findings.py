"""A likely cause of damage, named."""

from typing import NamedTuple


class Finding(NamedTuple):
    cause: str
    message: str
    slice: str | None = None  # The one that it is about, if not all.
    is_fatal: bool = False  # It fails a gate whatever the figures say.
    may_clip: bool = False  # A gap in the calibration of static scales, whose harm on other samples has no bound.

    def __str__(self) -> str:
        return f"{self.cause}: {self.message}"
