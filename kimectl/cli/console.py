"""The terminal. Markup is off, so that names from users' files stay text."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from rich.console import Console


class _Output(io.FileIO):
    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            from kimectl.files import file_error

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


def console(stderr: bool = False) -> Console:
    from rich.console import Console

    # A log or a pipe has no width to fit, and a folded table is hard to search.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 240
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose heading starts with `>` is aligned to the right."""
    from rich import box
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for column in columns:
        table.add_column(
            column.lstrip(">"), justify="right" if column[:1] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(str, row))
    out = console()
    out.print(title, style="bold")
    out.print(table, "")


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
