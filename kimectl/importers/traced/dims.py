"""A traced model's dynamic axes: their names, their buckets, and what their ranges prove about sizes."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kimectl.base.errors import InputError, suggest
from kimectl.base.sizes import OPERATORS, Size, canonical, combine, evaluate, names_in, never_shrinks
from kimectl.importers.traced.names import Names, identifier
from kimectl.spec.load import size_texts

# For an axis with no stated end. A first axis is taken for a batch, and any other for a length.
_BATCHES, _LENGTHS = (1, 8, 64), (32, 128, 512)
_MOST_BUCKETS = 5
_ENDLESS = 1 << 20  # a range that ends above this says nothing of the calls to expect
_ANY_SIZE = 2**31 - 1


def plus(left: Size, right: Size) -> Size:
    return canonical(combine("+", left, right))


def minus(left: Size, right: Size) -> Size:
    return canonical(combine("-", left, right))


def times(*factors: Size) -> Size:
    result: Size = 1
    for factor in factors:
        result = combine("*", result, factor)
    return canonical(result)


def read_sizes(name: str, given: object) -> int | list[int]:
    """A size, or a list of buckets, from what `dims=` or `--set` gives."""
    found = size_texts(given.tolist() if hasattr(given, "tolist") else given)
    texts = [each.strip() for each in ([found] if isinstance(found, str) else found)]
    if not texts or not all(text.isdecimal() and len(text) < 11 and int(text) for text in texts):
        raise InputError(f"the dim '{name}' takes a size from 1 up, or a list of them, not {given!r}")
    return int(texts[0]) if isinstance(found, str) else sorted(set(map(int, texts)))


@dataclass
class _Dim:
    low: int
    high: int | None
    example: int
    is_batch: bool
    chosen: list[int] | None  # by the user
    stated: int | None  # the model's own end
    is_judged: bool = False  # the spec relies on something that was found true only up to the last bucket

    @property
    def buckets(self) -> list[int]:
        if self.chosen:
            return self.chosen
        usual = _BATCHES if self.is_batch else _LENGTHS
        top = self.high or max(usual[-1], self.example, self.low)
        ladder = [*usual, *(usual[-1] * (usual[1] // usual[0]) ** step for step in range(1, 8))]
        below = [size for size in ladder if self.low <= size and 3 * size <= 2 * top]
        return [*below[: _MOST_BUCKETS - 1], top]


class Dims:
    """`given` is the user's choice: for a dim's name, a size that fixes it or a list of its buckets."""

    def __init__(self, given: Mapping[str, object] | None = None) -> None:
        self._given = {str(name): read_sizes(name, sizes) for name, sizes in (given or {}).items()}
        self._names = Names(OPERATORS)
        self._sizes: dict[str, Size] = {}
        self._dims: dict[str, _Dim] = {}

    def declare(self, name: str, axis: int, low: int = 1, high: int | None = None, example: int = 1) -> Size:
        """The size of the model's dynamic axis `name`, which was first met at `axis` of an input.

        It is a number if the user has fixed it. `low` and `high` are the sizes for which the model holds.
        """
        if name in self._sizes:
            return self._sizes[name]
        own = self._names.new(name)
        chosen = self._given.pop(name, None) or self._given.pop(own, None)
        for size in [chosen] if isinstance(chosen, int) else chosen or ():
            if size < low or size > (high or size):
                span = f"from {low} to {high}" if high else f"from {low} up"
                raise InputError(f"the model holds for '{own}' {span}, so it cannot be {size}")
        if not isinstance(chosen, int):
            end = high if high and high <= _ENDLESS else None
            stated = high if high and high < _ANY_SIZE else None
            self._dims[own] = _Dim(max(low, 1), end, example, axis == 0, chosen, stated)
        self._sizes[name] = chosen if isinstance(chosen, int) else own
        return self._sizes[name]

    def check_given(self) -> None:
        """Refuses a choice for a dim that the model does not have."""
        for name in self._given:
            known = suggest(name, map(identifier, self._sizes)) or "; all of its axes are fixed"
            raise InputError(f"the model has no dynamic axis '{name}'{known}")

    @property
    def buckets(self) -> dict[str, list[int]]:
        return {name: dim.buckets for name, dim in self._dims.items()}

    @property
    def largest(self) -> dict[str, int]:
        return {name: dim.buckets[-1] for name, dim in self._dims.items()}

    @property
    def batches(self) -> set[str]:
        """The dims of first axes."""
        return {name for name, dim in self._dims.items() if dim.is_batch}

    @property
    def lowest(self) -> dict[str, int]:
        return {name: dim.low for name, dim in self._dims.items()}

    @property
    def ranges(self) -> dict[str, tuple[int, int | None]]:
        """The least and the most for which the spec is right, if it is given other buckets."""
        return {
            name: (dim.low, dim.buckets[-1] if dim.is_judged else dim.stated)
            for name, dim in self._dims.items()
        }

    def rely_on_largest(self, names: Iterable[str]) -> None:
        """Notes that something was found true of these dims only up to their last buckets."""
        for name in names:
            self._dims[name].is_judged = True

    def _span(self, size: Size, tops: Mapping[str, int]) -> tuple[int, int] | None:
        """The least and the most that it is in any call up to `tops`, where that can be proved."""
        if isinstance(size, int):
            return size, size
        names = sorted(names_in(size))
        if not (never_shrinks(size) or never_shrinks(minus(0, size)) or _is_linear(size, names)):
            return None
        ends = [(self._dims[name].low, tops[name]) for name in names]
        found = [evaluate(size, dict(zip(names, corner, strict=True))) for corner in itertools.product(*ends)]
        return min(found), max(found)

    def at_most(self, left: Size, right: Size) -> bool | None:
        """Whether `left <= right` in every call, or in none. None if it may depend on the call."""
        room = minus(right, left)

        def answer(tops: Mapping[str, int]) -> bool | None:
            span = self._span(room, tops)
            return None if not span or span[0] < 0 <= span[1] else span[0] >= 0

        found = answer(self.largest)
        ends = {name: dim.stated or _ANY_SIZE for name, dim in self._dims.items()}
        if found is not None and found is not answer(ends):
            self.rely_on_largest(names_in(room))
        return found

    def smaller(self, left: Size, right: Size) -> Size:
        if self.at_most(left, right):
            return left
        return right if self.at_most(right, left) else canonical(("min", left, right))

    def larger(self, left: Size, right: Size) -> Size:
        if self.at_most(left, right):
            return right
        return left if self.at_most(right, left) else canonical(("max", left, right))

    def limit(self, size: Size, most: int) -> None:
        """Lowers the default buckets of the one dim in `size`, so that it never passes `most`."""
        (name, *others), is_rising = sorted(names_in(size)) or [""], never_shrinks(size)
        if name and not others and is_rising and not (dim := self._dims[name]).chosen:
            fitting = (top for top in range(dim.buckets[-1], 0, -1) if evaluate(size, {name: top}) <= most)
            if dim.low <= (top := next(fitting, 0)) < dim.buckets[-1]:
                dim.high = top


def _is_linear(size: Size, names: list[str]) -> bool:
    rest = size
    for name in names:
        zeros = dict.fromkeys(names, 0)
        try:
            rest = minus(rest, times(evaluate(size, zeros | {name: 1}) - evaluate(size, zeros), name))
        except InputError:
            return False
    return isinstance(rest, int)
