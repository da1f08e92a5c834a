"""Integer arithmetic on dims, kept as data so that a plan can hold it and the runtime can evaluate it."""

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import TypeAlias

from kimectl.base.errors import InputError

# A number, the name of a dim, or (operator, left, right).
Size: TypeAlias = int | str | tuple[str, "Size", "Size"]
# A tensor's extents: fixed numbers, and names of bucketed dims.
Shape: TypeAlias = tuple[int | str, ...]

# Known to the runtime beside a plan's dims: the multiprocessors of the GPU that it runs on.
MULTIPROCESSORS = "$multiprocessors"


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


OPERATORS: Mapping[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "cdiv": ceil_div,
    "min": min,
    "max": max,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}


def combine(symbol: str, left: Size, right: Size) -> Size:
    """`left symbol right`, folded to a number where both are numbers."""
    if isinstance(left, int) and isinstance(right, int):
        try:
            return int(OPERATORS[symbol](left, right))
        except ZeroDivisionError:
            raise InputError(f"a size divides by zero: {left} {symbol} {right}") from None
    if symbol in ("*", "//", "cdiv") and right == 1:
        return left
    return right if symbol == "*" and left == 1 else (symbol, left, right)


def product(factors: Iterable[Size]) -> Size:
    one: Size = 1
    return reduce(lambda left, right: combine("*", left, right), factors, one)


def total(terms: Iterable[Size]) -> Size:
    first, *rest = [*terms] or [0]
    return reduce(lambda left, right: combine("+", left, right), rest, first)


def substitute(size: Size, values: Mapping[str, int]) -> Size:
    """`size` with the names in `values` replaced, and the others left."""
    if isinstance(size, int):
        return size
    if isinstance(size, str):
        return values.get(size, size)
    return combine(size[0], substitute(size[1], values), substitute(size[2], values))


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    result = substitute(size, values)
    if not isinstance(result, int):
        raise InputError(f"the size {result} uses a name that has no value")
    return result


def resolve(sizes: Iterable[Size], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, values) for size in sizes)


def format_shape(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def format_dims(dims: Mapping[str, int]) -> str:
    """A bucket's label, such as `tokens=16`."""
    return " ".join(f"{name}={size}" for name, size in dims.items()) or "fixed"
