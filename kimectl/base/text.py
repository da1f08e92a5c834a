"""Numbers, names and tables as people read them. A heading that starts with `>` is over numbers."""

import math
from collections.abc import Mapping, Sequence

Table = tuple[list[str], list[list[str]]]  # headings and rows


def printable(text: str) -> str:
    """`text` with control characters spelled out: terminals obey them, and XML cannot hold them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def figure(value: float) -> str:
    """Three or four significant digits, and no exponent."""
    digits = math.floor(math.log10(value)) if 0 < value < math.inf else 2
    return f"{value:.{max(0, (3 if digits > 0 else 2) - digits)}f}"


def format_bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def filled_columns(rows: Sequence[Mapping[str, str]]) -> Table:
    columns = [column for column in (rows[0] if rows else ()) if any(row[column] for row in rows)]
    return list(map(printable, columns)), [[printable(row[column]) for column in columns] for row in rows]


def markdown_lines(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    head = [
        [column.lstrip(">") for column in columns],
        ["---:" if column.startswith(">") else "---" for column in columns],
    ]
    return [f"| {' | '.join(row)} |" for row in (*head, *rows)] if rows else []
