"""Python's values as C's constants. No character of a name can leave its string."""

import struct
from collections.abc import Iterable

_PLAIN = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')  # two question marks start a trigraph
_LONGEST_LITERAL = 4095  # that C11 promises
_WORDS_A_LINE = 6


def string(text: str) -> str:
    content = text.encode(errors="surrogatepass")
    if len(content) > _LONGEST_LITERAL:
        return f"(const char *)(const unsigned char[]){braces((*content, 0))}"
    return '"' + "".join(chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in content) + '"'


def braces(items: Iterable[object]) -> str:
    """C11 has no empty initialiser."""
    return (
        "{" + (", ".join(str(int(item) if isinstance(item, bool) else item) for item in items) or "0") + "}"
    )


def fields(**values: object) -> str:
    return braces(
        f".{name} = {int(value) if isinstance(value, bool) else value}" for name, value in values.items()
    )


def words(name: str, content: bytes) -> str:
    """An array that holds `content` and then a NUL. Compilers read wide numbers far faster than bytes."""
    padded = content + bytes(8 - len(content) % 8)
    numbers = [hex(word) if word else "0" for (word,) in struct.iter_unpack("<Q", padded)]
    lines = (",".join(numbers[at : at + _WORDS_A_LINE]) for at in range(0, len(numbers), _WORDS_A_LINE))
    body = ",\n".join(lines)
    return f"_Alignas(16) const uint64_t {name}[] = {{\n{body}}};\n"


class Pool:
    """One array of distinct rows."""

    def __init__(self) -> None:
        self.rows: dict[str, int] = {}

    def index(self, row: str) -> int:
        return self.rows.setdefault(row, len(self.rows))


class Definitions:
    """Static arrays, in the order in which they were made. Equal ones are defined once."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def array(self, ctype: str, label: str, rows: Iterable[object]) -> str:
        """What points to these rows."""
        if not (texts := list(map(str, rows))):
            return "NULL"
        body = "\n  " + ",\n  ".join(texts) if texts[0].startswith(("{", '"')) else ", ".join(texts)
        return self._names.setdefault((ctype, body), f"{label}{len(self._names)}")

    def __str__(self) -> str:
        return "".join(
            f"static {ctype} const {name}[] = {{{body}}};\n" for (ctype, body), name in self._names.items()
        )
