"""Shows on standard error how far a long walk over variants has come."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")
FEW = 100  # items, which are done before anyone wonders
MOST_LINES = 100


def tracked(items: Sequence[T], doing: str) -> Iterator[T]:
    """The items. A terminal gets a bar that vanishes at the end, and a log gets a line now and then."""
    console = Console(stderr=True)
    if len(items) <= FEW:
        yield from items
    elif console.is_terminal:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
            yield from progress.track(items, description=doing)
    else:
        step = max(FEW, len(items) // MOST_LINES)
        for number, item in enumerate(items):
            if number % step == 0:
                typer.echo(f"{doing}: {number:,} of {len(items):,}", err=True)
            yield item
