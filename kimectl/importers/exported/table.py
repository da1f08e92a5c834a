"""The table of ATen ops. One entry serves all of an op's overloads, and its in-place form."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, format_shape
from kimectl.importers.exported.tensors import Symbols, dtype_of
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.graph import Operand, Traced, Unsupported, Value
from kimectl.importers.traced.known import fixed


@dataclass
class Call:
    """One node. Its arguments go by their places or their names in the op's schema, with defaults filled in.

    A name that this overload lacks gives None.
    """

    graph: Traced
    overload: str
    arguments: dict[str, Any]
    example: Any  # what PyTorch found the result to be
    symbols: Symbols

    def __getitem__(self, key: int | str) -> Any:
        return [*self.arguments.values()][key] if isinstance(key, int) else self.arguments.get(key)

    @property
    def x(self) -> Value:
        first: Value = self[0]
        return first

    @property
    def _first_result(self) -> Any:
        return self.example[0] if isinstance(self.example, list | tuple) else self.example

    @property
    def dtype(self) -> DType:
        """Of its first result, as is `shape`."""
        return dtype_of(self._first_result.dtype)

    @property
    def shape(self) -> Shape:
        return self.symbols.shape(self._first_result)

    def shapes(self) -> list[Shape]:
        return [self.symbols.shape(each) for each in self.example]

    def number(self, key: int | str, default: float = 0.0) -> float:
        if not isinstance(found := default if self[key] is None else self[key], int | float):
            raise Unsupported(f"{key} must be a constant")
        return found

    def integers(self, key: int | str, count: int | None = None) -> list[int]:
        """One may stand for `count` of them."""
        given = self[key]
        found = fixed_sizes(given if isinstance(given, list) else [] if given is None else [given])
        return found * count if count and len(found) == 1 else found

    def filled(self, shape: Shape, value: Operand) -> Value:
        if isinstance(value, Value):
            return views.expand(maths.cast(value, self.dtype), shape)
        return self.graph.full(shape, value, self.dtype)


def fixed_sizes(sizes: Sequence[Any]) -> list[int]:
    return fixed(sizes, format_shape(sizes))


# Of several results, a lone Value is the first. Those that only training reads may be left off, or be None.
Result: TypeAlias = Value | Sequence[Value | None]
Handler: TypeAlias = Callable[[Call], Result]
HANDLERS: dict[str, Handler] = {}


def handles(names: str) -> Callable[[Handler], Handler]:
    def enter(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return enter


def define(names: str, handler: Handler) -> None:
    handles(names)(handler)
