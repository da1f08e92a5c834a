"""Python functions written out for one plan, since on a call's path a loop over its data costs microseconds.

Only numbers enter the text. Names and all other values are constants beside it.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from kimectl.base.sizes import OPERATORS, Size

_SPELLINGS = {symbol: f"{{0}} {symbol} {{1}}" for symbol in OPERATORS} | {
    "cdiv": "-(-{0} // {1})",
    "min": "{0} if {0} < {1} else {1}",
    "max": "{0} if {0} > {1} else {1}",
}


class Function:
    """`sizes` has the variable that holds each name of a Size."""

    def __init__(self, parameters: str, sizes: Mapping[str, str]) -> None:
        self._lines, self._depth = [f"def function({parameters}):"], 1
        self._known: dict[Size, str] = dict(sizes.items())
        self._constants: dict[str, object] = {}

    @property
    def length(self) -> int:
        return len(self._lines)

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def constant(self, value: object) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def size(self, size: Size) -> str:
        """A number, or a variable that now holds it."""
        if isinstance(size, int):
            return f"({size:d})"
        if isinstance(size, tuple) and size not in self._known:
            value = _SPELLINGS[size[0]].format(self.size(size[1]), self.size(size[2]))
            self._known[size] = name = f"v{len(self._lines)}"
            self.line(f"{name} = {value}")
        return self._known[size]

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        known = dict(self._known)
        self.line(f"{opening}:")
        self._depth += 1
        self.line("pass")
        yield
        self._depth, self._known = self._depth - 1, known

    def finish(self) -> Callable[..., Any]:
        made: dict[str, Any] = {}
        exec("\n".join([*self._lines, "    return None"]), self._constants, made)
        function: Callable[..., Any] = made["function"]
        return function
