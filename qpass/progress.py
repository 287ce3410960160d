"""Progress bars, with the time left. They show on a terminal or in a notebook, and leave nothing behind."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import Progress

T = TypeVar("T")


@contextlib.contextmanager
def bar(title: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields the function that advances the bar."""
    console = Console(stderr=True)
    hidden = not (console.is_terminal or console.is_jupyter)
    with Progress(console=console, transient=True, disable=hidden, redirect_stdout=False) as progress:
        task = progress.add_task(title, total=total)
        yield lambda amount: progress.advance(task, amount)


def track(title: str, items: Iterable[T]) -> Iterator[T]:
    items = list(items)
    with bar(title, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
