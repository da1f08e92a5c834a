"""The terminal. Markup is off and control characters are spelled out, so that users' names stay text."""

from __future__ import annotations

import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any, TextIO, cast

if TYPE_CHECKING:
    from rich.console import Console

# What a terminal obeys or reorders text by, apart from tabs and the ends of lines.
_CONTROL = re.compile(r"(?!\r\n)[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


class _Output(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            from kimectl.base.files import file_error

            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            if not isinstance(error, BrokenPipeError):
                raise file_error("write", "the command's output", error) from None
            return len(data)


def sturdy(stream: TextIO) -> TextIO:
    """`stream`, escaping what its encoding lacks and outliving its reader.

    Under `| head`, a command still writes its files and exits with its own status.
    """
    buffer = io.BufferedWriter(_Output(stream.fileno(), "w", closefd=False))
    return io.TextIOWrapper(buffer, stream.encoding, "backslashreplace", line_buffering=True)


class _Escaping(io.TextIOBase):
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str, /) -> int:
        self.stream.write(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text))
        return len(text)

    def flush(self) -> None:
        self.stream.flush()

    def isatty(self) -> bool:
        return self.stream.isatty()

    def fileno(self) -> int:
        return self.stream.fileno()

    def close(self) -> None:
        """The stream is not its own."""


@contextmanager
def escaped_output() -> Iterator[None]:
    """All that is printed in the block has its control characters spelled out. A closed stream is None."""
    out, errors = (stream and cast(TextIO, _Escaping(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(errors):
        yield


def console(stderr: bool = False) -> Console:
    """It writes its own control characters, so give it only `printable` text."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    file = stream.stream if isinstance(stream, _Escaping) else stream
    # A log or a pipe has no width to fit, and a folded table is hard to search.
    width = None if file.isatty() else 240
    return Console(file=file, markup=False, highlight=False, emoji=False, width=width)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose heading starts with `>` is aligned to the right."""
    from rich import box
    from rich.table import Table

    from kimectl.base.text import printable

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(
            printable(column.lstrip(">")), justify="right" if column[:1] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    out = console()
    out.print(printable(title), style="bold")
    out.print(table, "")


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """One bar a stage, on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda stage, done, total: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

    from kimectl.base.text import printable

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    stages: dict[str, TaskID] = {}
    bars = Progress(*columns, console=console(stderr=True), transient=True)
    # Live bars put streams of their own in place, which pass control characters on.
    with bars, escaped_output():

        def advance(stage: str, done: int, total: int) -> None:
            if stage not in stages:
                stages[stage] = bars.add_task(printable(stage))
            bars.update(stages[stage], completed=done, total=total)

        yield advance
