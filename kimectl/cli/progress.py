"""Progress bars."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from kimectl.base.text import printable
from kimectl.cli.console import console, escaped_output


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """One bar a stage, on a terminal only."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    stages: dict[str, TaskID] = {}
    bars = Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    # Live bars put streams of their own in place, which pass control characters on.
    with bars, escaped_output():

        def advance(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(printable(stage))
            bars.update(stages[stage], completed=done, total=total)

        yield advance
