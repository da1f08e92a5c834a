"""Integer arithmetic on dims, kept as data so that a plan can hold it and the runtime can evaluate it."""

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

from kimectl.base.errors import InputError

# A number, the name of a dim, or (operator, left, right).
Size: TypeAlias = int | str | tuple[str, "Size", "Size"]
# A tensor's extents: fixed numbers, names of bucketed dims, and `canonical` arithmetic on those.
Shape: TypeAlias = tuple[Size, ...]
# A sum of products: each term's factors, with its coefficient. A factor is a dim or an opaque operation.
_Terms: TypeAlias = dict[tuple[Size, ...], int]
_MOST_TERMS = 64

# Known to the runtime beside a plan's dims: the multiprocessors of the GPU that it runs on.
MULTIPROCESSORS = "$multiprocessors"


@dataclass(frozen=True)
class Condition:
    """What the sizes of a call must meet, such as having the row that a line takes."""

    holds: Size  # not zero
    text: str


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


def fixed(size: Size) -> int:
    """Of a size that is known to use no dim."""
    assert isinstance(size, int)
    return size


def resolve(sizes: Iterable[Size], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(evaluate(size, values) for size in sizes)


def names_in(size: Size) -> set[str]:
    if isinstance(size, tuple):
        return names_in(size[1]) | names_in(size[2])
    return {size} if isinstance(size, str) else set()


def _terms(size: Size) -> _Terms:
    if not isinstance(size, tuple):
        return {(size,): 1} if isinstance(size, str) else {(): size} if size else {}
    symbol, left, right = size[0], _terms(size[1]), _terms(size[2])
    found: _Terms = {}
    if symbol in ("+", "-"):
        pairs = [*left.items(), *((key, -count if symbol == "-" else count) for key, count in right.items())]
    elif symbol == "*":
        pairs = [(tuple(sorted(a + b, key=repr)), m * n) for a, m in left.items() for b, n in right.items()]
    elif symbol == "//" and (exact := _divided(left, right)) is not None:
        return exact
    else:
        opaque = combine(symbol, _joined(left), _joined(right))
        return {(opaque,): 1} if isinstance(opaque, tuple) else _terms(opaque)
    for key, count in pairs:
        found[key] = found.get(key, 0) + count
    if len(found) > _MOST_TERMS:
        raise InputError(f"a size passes the limit of {_MOST_TERMS} terms")
    return {key: count for key, count in found.items() if count}


def _divided(numerator: _Terms, denominator: _Terms) -> _Terms | None:
    """Where one term divides every term."""
    if len(denominator) != 1:
        return None
    ((factors, step),) = denominator.items()
    if any(count % step or Counter(factors) - Counter(key) for key, count in numerator.items()):
        return None
    return {
        tuple((Counter(key) - Counter(factors)).elements()): count // step for key, count in numerator.items()
    }


def _joined(terms: _Terms) -> Size:
    ordered = sorted(terms.items(), key=lambda term: (-len(term[0]), repr(term[0])))
    return total(product((*key, count)) for key, count in ordered)


def canonical(size: Size) -> Size:
    """One spelling for all the ways to write a polynomial, so that equal sizes compare equal."""
    return _joined(_terms(size))


def quotient(numerator: Size, denominator: Size) -> Size | None:
    """If it is whole at every size."""
    exact = _divided(_terms(numerator), _terms(denominator))
    return None if exact is None else _joined(exact)


def divisor(*sizes: Size) -> int:
    """A number that divides them all at every size. 0 if they are all 0."""
    return math.gcd(*(count for size in sizes for count in _terms(size).values()))


def never_shrinks(size: Size) -> bool:
    """As its dims grow. Only then does a bucket's memory hold every smaller call."""

    def rises(factor: Size) -> bool:
        if not isinstance(factor, tuple):
            return True
        symbol, left, right = factor
        divides = symbol in ("//", "cdiv") and isinstance(right, int) and right > 0
        return (divides or symbol in ("min", "max")) and never_shrinks(left) and never_shrinks(right)

    return all(count > 0 and all(map(rises, key)) for key, count in _terms(size).items() if key)


def is_never_negative(size: Size) -> bool:
    return never_shrinks(size) and evaluate(size, dict.fromkeys(names_in(size), 0)) >= 0


def format_size(size: Size, nested: bool = False) -> str:
    if not isinstance(size, tuple):
        return str(size)
    symbol, left, right = size
    if symbol.isalpha():
        return f"{symbol}({format_size(left)}, {format_size(right)})"
    if symbol == "+" and isinstance(right, int) and right < 0:
        symbol, right = "-", -right
    chained = symbol in "+-" or (symbol == "*" and isinstance(left, tuple) and left[0] == "*")
    text = f"{format_size(left, not chained)} {symbol} {format_size(right, symbol != '+')}"
    return f"({text})" if nested else text


def format_shape(shape: Iterable[Size]) -> str:
    return f"[{', '.join(map(format_size, shape))}]"


def format_dims(dims: Mapping[str, int]) -> str:
    """A bucket's label, such as `tokens=16`."""
    return " ".join(f"{name}={size}" for name, size in dims.items()) or "fixed"
